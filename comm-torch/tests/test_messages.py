"""Sends and receives."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import fails, on


def values(rank, count=6):
    return torch.arange(count) * 3 + rank


@on(3)
def test_a_ring_of_long_messages(rank):
    before, after, count = (rank - 1) % 3, (rank + 1) % 3, 1 << 19
    outs = torch.zeros(count, 2, dtype=torch.int64)
    transfers = [
        dist.P2POp(dist.isend, values(rank, count), after),
        dist.P2POp(dist.isend, values(rank + 10, 2 * count)[::2], before),
        dist.P2POp(dist.irecv, outs[:, 0], before),
        dist.P2POp(dist.irecv, outs[:, 1], after),
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    assert torch.equal(outs[:, 0], values(before, count))
    assert torch.equal(outs[:, 1], values(after + 10, 2 * count)[::2])


@on(2)
def test_a_receive_whose_work_is_dropped_still_takes_its_message(rank):
    early, late, last = torch.zeros(3, 6, dtype=torch.int64)
    if rank == 0:
        dist.irecv(early, 1)
    dist.barrier()
    if rank == 1:
        for number in range(3):
            dist.send(values(number), 0)
        return
    work = dist.irecv(late, 1)
    dist.recv(last, 1)
    del work
    for number, out in enumerate([early, late, last]):
        assert torch.equal(out, values(number))


@on(3)
def test_tags_and_any_source(rank):
    if rank:
        for work in [dist.isend(values(rank + 10 * tag), 0, tag=tag) for tag in (-1, 7)]:
            work.wait()
        return
    for tag in (7, -1):
        outs = torch.zeros(2, 2, 3, dtype=torch.int64)
        senders = [dist.recv(out, tag=tag) for out in outs]
        assert sorted(senders) == [1, 2]
        assert torch.equal(outs.flatten(1), torch.stack([values(it + 10 * tag) for it in senders]))


@on(3)
def test_objects_and_ranks_in_a_group(rank):
    group, objects = dist.new_group([1, 2]), [None]
    if rank == 2:
        dist.send_object_list([{"step": 3}], dst=1, group=group)
    elif rank == 1:
        assert (dist.recv_object_list(objects, 2, group), objects) == (2, [{"step": 3}])


@on(2)
def test_a_wait_that_times_out_leaves_the_receive_posted(rank):
    out = values(9)
    if rank == 0:
        work = dist.irecv(out, 1)
        future = work.get_future()
        with fails("Timeout", "wait timed out after 0.05 s"):
            work.wait(timedelta(seconds=0.05))
        assert not work.is_completed() and not future.done()
    dist.barrier()
    if rank == 1:
        return dist.send(values(1), 0)
    assert torch.equal(future.wait()[0], values(1))
    assert work.wait(timedelta(seconds=5)) and work.is_success() and work.source_rank() == 1


@on(2)
def test_a_messages_time_begins_with_its_wait(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.3))
    long, short = values(rank, 1 << 19), values(rank)
    if rank == 0:
        sending = dist.isend(long, 1, group)
        assert dist.irecv(short, 1, group).wait(timedelta(seconds=20))
        assert sending.wait(timedelta(seconds=20))
    else:
        time.sleep(0.8)
        works = [dist.isend(short, 0, group), dist.irecv(long, 0, group)]
        assert all(work.wait(timedelta(seconds=20)) for work in works)
    assert torch.equal(long, values(0, 1 << 19)) and torch.equal(short, values(1))


@on(2)
def test_a_wait_for_a_message_ends_at_the_groups_timeout(rank):
    groups = [dist.new_group() for _ in range(3)]
    for group in groups:
        group.set_timeout(timedelta(seconds=0.1))
    if rank == 0:
        with fails("Timeout", "recv from rank 1 with tag 7 timed out after 0.1 s") as caught:
            dist.recv(values(0), 1, groups[0], tag=7)
        assert caught.value.ranks == [1]
        with fails("Timeout", "rank 1 has not received it"):
            dist.send(values(0, 1 << 19), 1, groups[1])
        with pytest.raises(RuntimeError, match="no rank has sent it"):
            dist.irecv(values(0), group=groups[2]).get_future().wait()
    dist.barrier()
    if rank == 1:
        with fails("PeerLost", "rank 1 has not sent it"):
            dist.barrier(groups[0], timeout=timedelta(seconds=20))


@on(2)
def test_a_message_that_does_not_fit_waits_for_one_that_does(rank):
    if rank == 1:
        return dist.send(values(1), 0)
    with fails("Mismatch", "6.*7|7.*6"):
        dist.recv(values(0, 7), 1)
    out = values(0)
    dist.recv(out, 1)
    assert torch.equal(out, values(1))


@on(2)
def test_destroying_a_group_withdraws_its_receives(rank):
    group = dist.new_group()
    work = dist.irecv(values(0), 1 - rank, group)
    dist.barrier()
    dist.destroy_process_group(group)
    with fails("Backend", "destroyed before a message came"):
        work.wait()
    with fails("InvalidArgument", "has been destroyed"):
        group.barrier()
