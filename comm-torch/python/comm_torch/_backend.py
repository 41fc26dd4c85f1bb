"""The c10d `Backend`. torch calls its methods, whose names and arguments are torch's."""

import math
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from . import _collectives, _gaps, _meeting, _native, _sparse, _tensors
from ._collectives import Call, only, reduce_op
from ._error import CommError
from ._interrupt import interruptible
from ._messages import Message, Subject
from ._started import Collective
from ._tensors import Outputs, memory, readable
from ._work import Work, poll

NAME = "comm"

_NO_TIME = timedelta(0)

Tensors: TypeAlias = Sequence[Tensor]
Lists: TypeAlias = Sequence[Sequence[Tensor]]


# The backends that have not been shut down. Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch keeps only
# a backend's C++ half.
_open: set["Backend"] = set()


def _own_timeout(opts: Any) -> timedelta | None:
    """The call's timeout. torch gives a negative one if the group's applies."""
    timeout: timedelta = opts.timeout
    return timeout if timeout > _NO_TIME else None


@_gaps.untraced
class Backend(_gaps.BackendBase):
    """The CPU backend of one process group. `dist.get_backend_impl` returns it."""

    supports_splitting = True
    # Before 2.16, torch overflows its stack if it reads one of these and a subclass has not set it.
    supports_coalescing = False
    supports_reconfigure = False
    supports_shrinking = False
    supports_time_estimate = False
    supports_window = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_ranks: Sequence[int],
        timeout: timedelta | None,
    ) -> None:
        """`world_ranks` has each member's rank in the world."""
        super().__init__(rank, len(world_ranks))
        self._rank = rank
        self._size = len(world_ranks)
        self._world_ranks = world_ranks
        self._timeout = timeout
        self._is_world = not dist.is_initialized()
        if self._is_world:
            self._native = _meeting.open_world(store, rank, self._size, timeout)
        else:
            self._native = _meeting.open_group(store, rank, world_ranks, timeout)
        # The started collectives that still have copies to make, or a future to end.
        self._watched: set[Collective] = set()
        # Collectives end in order, so all have ended once this one has.
        self._last_started: _native.Work | None = None
        self._receives: weakref.WeakSet[Message] = weakref.WeakSet()
        self._collectives_made = 0
        _open.add(self)

    @property
    def transport(self) -> str:
        """The library's backend that moves the data: `local` or `ucx`."""
        return self._native.transport()

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Any:
        return self.Options(NAME, self._timeout or dist.constants.default_pg_timeout)

    # Collectives

    def _collective(
        self, add: Callable[..., None], *arguments: Any, after: Sequence[Collective] = ()
    ) -> Work:
        """Makes the collective that `add`, a method of `Call`, describes.

        The last argument is torch's options. The work is complete only once `after` are too.
        """
        opts = arguments[-1]
        native = self._native
        name = add.__name__
        timeout = _own_timeout(opts)
        self._collectives_made += 1
        try:
            call = _collectives.prepare(add, self._rank, self._size, arguments)
        except Exception as error:
            interruptible(native, native.refuse, name, str(error), timeout)
        if opts.asyncOp:
            work = native.start(name, call.plan, timeout)
            self._last_started = work
            started = Collective(native, work, call.outputs, self._watched)
            started.earlier = after
            return Work(call.outputs.tensors, started)
        interruptible(native, native.run, name, call.plan, timeout)
        call.outputs.finish()
        for earlier in after:
            earlier.wait_quietly()
        return Work(call.outputs.tensors)

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares this between the ranks."""
        return self._collectives_made

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0, so there is nothing to agree on."""

    def barrier(self, opts: Any) -> Work:
        """As with Gloo, the collectives before it are complete when it is."""
        return self._collective(Call.barrier, opts, after=list(self._watched))

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Any barrier that times out names all the ranks that are missing."""
        blocking = dist.BarrierOptions()
        blocking.asyncOp = False
        blocking.timeout = opts.timeout or timedelta(milliseconds=1)
        self.barrier(blocking)

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self._collective(Call.all_reduce, tensors, opts)

    allreduce_sparse = allreduce

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        try:
            if reduce_op(opts) != "sum":
                raise ValueError("sparse tensors can only be summed")
        except ValueError as error:
            native = self._native
            interruptible(native, native.refuse, "all_reduce", str(error), _own_timeout(opts))

        blocking = dist.AllreduceOptions()
        blocking.asyncOp = False
        blocking.timeout = opts.timeout

        def all_gather(parts: list[Tensor], own: Tensor) -> None:
            self.allgather([parts], [own], blocking)

        _sparse.all_reduce(tensor, self._rank, self._size, all_gather)
        return Work([tensor])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.all_reduce_coalesced, tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.reduce, tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.broadcast, tensors, opts)

    def allgather(self, outs: Lists, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.all_gather, outs, tensors, opts)

    def allgather_coalesced(self, outs: Lists, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.all_gather_coalesced, outs, tensors, opts)

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._collective(Call.all_gather_single, out, tensor, opts)

    def all_gather_single_coalesced(self, outs: Tensors, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.all_gather_single_coalesced, outs, tensors, opts)

    def reduce_scatter(self, outs: Tensors, tensors: Lists, opts: Any) -> Work:
        return self._collective(Call.reduce_scatter, outs, tensors, opts)

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._collective(Call.reduce_scatter_single, out, tensor, opts)

    def reduce_scatter_single_coalesced(self, outs: Tensors, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.reduce_scatter_single_coalesced, outs, tensors, opts)

    def gather(self, outs: Lists, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.gather, outs, tensors, opts)

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._collective(Call.gather_single, out, tensor, opts)

    def scatter(self, outs: Tensors, tensors: Lists, opts: Any) -> Work:
        return self._collective(Call.scatter, outs, tensors, opts)

    def alltoall(self, outs: Tensors, tensors: Tensors, opts: Any) -> Work:
        return self._collective(Call.all_to_all, outs, tensors, opts)

    def all_to_all_single(
        self, out: Tensor, tensor: Tensor, out_rows: Sequence[int], rows: Sequence[int], opts: Any
    ) -> Work:
        return self._collective(Call.all_to_all_single, out, tensor, out_rows, rows, opts)

    # Messages

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        try:
            work = self._native.send(memory(readable(only(tensors))), dst, tag)
        except ValueError as error:
            raise CommError(f"send on rank {self._rank}: {error}", "InvalidArgument") from None
        subject = Subject(is_send=True, rank=self._rank, peer=dst, tag=tag, timeout=self._timeout)
        return Work([], Message(self._native, work, Outputs(), subject))

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Work:
        outputs = Outputs()
        try:
            work = self._native.recv(memory(outputs.write(only(tensors))), src, tag)
        except ValueError as error:
            raise CommError(f"recv on rank {self._rank}: {error}", "InvalidArgument") from None
        subject = Subject(is_send=False, rank=self._rank, peer=src, tag=tag, timeout=self._timeout)
        message = Message(self._native, work, outputs, subject)
        self._receives.add(message)
        return Work(outputs.tensors, message)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # DDP's buckets

    def supports_tensor_alloc(self, device_index: int) -> bool:
        return bool(_gaps.CAN_ALLOCATE_BUCKETS)

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A flat tensor in shared memory, on which this machine's ranks work with no copy."""
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        return _tensors.allocate(self._native, size, dtype)

    # The group's life

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> "Backend | None":
        if self._rank not in ranks:
            return None
        # torch gives every backend of the new group the same store.
        store = dist.PrefixStore(f"{NAME}/", store)
        timeout = _meeting.effective_timeout(_gaps.timeout_of(options))
        world_ranks = [self._world_ranks[rank] for rank in ranks]
        return Backend(store, ranks.index(self._rank), world_ranks, timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._native.set_timeout(timeout)

    def abort(self) -> None:
        self._native.abort("the program aborted the process group")
        self.shutdown()

    def shutdown(self) -> None:
        for message in list(self._receives):
            message.native.cancel("the process group was destroyed before a message came")
        try:
            self._complete_collectives()
        finally:
            self._last_started = None
            self._native.close()
            if self._is_world:
                _meeting.close_parent()
            _open.discard(self)

    def _complete_collectives(self) -> None:
        """As with Gloo, a program may read its outputs once it has destroyed the group."""
        if self._last_started is not None:
            # A `wait` would take the call's error, which the library reports if nobody has seen it.
            poll(self._last_started, math.inf)
        for call in list(self._watched):
            call.wait_quietly()
