"""How the ranks of a new process group meet."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import _interrupt, _native
from ._group import ProcessGroup
from ._interrupt import interruptible


class Store:
    """torch's store, in the form that the library calls."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._aborted: str | None = None

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        if self._aborted:
            raise InterruptedError(self._aborted)
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def abort(self, reason: str) -> None:
        self._aborted = reason


# MPI starts only once in a process. So a world on it leaves a communicator here, by its rank and
# size, from which the next such world is made.
_on_mpi: dict[tuple[int, int], _native.Group] = {}
os.register_at_fork(after_in_child=_on_mpi.clear)


def create(opts: Any, backend_options: object) -> ProcessGroup:
    """What torch calls for each new group, on its members alone."""
    _interrupt.watch()
    rank, size, timeout = opts.group_rank, opts.group_size, _timeout(opts.timeout)
    world = dist.group.WORLD
    if isinstance(world, ProcessGroup) and (parent := world.parent_of_groups):
        group = interruptible(parent, parent.group, opts.global_ranks_in_group, timeout)
        return ProcessGroup(opts.store, rank, size, group)
    if world is not None:
        return ProcessGroup(opts.store, rank, size, _connect(opts.store, rank, size, timeout))
    if kept := _on_mpi.get((rank, size)):
        group = interruptible(kept, kept.group, range(size), timeout)
    else:
        group = _connect(opts.store, rank, size, timeout)
        if group.backend() == "mpi":
            _on_mpi[rank, size] = interruptible(group, group.duplicate)
    # With a parent of their own, groups neither wait for the world's calls nor fail with it.
    return ProcessGroup(opts.store, rank, size, group, interruptible(group, group.duplicate))


def _connect(through: dist.Store, rank: int, size: int, timeout: timedelta | None) -> _native.Group:
    store = Store(through)
    return interruptible(store, _native.Group.connect, store, rank, size, timeout)


def _timeout(given: timedelta) -> timedelta | None:
    """torch always gives one, so `COMM_TIMEOUT` takes the place of its default."""
    is_default = given == dist.constants.default_pg_timeout
    return None if is_default and os.environ.get("COMM_TIMEOUT") else given
