"""torch's `Work`, for a call that has ended, a started collective, or a message.

These are Gloo's rules, on which DDP relies:

- A work is complete once its outputs are in the program's tensors.
- By then its future is done too, and that future's callbacks have run.
- A call goes on, and fills its outputs, even if the program drops the work.
"""

import inspect
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from . import _gaps, _native
from ._error import CommError
from ._started import Started

_LONGEST_POLL = 0.01


@_gaps.untraced
class Work(dist.Work):
    """It is complete when `call` is, or at once if there is none."""

    def __init__(self, tensors: list[Tensor], call: Started | None = None) -> None:
        super().__init__()
        self._tensors = tensors
        self._call = call
        if call is not None:
            call.work = weakref.ref(self)
            call.fill_outputs_unasked()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._call is not None:
            if timeout and timeout > timedelta(0):
                poll(self._call.native, timeout.total_seconds())
            self._call.wait()
        return True

    def is_completed(self) -> bool:
        return self._call is None or self._call.is_complete()

    def exception(self) -> CommError | None:
        if self.is_completed():
            try:
                self.wait()
            except CommError as error:
                return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        self.wait()
        if self._call is None or self._call.sender is None:
            raise CommError("only a receive has a source rank", "InvalidArgument")
        return self._call.sender

    def get_future(self) -> Future:
        if _gaps.search.is_on:
            _gaps.search.found = self
            return Future()
        is_half = len(self._tensors) == 1 and self._tensors[0].dtype is torch.float16
        if is_half and _gaps.is_called_from_cpp(inspect.currentframe()):
            return _gaps.tensor_list_future(self.result())
        if self._call is not None:
            return self._call.future()
        future = Future()
        future.set_result(self._tensors)
        return future


def poll(work: _native.Work, limit: float) -> None:
    """Waits up to `limit` seconds for the call to end, and leaves its outcome unread."""
    start = time.monotonic()
    while not work.is_done():
        waited = time.monotonic() - start
        if waited >= limit:
            raise CommError(f"wait timed out after {limit} s; the call goes on", "Timeout")
        time.sleep(min(waited / 8, _LONGEST_POLL))
