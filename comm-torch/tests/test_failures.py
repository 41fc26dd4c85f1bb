"""Bad arguments, ranks that disagree, and ranks that are late or lost."""

import os
import pickle
import signal
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import fails, on
from torch.nn.parallel import DistributedDataParallel


def assert_usable():
    data = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(data)
    assert data == 6


@on(3)
def test_ranks_that_disagree(rank):
    data = torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32)
    with fails("Mismatch", "ranks 0-1 have f32, rank 2 has i32") as caught:
        dist.all_reduce(data)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, dist.DistBackendError) and error.ranks == [2]
    work = dist.all_reduce(data, async_op=True)
    with pytest.raises(RuntimeError, match="rank 2 has i32"):
        work.get_future().wait()
    with fails("Mismatch", "rank 2 has i32"):
        work.wait()
    assert work.is_completed() and not work.is_success() and work.exception().kind == "Mismatch"
    assert data.tolist() == [1] * 4
    with fails("Mismatch", r"rank 0 has \[4\].*rank 2 has \[5\]"):
        dist.all_reduce(torch.ones(4 + rank // 2).to_sparse())
    assert_usable()


@on(3)
def test_an_all_to_all_that_gets_less_than_it_expects(rank):
    sent, out = [1, 1, 1 - (rank == 1)], torch.zeros(3)
    work = dist.all_to_all_single(out, torch.ones(sum(sent)), [1] * 3, sent, async_op=True)
    if rank == 2:
        with fails("Mismatch", r"expects \[1, 1, 1\] elements .* sent \[1, 0, 1\]"):
            work.wait()
    assert_usable()


def premultiplied():
    dist.all_reduce(torch.ones(4), dist._make_nccl_premul_sum(2.0))


REFUSED = {
    "only be summed": lambda: dist.all_reduce(torch.ones(4).to_sparse(), dist.ReduceOp.MAX),
    "PREMUL_SUM is not supported": premultiplied,
    "moved, but not reduced": lambda: dist.all_reduce(torch.empty(4, dtype=torch.float8_e5m2fnuz)),
    "is expanded": lambda: dist.all_reduce(torch.ones(1).expand(4)),
    "2 tensors, for 3 ranks": lambda: dist.all_gather([torch.ones(1)] * 2, torch.ones(1)),
    "was given 2": lambda: dist.group.WORLD.allreduce([torch.ones(4), torch.ones(4)]),
    "the root is -1": lambda: dist.group.WORLD.broadcast(torch.ones(4), -1),
    "split sizes": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1] * 3, [2] * 3),
}


@on(3)
def test_a_refusal_reaches_every_rank(rank):
    for cause, call in REFUSED.items():
        with fails("InvalidArgument" if rank == 1 else "Mismatch", cause):
            call() if rank == 1 else dist.all_reduce(torch.ones(4))
    with fails("InvalidArgument", f"send on rank {rank}: .* was given 2"):
        dist.group.WORLD.send([torch.ones(1), torch.ones(1)], (rank + 1) % 3, 0)
    with fails("InvalidArgument", "the source is -2"):
        dist.group.WORLD.recv([torch.ones(1)], -2, 0)
    assert_usable()


@pytest.mark.parametrize("setting", ["group", "later", "call", "method"])
@on(3)
def test_a_timeout_names_the_late_rank_and_ends_only_its_group(rank, setting):
    short = timedelta(seconds=1)
    dist.barrier()
    group = dist.new_group(timeout=short if setting == "group" else None)
    if setting == "later":
        group.set_timeout(short)
    if rank != 1:
        with fails("Timeout", "barrier timed out after 1 s .* rank 1 has not arrived"):
            if setting == "method":
                group.barrier(short).wait()
            else:
                dist.barrier(group, timeout=short if setting == "call" else None)
    assert_usable()


@on(3)
def test_a_group_that_cannot_form_does_not_stop_the_next(rank):
    short = timedelta(seconds=0.3)
    # Rank 2 makes a group of its own instead, which keeps torch's names for groups in step.
    if rank == 2:
        dist.new_group([2])
    else:
        with fails("Timeout", "timed out after 0.3 s"):
            dist.new_group([0, 1, 2], timeout=short)
    dist.barrier()
    for ranks in ([0, 1], [1, 2], [0, 1, 2]):
        group = dist.new_group(ranks)
        if rank in ranks:
            data = torch.tensor(rank)
            dist.all_reduce(data, group=group)
            assert data == sum(ranks)
    assert_usable()


@on(2)
def test_a_timeout_says_which_call_of_another_group_the_late_rank_is_in(rank):
    group = dist.new_group()
    if rank == 0:
        with fails("Timeout", r"rank 1 has not arrived \(it is in all_reduce"):
            dist.barrier(group, timeout=timedelta(seconds=1))
    dist.all_reduce(torch.ones(1))


@on(2, backend=None)
def test_a_rank_that_never_starts(rank, store):
    os.environ["COMM_TIMEOUT"] = "0.5"
    if rank == 0:
        with fails("Timeout", "timed out after 0.5 s .* rank 1 has not arrived"):
            dist.init_process_group("comm", store=store, rank=0, world_size=2)


@on(3, statuses=[0, 0, -signal.SIGKILL])
def test_ddp_hears_of_a_killed_rank(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"all_reduce on rank .*rank 2"):
        loss.backward()
    with fails("PeerLost", "rank 2"):
        dist.barrier()


@on(2)
def test_a_dropped_work_that_fails_is_a_warning(rank):
    if rank == 1:
        time.sleep(0.3)
        with fails("Mismatch", "disagree"):
            dist.barrier()
        return
    with warnings.catch_warnings(record=True) as caught:
        dist.all_reduce(torch.ones(4)[::2], async_op=True)
        while not caught:
            time.sleep(0.01)
    assert "was dropped has failed: all_reduce on rank 0: ranks disagree" in str(caught[0].message)
