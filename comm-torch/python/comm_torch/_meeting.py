"""How the ranks of a new process group meet."""

import os
import socket
from contextlib import suppress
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
        self.local_ip = _own_address_towards(store)

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        if self._aborted:
            raise InterruptedError(self._aborted)
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def abort(self, reason: str) -> None:
        self._aborted = reason


def _own_address_towards(store: dist.Store) -> str | None:
    """The address from which this machine reaches the store, if that is a `TCPStore`."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return None
    routes = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)
    for family, kind, _, _, address in routes:
        # Connecting a UDP socket picks a route, and sends nothing.
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return None


def create(opts: Any, backend_options: object) -> ProcessGroup:
    """What torch calls for each new group, on its members alone."""
    _interrupt.watch()
    rank, size, timeout = opts.group_rank, opts.group_size, _timeout(opts.timeout)
    world = dist.group.WORLD
    if isinstance(world, ProcessGroup) and (parent := world.parent_of_groups):
        group = interruptible(parent, parent.group, opts.global_ranks_in_group, timeout)
        return ProcessGroup(opts.store, rank, size, group)
    group = _connect(opts.store, rank, size, timeout)
    if world is not None:
        return ProcessGroup(opts.store, rank, size, group)
    # With a parent of their own, groups neither wait for the world's calls nor fail with it.
    return ProcessGroup(opts.store, rank, size, group, interruptible(group, group.duplicate))


def _connect(through: dist.Store, rank: int, size: int, timeout: timedelta | None) -> _native.Group:
    store = Store(through)
    return interruptible(store, _native.Group.connect, store, rank, size, timeout)


def _timeout(given: timedelta) -> timedelta | None:
    """torch always gives one, so `COMM_TIMEOUT` takes the place of its default."""
    is_default = given == dist.constants.default_pg_timeout
    return None if is_default and os.environ.get("COMM_TIMEOUT") else given
