"""The deadlines of messages.

In torch, a message's time begins when the program waits for it. In the library it begins with the
message. So messages are started with no deadline, and a thread here ends the waits that take too
long.
"""

import os
import threading
import time
from collections.abc import Callable

_TICK = 0.1

# While the process is suspended, at most this many seconds count.
_LONGEST_TICK = 1.0


class Deadline:
    """Calls `expire` on another thread after `seconds`, unless it is cancelled before."""

    __slots__ = ("expire", "seconds_left")

    def __init__(self, seconds: float, expire: Callable[[], None]) -> None:
        self.seconds_left = seconds
        self.expire = expire
        _running.add(self)

    def cancel(self) -> None:
        _running.discard(self)


_running: set[Deadline] = set()
_is_served = False


def serve() -> None:
    """Starts the thread, unless this process has it."""
    global _is_served
    if not _is_served:
        _is_served = True
        threading.Thread(target=_count_down, name="comm-deadlines", daemon=True).start()


def _count_down() -> None:
    while True:
        _tick()


def _tick() -> None:
    # A deadline counts only the ticks that it has seen whole.
    counted = _running.copy()
    start = time.monotonic()
    time.sleep(_TICK)
    passed = min(time.monotonic() - start, _LONGEST_TICK)
    for deadline in counted & _running:
        deadline.seconds_left -= passed
        if deadline.seconds_left <= 0:
            deadline.cancel()
            deadline.expire()


def _forget_parent() -> None:
    global _is_served
    _is_served = False
    _running.clear()


os.register_at_fork(after_in_child=_forget_parent)
