"""Times torch's Gloo all-reduce for the comparison, by the protocol that worker.rs describes."""

import os
import sys
import time

import torch
import torch.distributed as dist


def measure(spec: str) -> float:
    _, _, size, calls, samples = spec.split(":")
    places = torch.arange(int(size) // 4)
    inputs = [((places + 7 * rank) % 31).float() for rank in range(dist.get_world_size())]
    buffers = [torch.empty(len(places)) for _ in range(int(calls))]
    times = torch.empty(int(samples), dtype=torch.float64)
    for sample in range(int(samples)):
        for buffer in buffers:
            buffer.copy_(inputs[dist.get_rank()])
        dist.barrier()
        start = time.perf_counter()
        for buffer in buffers:
            dist.all_reduce(buffer)
        times[sample] = (time.perf_counter() - start) / len(buffers)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    if not all(torch.equal(buffer, sum(inputs)) for buffer in buffers):
        sys.exit(f"{spec}: a wrong result")
    return float(times.median())


def main() -> None:
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[int(os.environ["RANK"]) % len(cpus)]})
    dist.init_process_group("gloo")
    with open(os.path.join(os.environ["COMPARE_FOLDER"], os.environ["RANK"])) as cases:
        dist.barrier()
        if dist.get_rank() == 0:
            print("ready", flush=True)
        for spec in map(str.strip, cases):
            seconds = measure(spec)
            if dist.get_rank() == 0:
                print(spec, seconds, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
