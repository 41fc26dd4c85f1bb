"""A started call, and what is due at its end: the copies into its outputs, and its future."""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch.futures import Future

from . import _completions, _interrupt, _native
from ._error import CommError
from ._tensors import Outputs


class Started:
    """A started call. Unlike its `Work`, it lasts until all that is due at its end is done."""

    def __init__(self, group: _native.Group, native: _native.Work, outputs: Outputs) -> None:
        self.group = group
        self.native = native
        self.outputs = outputs
        # The rank that a receive got its message from.
        self.sender: int | None = None
        # A weak reference to the `Work`, which tells whether the program has dropped that.
        self.work: Callable[[], object] | None = None
        # It guards the outputs' copies and the fields below.
        self._lock = threading.Lock()
        self._action: _completions.Action | None = None
        self._future: Future | None = None
        # What completes `_future`, if that is left to the action.
        self._promise: Future | None = None
        self._interruption: object = None

    def wait(self) -> None:
        try:
            self.finish()
        except CommError:
            self._join_action()
            raise
        self._join_action()

    def wait_quietly(self) -> None:
        """Leaves the error, if there is one, to whoever waits next."""
        with suppress(CommError):
            self.wait()

    def is_complete(self) -> bool:
        if not self.native.is_done():
            return False
        if self._action is not None and self._action.is_due():
            return False
        self.wait_quietly()
        return True

    def finish(self) -> None:
        """Waits for the library, and then fills the outputs."""
        self.sender = _interrupt.interruptible(self.group, self.native.wait)
        with self._lock:
            self.outputs.finish()

    def _join_action(self) -> None:
        if self._action is not None:
            self._action.join()

    def fill_outputs_unasked(self) -> None:
        """Has the outputs filled at the end, even if nobody waits."""
        if self.outputs.copies:
            self._watch()

    def future(self) -> Future:
        with self._lock:
            if self._future is not None:
                return self._future
            promise = Future()
            self._future = _raising(promise)
            if not self.ends_future_at_once():
                self._promise = promise
                self._interruption = _interrupt.begin(self.group)
                self._watch()
                return self._future
        self._settle(promise, self._error())
        return self._future

    def ends_future_at_once(self) -> bool:
        """True if `future` waits for the call itself, and does not leave that to an action."""
        return self.native.is_done()

    def _watch(self) -> None:
        """Has another thread do what is due at the call's end."""
        if self._action is None:
            self.before_watching()
            self._action = _completions.Action(self.native, self._conclude)

    def before_watching(self) -> None:
        """For subclasses. It runs when the call gets an action."""

    def after_watching(self) -> None:
        """For subclasses. It runs when that action ends."""

    def _conclude(self) -> None:
        error = self._error()
        with self._lock:
            promise = self._promise
            self._promise = None
        if promise is not None:
            _interrupt.end(self._interruption)
            self._settle(promise, error)
        self.after_watching()
        is_dropped = promise is None and self.work is not None and self.work() is None
        if error is not None and is_dropped:
            warnings.warn(f"a call whose work was dropped has failed: {error}", stacklevel=1)

    def _error(self) -> Exception | None:
        try:
            self.finish()
        except Exception as error:
            return error
        return None

    def _settle(self, promise: Future, error: Exception | None) -> None:
        if error is None:
            promise.set_result(self.outputs.tensors)
        else:
            promise.set_exception(error)


def _raising(promise: Future) -> Future:
    """`set_exception` may store the error as a value, which torch's C++ code takes for a result."""
    return promise.then(lambda done: done.wait())


class Collective(Started):
    def __init__(
        self,
        group: _native.Group,
        native: _native.Work,
        outputs: Outputs,
        watched: set["Collective"],
    ) -> None:
        """`watched` has the group's collectives that still have copies or a future due."""
        super().__init__(group, native, outputs)
        self._watched = watched
        # A barrier is complete only when these are.
        self.earlier: Sequence[Collective] = ()

    def finish(self) -> None:
        super().finish()
        for call in self.earlier:
            call.wait_quietly()
        self.earlier = ()

    def ends_future_at_once(self) -> bool:
        # A callback that asks for a future often waits for it, as DDP's PowerSGD hook does.
        return self.native.is_done() or _completions.is_in_action()

    def before_watching(self) -> None:
        self._watched.add(self)

    def after_watching(self) -> None:
        self._watched.discard(self)
