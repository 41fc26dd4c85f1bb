"""torch's `Work`, for one call or for several."""

import threading
import time
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from . import _completions, _interrupt, _native
from ._dynamo import untraced
from ._error import CommError
from ._tensors import Outputs

# Before this, `set_exception` gives torch's C++ code, such as DDP's, the exception as a value.
_FUTURES_HOLD_ERRORS = hasattr(torch._C.Future, "_set_exception")


class Started:
    """A started call, until its outputs are in the program's tensors."""

    def __init__(self, group: _native.Group, native: _native.Work, outputs: Outputs) -> None:
        self.group, self.native, self.outputs = group, native, outputs
        self.copying = threading.Lock()

    def wait(self) -> int | None:
        sender = _interrupt.interruptible(self.group, self.native.wait)
        with self.copying:
            self.outputs.finish()
        return sender


@untraced
class Work(dist.Work):
    """It is done when all of `calls` are, so at once if there are none."""

    _sender: int | None = None
    _future: Future | None = None

    def __init__(self, tensors: list[Tensor], calls: tuple[Started, ...] = ()) -> None:
        super().__init__()
        self.tensors, self.calls = tensors, calls

    @staticmethod
    def of(call: Started) -> "Work":
        work = Work(call.outputs.tensors, (call,))
        if call.outputs.copies:
            # The outputs are due even if the program drops the work.
            held = weakref.ref(work)
            _completions.at_end(call.native, lambda: _finish_unasked(call, held))
        return work

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and timeout > timedelta(0):
            self._poll(timeout.total_seconds())
        for call in self.calls:
            self._sender = call.wait()
        return True

    def _poll(self, limit: float) -> None:
        start = time.monotonic()
        while not all(call.native.is_done() for call in self.calls):
            if (waited := time.monotonic() - start) >= limit:
                raise CommError(f"wait timed out after {limit} s; the call goes on", "Timeout")
            time.sleep(min(waited / 8, 0.01))

    def is_completed(self) -> bool:
        is_done = all(call.native.is_done() for call in self.calls)
        if is_done:
            self._error()
        return is_done

    def _error(self) -> Exception | None:
        try:
            self.wait()
        except Exception as error:
            return error
        return None

    def exception(self) -> Exception | None:
        return self._error() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self.tensors

    def source_rank(self) -> int:
        self.wait()
        if self._sender is None:
            raise CommError("only a receive has a source rank", "InvalidArgument")
        return self._sender

    _source_rank = source_rank

    def get_future(self) -> Future:
        if self._future is None:
            future = Future()
            self._future = future if _FUTURES_HOLD_ERRORS else future.then(lambda it: it.wait())
            self._settle_after(self.calls, future)
        return self._future

    def _settle_after(self, calls: tuple[Started, ...], future: Future) -> None:
        # A callback that asks for a future often waits for it, as DDP's PowerSGD hook does.
        if calls and not _completions.is_in_action():
            key = _interrupt.begin(calls[0].group)

            def settle() -> None:
                self._error()
                _interrupt.end(key)
                self._settle_after((), future)

            _completions.at_end(calls[-1].native, settle)
        elif (error := self._error()) is None:
            future.set_result(self.tensors)
        else:
            future.set_exception(error)


def _finish_unasked(call: Started, held: Callable[[], Work | None]) -> None:
    try:
        call.wait()
    except Exception as error:
        if held() is None:
            warnings.warn(f"a call whose work was dropped has failed: {error}", stacklevel=1)
