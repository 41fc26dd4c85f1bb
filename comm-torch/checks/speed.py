"""Times all-reduce and a DDP step on Gloo and on this backend, in turns. Run it under torchrun.

It fails if a ratio is under the project's target.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import comm_torch  # noqa: F401

SIZES = [8 << shift for shift in range(24)]
ROUNDS, ROUND_SECONDS = 7, 0.1

Step = Callable[[], object]


def seconds(step: Step, count: int) -> float:
    """The mean time of `count` steps, on the slower rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    mean = torch.tensor((time.perf_counter() - start) / count)
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return float(mean)


def compare(title: str, steps: list[Step], target: float, least_count: int = 2) -> bool:
    """Prints the medians of the rounds, for Gloo's step and ours, and says if ours is on target."""
    for step in steps:
        seconds(step, least_count)
    counts = [max(least_count, round(ROUND_SECONDS / seconds(step, 3))) for step in steps]
    rounds = [list(map(seconds, steps, counts)) for _ in range(ROUNDS)]
    theirs, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio: float = theirs / ours
    if dist.get_rank() == 0:
        verdict = "ok" if ratio >= target else f"UNDER {target}"
        print(f"{title:>22} {theirs * 1e6:10.1f} {ours * 1e6:10.1f} {ratio:7.2f}  {verdict}")
    return ratio >= target


def all_reduce(size: int, group: dist.ProcessGroup) -> Step:
    data, ranks = torch.arange(size // 4) % 251.0, group.size()
    total = data * (group.rank() + 1)
    dist.all_reduce(total, group=group)
    assert torch.equal(total, data * (ranks * (ranks + 1) // 2))
    return functools.partial(dist.all_reduce, data.zero_(), group=group)


def ddp(group: dist.ProcessGroup) -> Step:
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    model, inputs = DistributedDataParallel(layers, process_group=group), torch.randn(16, 1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("comm")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    if dist.get_rank() == 0:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((it.split(": ")[1] for it in lines if it.startswith("model name")), "unknown")
        print(f"{dist.get_world_size()} ranks, CPU {cpu}, torch {torch.__version__}")
        print(f"{'':22} {'Gloo, us':>10} {'ours, us':>10} {'ratio':>7}")
    verdicts = []
    for size in SIZES:
        steps = [all_reduce(size, group) for group in groups]
        verdicts.append(compare(f"all_reduce {size} B", steps, 10 if size <= 64 << 10 else 3))
    verdicts.append(compare("DDP step", [ddp(group) for group in groups], 1.3, least_count=10))
    dist.destroy_process_group()
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
