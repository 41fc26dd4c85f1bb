"""Compares scripts/generate with transformers, and measures its speed and memory."""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

GENERATE = Path(__file__).parents[2] / "scripts" / "generate"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Zürich, 東京 and São Paulo are",
    "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n",
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Small random models, for what the real one does not have.
VARIANTS: dict[str, dict[str, Any]] = {
    "llama with Llama 3's rotary embedding": {"rope_parameters": LLAMA3_ROPE},
    "llama with biases and a linear rotary embedding": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0},
    },
    "mistral with wide heads": {"head_dim": 32},
    "qwen2 with a tied head": {"tie_word_embeddings": True},
}


def ours(ranks: int, model: str, prompt: str, tokens: int) -> subprocess.CompletedProcess[str]:
    command = ["env", "RAYON_NUM_THREADS=1", str(GENERATE), "-n", str(ranks), "--model", model]
    command += ["--prompt", prompt, "--tokens", str(tokens)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if result.returncode:
        sys.exit(result.stderr)
    return result


def compare(name: str, model: str, prompts: list[str], tokens: int) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    same = True
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = reference.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0]
        new = ids[inputs["input_ids"].shape[1] :]
        expected = tokenizer.decode(new, skip_special_tokens=True)
        for ranks in (1, 2, 3):
            found = ours(ranks, model, prompt, tokens).stdout.removesuffix("\n")
            same &= found == expected
            verdict = "the same" if found == expected else f"DIFFERS: {found!r}, not {expected!r}"
            print(f"{name}, {prompt!r}, {len(new)} tokens on {ranks} ranks: {verdict}", flush=True)
    return same


def compare_variant(name: str, settings: dict[str, Any]) -> bool:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 80, "intermediate_size": 101, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 10, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        name.split()[0], vocab_size=len(tokenizer), **sizes, **heads, **settings
    )
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size="1MB")
        tokenizer.save_pretrained(folder)
        return compare(name, folder, PROMPTS[:1], 40)


def measure() -> None:
    speeds: dict[int, list[float]] = {1: [], 2: []}
    peaks = {}
    for ranks in [1, 2] * 5:
        report = ours(ranks, MODEL, PROMPTS[1], 128).stderr.splitlines()[-1]
        speed, *peaks[ranks] = (float(it) for it in re.findall(r"[\d.]+", report)[1:])
        speeds[ranks].append(speed)
    medians = {ranks: statistics.median(runs) for ranks, runs in speeds.items()}
    for ranks, runs in speeds.items():
        print(f"{ranks} ranks: {medians[ranks]} tokens a second of {runs}, MiB {peaks[ranks]}")
    memory = max(peaks[2]) / peaks[1][0]
    print(f"2 ranks: {medians[2] / medians[1]:.2f} times the speed, in {memory:.2f} of the memory")


def main() -> None:
    parts = sys.argv[1:] or ["text", "speed"]
    if not set(parts) <= {"text", "speed"}:
        sys.exit("usage: scripts/generate-check [text] [speed]")
    if "text" in parts:
        results = [compare(MODEL, MODEL, PROMPTS, 48)]
        results += [compare_variant(name, settings) for name, settings in VARIANTS.items()]
        if not all(results):
            sys.exit("some texts differ")
    if "speed" in parts:
        measure()


if __name__ == "__main__":
    main()
