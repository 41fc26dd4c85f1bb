"""The threads that act on a started call's end when nobody waits for it, as for a future.

Actions run one at a time, in the order that their calls end. They run the program's callbacks,
which may wait for a later action, so one that takes long is overtaken.
"""

import atexit
import itertools
import os
import threading
import traceback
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
        self.is_stopped = False
        # The thread that waits for the next number holds this.
        self.receiving = threading.Lock()
        # The thread that runs an action holds this, unless it has overtaken another.
        self.turn = threading.Lock()
        # The first `add` takes this, and never gives it back.
        self.started = threading.Lock()

    def add(self, work: _native.Work, action: Callable[[], None]) -> None:
        if self.started.acquire(blocking=False):
            # One acts while the other receives.
            self.add_thread()
            self.add_thread()
        number = next(self.numbers)
        self.actions[number] = action
        self.queue.put_at_end(number, work)

    def add_thread(self) -> None:
        _Thread(target=self.serve, name="comm-futures", daemon=True).start()

    def serve(self) -> None:
        while True:
            with self.receiving:
                number = self.queue.get()
                if number == _STOP:
                    self.queue.put(_STOP)
                    return
                has_turn = self.turn.acquire(timeout=_OVERTAKE_AFTER)
            if not has_turn:
                # A new thread takes this one's place.
                self.add_thread()
                self.actions.pop(number)()
                return
            try:
                self.actions.pop(number)()
            finally:
                self.turn.release()


_pool = _Pool()


class Action:
    """Runs `function` once `work` has ended or another thread waits for it.

    A work may have only one action.
    """

    __slots__ = ("_pool", "_unfinished")

    def __init__(self, work: _native.Work, function: Callable[[], None]) -> None:
        self._pool = _pool
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

        def run() -> None:
            try:
                function()
            except Exception:
                # The thread is still needed. A warning that the program makes an error ends here.
                traceback.print_exc()
            finally:
                self._unfinished.release()

        _pool.add(work, run)

    def is_due(self) -> bool:
        """True if it has not run yet, and this thread may wait for that.

        Another action may not, since it could be ahead in line.
        """
        can_run = self._pool is _pool and not _pool.is_stopped
        return self._unfinished.locked() and can_run and not is_in_action()

    def join(self) -> None:
        if self.is_due():
            with self._unfinished:
                pass


def is_in_action() -> bool:
    return isinstance(threading.current_thread(), _Thread)


@atexit.register
def _stop() -> None:
    """A thread that is still inside torch when Python ends would abort the process."""
    _pool.is_stopped = True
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
