"""Runs a test on several ranks. They are forked, since importing torch takes seconds."""

import faulthandler
import functools
import inspect
import multiprocessing
import signal
import tempfile
import time
from datetime import timedelta

import pytest

# Each rank that makes an optimizer would take seconds to import this.
import torch._dynamo  # noqa: F401
import torch.distributed as dist

import comm_torch

LIMIT = 60


def run(size, body, *, backend="comm", timeout=30, statuses=None):
    """Runs `body(rank)` in a new world or, with no `backend`, `body(rank, store)` in none."""

    def main(rank, path):
        faulthandler.register(signal.SIGTERM, file=2, chain=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        store = dist.FileStore(path)
        if backend is None:
            return body(rank, store)
        limit = timedelta(seconds=timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        body(rank)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=main, args=(it, f"{folder}/store")) for it in range(size)]
        deadline = time.monotonic() + LIMIT
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(max(0, deadline - time.monotonic()))
            assert [rank.exitcode for rank in ranks] == (statuses or [0] * size)
        finally:
            for rank in filter(fork.Process.is_alive, ranks):
                rank.terminate()
                rank.join(1)
                rank.kill()


def on(size, **options):
    """Makes a test of a function that each rank runs, with its `rank` as the first argument."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run(size, functools.partial(body, **arguments), **options)

        # pytest takes the other arguments for fixtures and parameters.
        given = ["rank"] if options.get("backend", "comm") else ["rank", "store"]
        test.__signature__ = inspect.signature(functools.partial(body, *given))
        return test

    return decorate


def fails(kind, pattern):
    return pytest.raises(comm_torch.CommError, match=pattern, check=lambda it: it.kind == kind)
