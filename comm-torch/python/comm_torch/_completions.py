"""The threads that act on a started call's end when nobody waits for it, as for a future.

Actions run one at a time, in the order that their calls end. They run the program's callbacks,
which may wait for a later action, so one that takes long is overtaken.
"""

import atexit
import itertools
import os
import threading
from collections.abc import Callable

from . import _native

_OVERTAKE_AFTER = 0.1
_STOP = 0
_EXIT_LIMIT = 5.0


class _Thread(threading.Thread):
    pass


class _Pool:
    def __init__(self) -> None:
        self.queue = _native.Completions()
        self.actions: dict[int, Callable[[], None]] = {}
        self.numbers = itertools.count(_STOP + 1)
        self.receiving, self.turn = threading.Lock(), threading.Lock()
        self.started = threading.Lock()

    def add(self, work: _native.Work, action: Callable[[], None]) -> None:
        # One acts while the other receives.
        if self.started.acquire(blocking=False):
            self.add_thread()
            self.add_thread()
        number = next(self.numbers)
        self.actions[number] = action
        self.queue.put_at_end(number, work)

    def add_thread(self) -> None:
        _Thread(target=self.serve, name="comm-futures", daemon=True).start()

    def serve(self) -> None:
        has_turn = True
        while has_turn:
            with self.receiving:
                if (number := self.queue.get()) == _STOP:
                    self.queue.put(_STOP)
                    return
                has_turn = self.turn.acquire(timeout=_OVERTAKE_AFTER)
            try:
                if not has_turn:
                    self.add_thread()
                self.actions.pop(number)()
            finally:
                if has_turn:
                    self.turn.release()


_pool = _Pool()


def at_end(work: _native.Work, action: Callable[[], None]) -> None:
    """Runs `action`, which must not raise, once `work` has ended or another thread waits for it."""
    _pool.add(work, action)


def is_in_action() -> bool:
    return isinstance(threading.current_thread(), _Thread)


@atexit.register
def _stop() -> None:
    """A thread that is still inside torch when Python ends would abort the process."""
    _pool.queue.put(_STOP)
    for thread in threading.enumerate():
        if isinstance(thread, _Thread):
            thread.join(_EXIT_LIMIT)


def _forget_parent() -> None:
    global _pool
    _inherited.append(_pool)
    _pool = _Pool()


# A child never drops its parent's queue, whose locks a thread may have held at the fork.
_inherited: list[_Pool] = []
os.register_at_fork(after_in_child=_forget_parent)
