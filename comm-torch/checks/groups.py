"""Makes many groups beside Gloo's, in one world after another.

Run it under torchrun on two machines.
"""

import os
import resource
import time

import torch
import torch.distributed as dist

import comm_torch

GROUPS = 100
WORLDS = 3


def use(group: dist.ProcessGroup) -> None:
    ranks = dist.get_process_group_ranks(group)
    data = torch.full([50_000], dist.get_rank())
    dist.all_reduce(data, group=group)
    assert data.eq(sum(ranks)).all()


def make_groups() -> None:
    """Each has the first rank, the last, and maybe others."""
    last = dist.get_world_size() - 1
    groups = []
    for number in range(GROUPS):
        ranks = sorted({0, number % last, last})
        backend = "gloo" if number % 10 == 0 else "comm"
        group = dist.new_group(ranks, backend=backend)
        if dist.get_rank() in ranks:
            assert backend == "gloo" or comm_torch.transport(group) == "ucx"
            groups.append(group)
    for group in groups:
        use(group)


def main() -> None:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    store, rank, size = next(dist.rendezvous("env://"))
    for world in range(WORLDS):
        backend = "gloo" if world == 1 else "comm"
        own_store = dist.PrefixStore(f"world-{world}", store)
        start = time.monotonic()
        dist.init_process_group(backend, store=own_store, rank=rank, world_size=size)
        make_groups()
        files = len(os.listdir("/proc/self/fd"))
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            taken = time.monotonic() - start
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(
                f"ok      {GROUPS} groups in a world on {backend}: {taken:.1f} s, "
                f"{files} open files, and a peak of {memory} MiB"
            )


if __name__ == "__main__":
    main()
