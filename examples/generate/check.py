"""Compares scripts/generate with transformers, and measures its speed and memory."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

GENERATE = Path(__file__).parents[2] / "scripts" / "generate"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "The years are\n\n1999,  2000",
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
    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    same = True
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = reference.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0]
        new = ids[inputs["input_ids"].shape[1] :]
        # This is how the text-generation pipeline finds the new text.
        before = tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=True)
        expected = tokenizer.decode(ids, skip_special_tokens=True)[len(before) :]
        for ranks in (1, 2, 3):
            found = ours(ranks, model, prompt, tokens).stdout.removesuffix("\n")
            same &= found == expected
            verdict = "the same" if found == expected else f"DIFFERS: {found!r}, not {expected!r}"
            print(f"{name}, {prompt!r}, {len(new)} tokens on {ranks} ranks: {verdict}", flush=True)
    return same


def random_model(family: str, settings: dict[str, Any]) -> Any:  # noqa: ANN401
    torch.manual_seed(0)
    sizes = {"hidden_size": 80, "intermediate_size": 101, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 10, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, **({"vocab_size": 49160} | sizes | heads | settings))
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def compare_variant(name: str, settings: dict[str, Any]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        random_model(name.split()[0], settings).save_pretrained(folder, max_shard_size="1MB")
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        return compare(name, folder, PROMPTS[:1], 40)


def edit(path: Path, without: str = "", **fields: object) -> None:
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key != without}
    path.write_text(json.dumps(kept | fields))


def beside_an_old_index(folder: Path) -> None:
    (folder / "model.safetensors").rename(folder / "new")
    random_model("llama", {"tie_word_embeddings": True}).save_pretrained(
        folder / "old", max_shard_size="1MB"
    )
    for file in (folder / "old").glob("model*"):
        file.rename(folder / file.name)
    (folder / "new").rename(folder / "model.safetensors")


def only_a_head(folder: Path) -> None:
    model = random_model("llama", {})
    tensors = {name: it for name, it in model.state_dict().items() if "embed_tokens" not in name}
    model.save_pretrained(folder, state_dict=tensors)
    edit(folder / "config.json", tie_word_embeddings=True)


def unused_biases(folder: Path) -> None:
    random_model("llama", {"attention_bias": True, "mlp_bias": True}).save_pretrained(folder)
    edit(folder / "config.json", attention_bias=False, mlp_bias=False)


def sentencepiece(folder: Path) -> None:
    """Its `tokenizer.json` has the form that Llama 2 was published with."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["<unk>", "<s>", "</s>", "▁", *letters, *(f"▁{letter}" for letter in letters)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    LlamaTokenizer(vocab, [("▁", letter) for letter in letters]).save_pretrained(folder)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    edit(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)
    random_model("llama", {"vocab_size": len(vocab)}).save_pretrained(folder)


LINEAR = {"rope_type": "linear", "factor": 4.0}
# Each changes the folder of a small random Llama.
FOLDERS: dict[str, Callable[[Path], None]] = {
    "two rotary fields": lambda it: edit(it / "config.json", rope_scaling=LINEAR),
    "a null rotary field": lambda it: edit(
        it / "config.json", rope_scaling=LINEAR, rope_parameters=None
    ),
    "a tied head that differs": lambda it: edit(it / "config.json", tie_word_embeddings=True),
    "a repetition penalty": lambda it: edit(it / "generation_config.json", repetition_penalty=1.1),
    "an old index": beside_an_old_index,
    "a token in tokenizer_config.json": lambda it: edit(
        it / "tokenizer_config.json",
        added_tokens_decoder={"49152": {"content": "<tool>", "special": True}},
    ),
    "a token in added_tokens.json": lambda it: edit(
        it / "added_tokens.json", "", **{"<tool>": 49152}
    ),
    "SentencePiece": sentencepiece,
    "unused biases": unused_biases,
    "only a head": only_a_head,
    "no max_position_embeddings": lambda it: edit(it / "config.json", "max_position_embeddings"),
}


def compare_folder(name: str, change: Callable[[Path], None]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        random_model("llama", {}).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        Path(folder, "added_tokens.json").write_text("{}")
        change(Path(folder))
        return compare(name, folder, ["call <tool> now", " a<s>b c"], 40)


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
    known = ["text", "folders", "speed"]
    parts = sys.argv[1:] or known
    if not set(parts) <= set(known):
        sys.exit("usage: scripts/generate-check [text] [folders] [speed]")
    results = []
    if "text" in parts:
        results += [compare(MODEL, MODEL, PROMPTS, 48)]
        results += [compare_variant(name, settings) for name, settings in VARIANTS.items()]
    if "folders" in parts:
        results += [compare_folder(name, change) for name, change in FOLDERS.items()]
    if not all(results):
        sys.exit("some texts differ")
    if "speed" in parts:
        measure()


if __name__ == "__main__":
    main()
