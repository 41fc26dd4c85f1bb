"""Records what torch's autograd and Adam give for the models of examples/training.

The first line has the version. Each other line is a tensor's name, then its shape, its norm and
its dot products with some random vectors. torch works in f64 and seven digits are kept, so the
recording does not depend on the processor.
"""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import torch

Line = tuple[str, dict[str, list[float]]]
Network = dict[str, torch.Tensor]

BATCH = 32
HIDDEN = 128
SHALLOW = (64, 10)
DEEP = (64, 56, 48, 40, 32, 24, 16, 12, 10)
PROBES = 6
MASK = 2**64 - 1

# Nearer to 0 than this, f32 rounding could put a ReLU's input on the other side.
RELU_MARGIN = 1e-5


def uniform(stream: int, index: int) -> float:
    """The same as `uniform` in examples/training/inputs.rs."""
    word = ((stream << 32) + index + 1) * 0x9E3779B97F4A7C15 & MASK
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
    return (word >> 40) / 2**23 - 1


def random(stream: int, rows: int, columns: int, scale: float = 1.0) -> torch.Tensor:
    values = [scale * uniform(stream, index) for index in range(rows * columns)]
    return torch.tensor(values, dtype=torch.float64).reshape(rows, columns).requires_grad_()


def model(widths: Sequence[int]) -> list[Network]:
    return [
        {
            "w1": random(10 + 4 * index, inputs, HIDDEN, math.sqrt(6 / inputs)),
            "b1": random(11 + 4 * index, 1, HIDDEN, 0.125),
            "w2": random(12 + 4 * index, HIDDEN, outputs, math.sqrt(3 / HIDDEN)),
            "b2": random(13 + 4 * index, 1, outputs, 0.125),
        }
        for index, (inputs, outputs) in enumerate(pairwise(widths))
    ]


def digest(name: str, tensor: torch.Tensor) -> Line:
    def rounded(value: torch.Tensor) -> float:
        return float(f"{value.item():.7g}")

    dots = [(tensor * random(1000 + probe, *tensor.shape)).sum() for probe in range(PROBES)]
    norm = [rounded(tensor.norm())]
    return name, {"shape": list(tensor.shape), "norm": norm, "dots": list(map(rounded, dots))}


def forward_and_backward(name: str, networks: Sequence[Network]) -> Iterator[Line]:
    values = batch = random(3, BATCH, 64)
    for network in networks:
        hidden = values @ network["w1"] + network["b1"]
        if hidden.abs().min() < RELU_MARGIN:
            raise ValueError(f"{name}: a ReLU's input is {hidden.abs().min()}; use other streams")
        values = hidden.relu() @ network["w2"] + network["b2"]
    torch.nn.functional.mse_loss(values, random(1, BATCH, 10).detach()).backward()
    yield digest(f"{name}/output", values)
    yield digest(f"{name}/d_input", batch.grad)
    for index, network in enumerate(networks):
        for part, parameter in network.items():
            yield digest(f"{name}/gradient/{index}/{part}", parameter.grad)


def lines() -> Iterator[Line]:
    yield from forward_and_backward("deep", model(DEEP))

    [network] = model(SHALLOW)
    adam = torch.optim.Adam(network.values())
    for step in ("shallow", "adam/1", "adam/2"):
        adam.zero_grad()
        yield from forward_and_backward(step, [network])
        adam.step()
    for part, parameter in network.items():
        yield digest(f"adam/trained/{part}", parameter)

    rows = torch.arange(10).unsqueeze(1).expand(10, 3)
    yield "running sum", {"totals": rows.cumsum(0).sum(1).tolist()}


def main() -> None:
    recording = [{"versions": {"torch": torch.__version__}}, *lines()]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in recording)
    (Path(sys.argv[1]) / "training.jsonl").write_text(text)


if __name__ == "__main__":
    main()
