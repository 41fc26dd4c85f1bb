"""Kills scripts/finetune at random on a real model, and compares it with transformers."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[2]
FINETUNE = ROOT / "scripts" / "finetune"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 16
STEPS = 12
# The ranks of each run that is killed, and whether that is during a save.
KILLS = [(2, True), (2, False), (3, True), (3, False)]
TOLERANCE = 1e-3


def command(ranks: int, text: Path, output: Path, *options: str) -> list[str]:
    files = [f"--text={text}", f"--output={output}"]
    return [str(FINETUNE), "-n", str(ranks), *files, f"--length={LENGTH}", *options]


def losses(lines: list[str]) -> list[tuple[int, float]]:
    return [(int(line.split()[1]), float(line.split()[3])) for line in lines]


def run(arguments: list[str]) -> list[tuple[int, float]]:
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=3600)
    if result.returncode:
        sys.exit(result.stderr)
    return losses(result.stdout.splitlines())


def drafts(output: Path) -> set[Path]:
    return set(output.glob("checkpoints/*.partial"))


def ranks_under(pid: int) -> list[int]:
    if Path(f"/proc/{pid}/comm").read_text() == "finetune\n":
        return [pid]
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()
    return [rank for child in children for rank in ranks_under(int(child))]


def run_and_kill(arguments: list[str], output: Path, in_save: bool) -> list[tuple[int, float]]:
    """Kills one rank after the run's second step, so that it has saved once."""
    job = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    assert job.stdout
    old_drafts = drafts(output)
    lines = [job.stdout.readline()]
    start = time.monotonic()
    lines.append(job.stdout.readline())
    if in_save:
        while job.poll() is None and not drafts(output) - old_drafts:
            time.sleep(0.005)
        time.sleep(random.uniform(0, 0.3))
    else:
        time.sleep(random.uniform(0, time.monotonic() - start))
    os.kill(random.choice(ranks_under(job.pid)), signal.SIGKILL)
    lines += job.communicate(timeout=600)[0].splitlines()
    if job.returncode == 0:
        sys.exit("the job ended before it was killed")
    left = sorted(path.name for path in (output / "checkpoints").iterdir())
    print(f"killed after {lines[-1].strip()!r}, leaving {left}", flush=True)
    return losses(lines)


def report(what: str, difference: float, tolerance: float) -> bool:
    print(f"{what}: they differ by at most {difference:.1e}", flush=True)
    return difference <= tolerance


def check_kills(scratch: Path) -> bool:
    text = ROOT / "LICENSE-APACHE"
    whole = scratch / "whole"
    broken = scratch / "broken"
    expected = dict(run(command(2, text, whole, f"--steps={STEPS}")))
    found = []
    options = [f"--steps={STEPS}", "--save-every=1"]
    for ranks, in_save in KILLS:
        found += run_and_kill(command(ranks, text, broken, *options), broken, in_save)
    found += run(command(3, text, broken, *options))
    assert {step for step, _ in found} == set(expected)
    assert not drafts(broken)
    difference = max(abs(loss - expected[step]) for step, loss in found)
    return report("losses of the killed and the unbroken run", difference, TOLERANCE)


def check_with_torch(scratch: Path) -> bool:
    """With one batch in an epoch, torch can take the same steps without the sampler's order."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    licence = tokenizer((ROOT / "LICENSE-MIT").read_text())["input_ids"]
    text = scratch / "short.txt"
    text.write_text(tokenizer.decode(licence[: 3 * LENGTH + 5]))
    found = run(command(2, text, scratch / "short", "--steps=3"))

    ids = torch.tensor(tokenizer(text.read_text())["input_ids"]).unfold(0, LENGTH + 1, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    groups = [
        {"params": [it for it in model.parameters() if it.dim() > 1]},
        {"params": [it for it in model.parameters() if it.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=5e-5)
    difference = 0.0
    for _, ours in found:
        loss = model(ids, labels=ids).loss
        difference = max(difference, abs(loss.item() - ours))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    trained_alike = report(f"our losses {found} and torch's", difference, TOLERANCE)

    exported, info = AutoModelForCausalLM.from_pretrained(
        scratch / "short", output_loading_info=True
    )
    assert not any(info.values()), info
    assert AutoTokenizer.from_pretrained(scratch / "short").chat_template == tokenizer.chat_template
    difference = abs(exported(ids, labels=ids).loss - model(ids, labels=ids).loss).item()
    loads = report("losses of our export in transformers and torch's model", difference, TOLERANCE)
    return trained_alike and loads


def main() -> None:
    checks = {"kills": check_kills, "torch": check_with_torch}
    results = []
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(checks[name](Path(scratch)))
    if not all(results):
        sys.exit("some losses differ")


if __name__ == "__main__":
    main()
