"""The lifetime and completion of a `Work` and of its future."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on
from test_collectives import LONG, RANKS, SIZE, strided, total, values
from torch.multiprocessing.reductions import StorageWeakRef


@on(SIZE)
def test_a_finished_works_future_is_done_and_its_callbacks_have_run(rank):
    heard = []

    def listen(future):
        time.sleep(0.02)
        heard.append(future.value()[0])

    for number in range(5):
        time.sleep(0.02 * (rank == 2))
        early = dist.all_reduce(values(rank, 2, number), async_op=True)
        early.get_future().add_done_callback(listen)
        late = dist.all_reduce(values(rank, 3), async_op=True)
        early.wait()
        assert torch.equal(heard[number], total(2, number))
        late.wait()
        assert late.is_completed() and late.get_future().done()
        assert torch.equal(late.result()[0], total(3))


@on(SIZE)
def test_a_barrier_completes_earlier_calls(rank):
    for number in range(100):
        outs = [torch.zeros(4, 2) for _ in RANKS]
        dist.all_gather(outs, values(rank, 4, number), async_op=True)
        future = dist.all_reduce(values(rank, 4), async_op=True).get_future()
        if number % 2:
            dist.barrier()
        else:
            dist.barrier(async_op=True).wait()
        assert future.done()
        assert all(torch.equal(outs[it], values(it, 4, number)) for it in RANKS)


@on(SIZE)
def test_outputs_are_freed_once_their_futures_are(rank):
    storages = []
    for _ in range(20):
        outs = [torch.zeros(4, 2) for _ in RANKS]
        storages += [StorageWeakRef(out.untyped_storage()) for out in outs]
        dist.all_gather(outs, values(rank, 4), async_op=True).get_future().wait()
    del outs
    # The last callback may still be running. The job has a time limit.
    while not all(storage.expired() for storage in storages):
        time.sleep(0.01)


@on(SIZE)
def test_a_dropped_work_still_fills_its_output_and_keeps_its_input(rank):
    time.sleep(0.2 * (rank == 2))
    out = strided(torch.zeros(SIZE * LONG, 2))
    dist.all_gather_single(out, values(rank, LONG), async_op=True)
    plain = torch.zeros(SIZE * LONG, 2)
    dist.all_gather_single(plain, values(rank, LONG), async_op=True)
    reused = [torch.zeros(LONG, 2) for _ in range(8)]
    dist.all_reduce(torch.ones(1))
    expected = torch.cat([values(it, LONG) for it in RANKS])
    assert torch.equal(plain, expected) and not any(it.any() for it in reused)
    while not torch.equal(out, expected):
        time.sleep(0.01)


@on(SIZE)
def test_callbacks_may_make_calls_and_wait_for_other_futures(rank):
    other = dist.new_group()
    time.sleep(0.2 * (rank == 2))
    first = dist.all_reduce(values(rank, 2), async_op=True).get_future()
    second = dist.all_reduce(values(rank, 2, 1), async_op=True).get_future()

    def again(done):
        data = done.value()[0] + second.wait()[0]
        return dist.all_reduce(data, group=other, async_op=True).get_future().wait()[0]

    assert torch.equal(first.then(again).wait(), SIZE * (total(2) + total(2, 1)))


@pytest.mark.parametrize("lay", [torch.clone, strided])
@on(SIZE)
def test_destroying_a_group_completes_its_collectives(rank, lay):
    group = dist.new_group()
    time.sleep(0.3 * (rank == 2))
    outs = [torch.zeros(4, 2) for _ in RANKS]
    dist.all_gather(outs, values(rank, 4), group, async_op=True)
    data = lay(values(rank, LONG))
    dist.all_reduce(data, group=group, async_op=True)
    dist.destroy_process_group(group)
    assert torch.equal(data, total(LONG))
    assert all(torch.equal(outs[it], values(it, 4)) for it in RANKS)


@on(2)
def test_destroying_a_group_does_not_wait_for_a_rank_that_has_left_it(rank):
    group = dist.new_group(timeout=timedelta(seconds=600))
    if rank == 0:
        work = dist.barrier(group, async_op=True)
    dist.destroy_process_group(group)
    if rank == 0:
        assert work.is_completed() and work.exception().kind == "PeerLost"
    dist.barrier()
