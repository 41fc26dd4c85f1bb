"""A started send or receive, and its deadline."""

from datetime import timedelta
from typing import NamedTuple

from torch.futures import Future

from . import _native
from ._deadlines import Deadline
from ._error import CommError
from ._started import Started
from ._tensors import Outputs


class Subject(NamedTuple):
    """What it takes to say that a message has timed out."""

    is_send: bool
    rank: int
    # It is `None` for a receive from any rank.
    peer: int | None
    tag: int
    timeout: timedelta | None

    def timeout_error(self) -> CommError:
        assert self.timeout is not None
        if self.is_send:
            call = f"send to rank {self.peer}"
            cause = f"rank {self.peer} has not received it"
        elif self.peer is None:
            call = "recv from any rank"
            cause = "no rank has sent it"
        else:
            call = f"recv from rank {self.peer}"
            cause = f"rank {self.peer} has not sent it"
        text = (
            f"{call} with tag {self.tag} timed out after {self.timeout.total_seconds():g} s "
            f"on rank {self.rank}: {cause}"
        )
        return CommError(text, "Timeout", [] if self.peer is None else [self.peer])


class Message(Started):
    """A send or a receive. Its deadline begins when the program waits, or asks for its future."""

    def __init__(
        self, group: _native.Group, native: _native.Work, outputs: Outputs, subject: Subject
    ) -> None:
        super().__init__(group, native, outputs)
        self._subject = subject
        self._has_expired = False
        self._deadline_of_future: Deadline | None = None

    def wait(self) -> None:
        deadline = self._begin_deadline()
        try:
            super().wait()
        finally:
            if deadline is not None:
                deadline.cancel()

    def finish(self) -> None:
        try:
            super().finish()
        except CommError:
            if self._has_expired:
                raise self._subject.timeout_error() from None
            raise

    def future(self) -> Future:
        if self._future is None and not self.native.is_done():
            self._deadline_of_future = self._begin_deadline()
        return super().future()

    def after_watching(self) -> None:
        if self._deadline_of_future is not None:
            self._deadline_of_future.cancel()

    def _begin_deadline(self) -> Deadline | None:
        timeout = self._subject.timeout
        return None if timeout is None else Deadline(timeout.total_seconds(), self._expire)

    def _expire(self) -> None:
        if not self.native.is_done():
            self._has_expired = True
            self.group.abort(str(self._subject.timeout_error()))
