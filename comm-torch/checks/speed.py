"""Times all-reduce and a DDP step on Gloo and on this backend, in turns. Run it under torchrun.

`speed.py [--machines] [ddp] [all-reduce]` fails if a ratio is under the project's target.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import comm_torch

SIZES = [8 << shift for shift in range(24)]
SIZES_BETWEEN_MACHINES = [8, 1 << 10, 64 << 10, 1 << 20, 8 << 20, 32 << 20, 64 << 20]
ROUNDS = 9
ROUND_SECONDS = 0.08
DDP_JOBS = 11
DDP_STEPS = 15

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


def show(line: str) -> None:
    if os.environ["RANK"] == "0":
        print(line, flush=True)


def judge(title: str, rounds: list[list[float]], target: float) -> bool:
    """Prints the medians of Gloo's times and of ours, and says whether ours is on target."""
    theirs, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio: float = theirs / ours
    verdict = "" if ratio >= target else f"UNDER {target}"
    show(f"{title:>22} {theirs * 1e6:10.1f} {ours * 1e6:10.1f} {ratio:7.2f}  {verdict}")
    return ratio >= target


def all_reduce(size: int, group: dist.ProcessGroup) -> Step:
    data = torch.arange(size // 4) % 251.0
    ranks = group.size()
    total = data * (group.rank() + 1)
    dist.all_reduce(total, group=group)
    assert torch.equal(total, data * (ranks * (ranks + 1) // 2))
    return functools.partial(dist.all_reduce, data.zero_(), group=group)


def all_reduce_rounds(size: int, groups: list[dist.ProcessGroup]) -> list[list[float]]:
    steps = [all_reduce(size, group) for group in groups]
    counts = [max(2, round(ROUND_SECONDS / seconds(step, 3))) for step in steps]
    return [list(map(seconds, steps, counts)) for _ in range(ROUNDS)]


def ddp_job(backend: str, number: int) -> float:
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"{backend}-{number}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))))
    inputs = torch.randn(16, 1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    seconds(step, 4)
    taken = seconds(step, DDP_STEPS)
    dist.destroy_process_group()
    return taken


def ddp_seconds(backend: str, number: int) -> float:
    """Each job has new processes.

    Of two models in one, only the later has its gradients at the end of the heap, where glibc
    gives them back to the system after each step. That costs it a third of its time.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(ddp_job, backend, number).result()


def judge_ddp(*, spans_machines: bool) -> bool:
    # Making an optimizer imports this, which would take each job seconds.
    importlib.import_module("torch._dynamo")
    rounds = [[ddp_seconds(name, job) for name in ("gloo", "comm")] for job in range(DDP_JOBS)]
    return judge("DDP step", rounds, 1.15 if spans_machines else 1.3)


def judge_all_reduce(*, spans_machines: bool) -> bool:
    """Between machines there is no target, and fewer sizes are timed."""
    dist.init_process_group("comm")
    assert comm_torch.transport() == ("ucx" if spans_machines else "local")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    verdicts = []
    for size in SIZES_BETWEEN_MACHINES if spans_machines else SIZES:
        if spans_machines:
            target = 0
        elif size <= 64 << 10:
            target = 20
        else:
            target = 5
        verdicts.append(judge(f"all_reduce {size} B", all_reduce_rounds(size, groups), target))
    dist.destroy_process_group()
    return all(verdicts)


def main() -> None:
    parts = {"ddp": judge_ddp, "all-reduce": judge_all_reduce}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", action="store_true", help="the ranks are on two machines")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((it.split(": ")[1] for it in lines if it.startswith("model name")), "unknown")
    show(f"{os.environ['WORLD_SIZE']} ranks, CPU {cpu}, torch {torch.__version__}")
    show(f"{'':22} {'Gloo, us':>10} {'ours, us':>10} {'ratio':>7}")
    verdicts = [parts[name](spans_machines=arguments.machines) for name in arguments.parts]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
