"""How the ranks of a new process group meet, and how a forked rank leaves it."""

import multiprocessing
import multiprocessing.util
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.context import SpawnProcess

import torch.distributed as dist

from . import _deadlines, _interrupt, _native
from ._error import CommError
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


# A duplicate of the world, from which other groups are made. They then share the world's
# connections and trace, and an error can say which of their calls a late rank is in. As it is not
# the world itself, they neither wait for the world's calls nor fail with it.
_parent: _native.Group | None = None


def open_world(store: dist.Store, rank: int, size: int, timeout: timedelta | None) -> _native.Group:
    global _parent
    world = _connect(store, rank, size, timeout)
    _parent = _closed_at_exit(interruptible(world, world.duplicate))
    return world


def open_group(
    store: dist.Store, rank: int, world_ranks: Sequence[int], timeout: timedelta | None
) -> _native.Group:
    """Makes a group from the parent or, if any member lacks that, connects it through the store.

    A failure ends the parent on this rank. The other members of a later group then lose this rank
    from their parents, and so they all go to the store.
    """
    parent = _parent
    if parent is not None:
        try:
            return _closed_at_exit(interruptible(parent, parent.subgroup, world_ranks, timeout))
        except CommError as error:
            close_parent()
            if error.kind == "Timeout":
                raise
    return _connect(store, rank, len(world_ranks), timeout)


def close_parent() -> None:
    global _parent
    parent = _parent
    _parent = None
    if parent is not None:
        parent.close()


def _connect(through: dist.Store, rank: int, size: int, timeout: timedelta | None) -> _native.Group:
    _interrupt.watch()
    _deadlines.serve()
    store = Store(through)
    return _closed_at_exit(interruptible(store, _native.Group.connect, store, rank, size, timeout))


def _closed_at_exit(group: _native.Group) -> _native.Group:
    """A forked `Process` ends by `os._exit`, which skips the library's exit handlers."""
    process = multiprocessing.current_process()
    if multiprocessing.parent_process() is not None and not isinstance(process, SpawnProcess):
        multiprocessing.util.Finalize(None, group.close, exitpriority=0)
    return group


def effective_timeout(given: timedelta) -> timedelta | None:
    """torch always gives a timeout, so `COMM_TIMEOUT` takes the place of its default."""
    setting = os.environ.get("COMM_TIMEOUT", "").strip()
    if given != dist.constants.default_pg_timeout or not setting:
        return given
    if setting.lower() == "none":
        return None
    try:
        return timedelta(seconds=float(setting))
    except (ValueError, OverflowError):
        # The library reads the variable too, and says what is wrong with it.
        return given
