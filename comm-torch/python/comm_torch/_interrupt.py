"""Ctrl-C for waits that Python cannot interrupt: the library's, and torch's own for a future.

Python writes each signal's number to its wakeup descriptor. A thread reads that, and aborts the
waits that were going on at the signal and do not end by themselves. The main thread then comes
back to Python, which raises `KeyboardInterrupt`.
"""

import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar, TypeVarTuple

# A call that ends within this many seconds leaves its group usable, as for a last checkpoint.
GRACE = 1.0

# Linux's, which `socket` does not name. It tells a wait before the signal from one after it.
_SO_TIMESTAMP = 29
_TIMEVAL = struct.Struct("ll")

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Abortable(Protocol):
    def abort(self, reason: str) -> None: ...


# When each wait began, and what ends it.
_waits: dict[object, tuple[float, Abortable]] = {}
_sockets: list[socket.socket] = []


def begin(target: Abortable) -> object:
    key = object()
    _waits[key] = time.time(), target
    return key


def end(key: object) -> None:
    _waits.pop(key, None)


def interruptible(
    target: Abortable, wait: Callable[[*_Arguments], _Result], *arguments: *_Arguments
) -> _Result:
    key = begin(target)
    try:
        return wait(*arguments)
    finally:
        end(key)


def watch() -> None:
    """Takes the wakeup descriptor if it is free. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return
    if not _sockets:
        reader, writer = socket.socketpair(type=socket.SOCK_DGRAM)
        reader.setblocking(True)
        writer.setblocking(False)
        reader.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        threading.Thread(target=_serve, args=[reader], name="comm-interrupt", daemon=True).start()
        _sockets.extend([reader, writer])
    own = _sockets[1].fileno()
    if (other := signal.set_wakeup_fd(own, warn_on_full_buffer=False)) not in (-1, own):
        signal.set_wakeup_fd(other)


def _serve(reader: socket.socket) -> None:
    while True:
        number, stamps, *_ = reader.recvmsg(1, socket.CMSG_SPACE(_TIMEVAL.size))
        # A program's own handler may want the call to go on.
        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_default and number == bytes([signal.SIGINT]):
            seconds, microseconds = _TIMEVAL.unpack(stamps[0][2])
            signaled = seconds + (microseconds + 1) / 1e6
            time.sleep(max(0.0, signaled + GRACE - time.time()))
            for began, target in _waits.copy().values():
                if began <= signaled:
                    target.abort("it was interrupted by Ctrl-C")


def _forget_parent() -> None:
    """A child's signals are not its parent's."""
    if _sockets and (other := signal.set_wakeup_fd(-1)) != _sockets[1].fileno():
        signal.set_wakeup_fd(other)
    while _sockets:
        _sockets.pop().close()
    _waits.clear()


os.register_at_fork(after_in_child=_forget_parent)
