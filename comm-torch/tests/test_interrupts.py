"""Ctrl-C, which another thread of the rank sends, and so only if the wait has released the GIL."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import fails, on
from torch.nn.parallel import DistributedDataParallel

from comm_torch import _interrupt


def press_soon():
    _interrupt.GRACE = 0.2
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()


WAITS = {
    "blocking": lambda loss: dist.all_reduce(torch.ones(3)),
    "started": lambda loss: dist.barrier(async_op=True).wait(),
    "future": lambda loss: dist.barrier(async_op=True).get_future().wait(),
    "recv": lambda loss: dist.recv(torch.ones(3)),
    "ddp": lambda loss: loss.backward(),
}


# With no answer to Ctrl-C, these would outlast the test's time limit.
@pytest.mark.parametrize("wait", WAITS)
@on(2, timeout=600)
def test_a_wait_ends_and_the_peer_hears_why(rank, wait):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        with fails("PeerLost", "interrupted by Ctrl-C"):
            dist.recv(torch.ones(1), 0)
        return
    press_soon()
    with pytest.raises(KeyboardInterrupt):
        try:
            WAITS[wait](loss)
        finally:
            # torch's C++ code raises our error, and Python then runs the handler.
            time.sleep(0.01)


@on(1, backend=None)
def test_a_wait_for_ranks_to_start(rank, store):
    press_soon()
    with pytest.raises(KeyboardInterrupt):
        dist.init_process_group("comm", store=store, rank=0, world_size=2)


@pytest.mark.parametrize("handler", ["own", "default"])
@on(2)
def test_a_program_that_handles_it_keeps_its_group(rank, handler):
    data, heard = torch.tensor(rank + 1), []
    if rank == 1:
        time.sleep(1)
    elif handler == "own":
        signal.signal(signal.SIGINT, lambda *_: heard.append(True))
        press_soon()
    else:
        press_soon()
        with pytest.raises(KeyboardInterrupt):
            time.sleep(30)
    dist.all_reduce(data)
    assert (data.item(), bool(heard)) == (3, rank == 0 and handler == "own")


@on(2)
def test_a_forked_childs_signal_is_not_its_parents(rank):
    _interrupt.GRACE = 0.1
    if rank == 1:
        time.sleep(1)
    elif os.fork() == 0:
        try:
            time.sleep(0.2)
            signal.raise_signal(signal.SIGINT)
        finally:
            os._exit(0)
    data = torch.tensor(rank + 1)
    dist.all_reduce(data)
    assert data == 3
