"""How jobs and groups start and end."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import LIMIT, fails, on, run
from torch.utils.data import DataLoader

import comm_torch


def ranks_of(group=None):
    out = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_single(out, torch.tensor([dist.get_rank()]), group)
    return out.tolist()


@on(5)
def test_groups(rank):
    lists = [[0, 2, 4], [1, 2], [3], [0, 1, 2, 3, 4]]
    for ranks, group in [(ranks, dist.new_group(ranks, group_desc="some")) for ranks in lists]:
        if rank in ranks:
            assert ranks_of(group) == ranks
            assert (dist.get_backend(group), group.group_desc) == ("comm", "some")
            dist.destroy_process_group(group)
    own = list(range(rank % 2, 5, 2))
    assert ranks_of(dist.new_group(own, use_local_synchronization=True)) == own


@pytest.mark.parametrize("world", ["gloo", "comm"])
def test_a_group_of_another_backend_than_the_worlds(world):
    def body(rank):
        group = dist.new_group([0, 2], backend="comm" if world == "gloo" else "gloo")
        assert rank == 1 or ranks_of(group) == [0, 2]
        assert ranks_of() == [0, 1, 2]

    run(3, body, backend=world)


@pytest.mark.skipif(
    torch.__version__ < "2.16.0.dev", reason="this torch splits only groups on GPUs"
)
@on(3)
def test_a_split_group(rank):
    group = dist.split_group(split_ranks=[[0, 2]], timeout=timedelta(seconds=0.5))
    if rank != 1:
        assert ranks_of(group) == [0, 2]
    if rank == 0:
        with fails("Timeout", "after 0.5 s"):
            dist.barrier(group)
    assert ranks_of() == [0, 1, 2]


@on(3, backend="cpu:comm,cuda:gloo")
def test_a_world_with_another_backend_for_gpus(rank):
    """NCCL does not start with no GPU, so Gloo stands in for it."""
    for group in (None, dist.new_group([0, 1, 2])):
        gc.collect()
        assert dist.get_backend_impl(group, torch.device("cuda")).name() == "gloo"
        assert comm_torch.transport(group) == "local"
        assert ranks_of(group) == [0, 1, 2]
        dist.barrier(group)


@on(3, backend=None)
def test_many_groups_between_machines_beside_gloo(rank, store):
    os.environ.update(COMM_BACKEND="ucx", COMM_MPI_SHM="0")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    lists = [[0, 1], [1, 2], [0, 2], [0, 1, 2]] * 3
    groups = [dist.new_group(ranks, backend="comm") for ranks in lists]
    for ranks, group in zip(lists, groups, strict=True):
        if rank in ranks:
            assert (comm_torch.transport(group), ranks_of(group)) == ("ucx", ranks)
        assert ranks_of() == [0, 1, 2]
    dist.destroy_process_group()


@pytest.mark.parametrize("ending", ["destroy", "return"])
@on(2, backend=None)
def test_a_forked_rank_delivers_its_last_messages(rank, store, ending):
    """It ends by `os._exit`, as every forked `multiprocessing.Process` does."""
    os.environ.update(COMM_BACKEND="ucx", COMM_MPI_SHM="0")
    dist.init_process_group("comm", store=store, rank=rank, world_size=2)
    peer = torch.tensor(os.getpid())
    dist.broadcast(peer, 1)
    if rank == 0:
        # A stopped peer takes nothing, so the messages are still here when their sends return.
        os.kill(peer.item(), signal.SIGSTOP)
        threading.Timer(0.3, os.kill, [peer.item(), signal.SIGCONT]).start()
        for number in range(50):
            dist.send(torch.full([1024], number), 1)
        if ending == "destroy":
            dist.destroy_process_group()
            os._exit(0)
        return
    out = torch.zeros(1024, dtype=torch.int64)
    for number in range(50):
        dist.recv(out, 0)
        assert out.eq(number).all()
    with fails("PeerLost", "dropped"):
        dist.barrier()


def thread_names():
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            names.add((task / "comm").read_text().strip())
    return names


@pytest.mark.parametrize("transport", ["local", "ucx"])
@on(3, backend=None)
def test_one_world_after_another_leaves_nothing(rank, store, transport):
    os.environ.update(COMM_BACKEND=transport, COMM_MPI_SHM="0")
    counts = []
    for _ in range(4):
        dist.init_process_group("comm", store=store, rank=rank, world_size=3)
        assert comm_torch.transport() == transport
        assert ranks_of() == ranks_of(dist.new_group()) == [0, 1, 2]
        dist.destroy_process_group()
        # A world's threads end in the background. The job has a time limit.
        while {"comm-engine", "comm-control"} & thread_names():
            time.sleep(0.01)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] == counts[0]


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        with fails("Unsupported", "forked child"):
            dist.barrier()
        return index * (dist.get_rank() + 1)


@on(2)
def test_forked_data_loaders(rank):
    sums = []
    for _ in range(2):
        for batch in DataLoader(Rows(), 4, num_workers=2, multiprocessing_context="fork"):
            sums += dist.all_reduce(batch, async_op=True).get_future().wait()[0].tolist()
    assert sums == [3 * index for index in range(8)] * 2


def test_torchrun_runs_the_example_and_traces_it(tmp_path):
    example = Path(__file__).parents[1] / "examples/hello.py"
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2"]
    environment = os.environ | {"COMM_TRACE_DIR": str(tmp_path)}
    command = ["timeout", str(LIMIT), *torchrun, example]
    output = subprocess.check_output(command, env=environment, text=True)
    assert sorted(output.splitlines()) == ["rank 0 of 2: 0.5", "rank 1 of 2: 0.5"]
    (trace,) = tmp_path.glob("torch-*/rank-1.jsonl")
    calls = [json.loads(line) for line in trace.read_text().splitlines()]
    assert [(it["op"], it["count"]) for it in calls if "op" in it] == [("avg", 1024)]


def leave_calls_behind(rank, path):
    dist.init_process_group("comm", f"file://{path}/store", rank=rank, world_size=2)
    data = torch.ones(1 << 22)
    if rank == 0:
        dist.all_reduce(data, async_op=True).get_future()
    else:
        time.sleep(1)
        dist.all_reduce(data)
        (path / "sum").write_text(str(data.sum().item()))


def test_spawned_ranks_finish_their_calls_at_exit(tmp_path):
    job = torch.multiprocessing.spawn(leave_calls_behind, [tmp_path], nprocs=2, join=False)
    try:
        assert job.join(LIMIT) or job.join(LIMIT)
    finally:
        for process in job.processes:
            process.kill()
    assert float((tmp_path / "sum").read_text()) == 2 << 22
