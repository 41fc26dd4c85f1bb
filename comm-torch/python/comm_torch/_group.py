"""torch's `ProcessGroup`. Its methods' names and arguments are torch's."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native, _sparse
from ._collectives import Call, only, reduce_op
from ._dynamo import untraced
from ._error import CommError
from ._interrupt import interruptible
from ._tensors import Outputs, read
from ._work import Started, Work

NAME = "comm"

_UNSET = timedelta(0)

Tensors: TypeAlias = Tensor | Sequence[Tensor]


@untraced
class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group` and `new_group` make for this backend.

    torch asks a group for the backend of a device, and this one answers with itself.
    """

    supports_coalescing = False
    supports_splitting = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        native: _native.Group,
        parent_of_groups: _native.Group | None = None,
    ) -> None:
        super().__init__(rank, size)
        self._store = store
        self._place, self._native, self.parent_of_groups = (rank, size), native, parent_of_groups
        self._name, self._description = "", "undefined"
        self._receives: weakref.WeakSet[Started] = weakref.WeakSet()
        # Between `_start_coalescing` and `_end_coalescing`, the calls that have been made.
        self._batch: list[Work] | None = None

    @property
    def transport(self) -> str:
        """The library's backend that moves the data: `local` or `ucx`."""
        return self._native.backend()

    def _run(self, add: Callable[..., None], opts: Any, *arguments: Any) -> Work:
        """Makes the collective that `add`, a method of `Call`, describes."""
        native, name, call = self._native, add.__name__, Call(*self._place)
        timeout = getattr(opts, "timeout", _UNSET)
        timeout = timeout if timeout > _UNSET else None
        try:
            add(call, *arguments, opts)
        except Exception as error:
            interruptible(native, native.refuse, name, str(error), timeout)
        is_started = getattr(opts, "asyncOp", True)
        work = interruptible(
            native, native.collective, name, call.descriptions, timeout, is_started
        )
        if work is not None:
            return self._work(Started(native, work, call.outputs))
        call.outputs.finish()
        return Work(call.outputs.tensors)

    def _work(self, call: Started) -> Work:
        work = Work.of(call)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def barrier(self, opts: Any = None) -> Work:
        return self._run(Call.barrier, opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Any barrier that times out names all the ranks that are missing."""
        opts = dist.BarrierOptions()
        opts.timeout, opts.asyncOp = max(timeout, timedelta(milliseconds=1)), False
        self.barrier(opts)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        first = tensors if isinstance(tensors, Tensor) or len(tensors) != 1 else tensors[0]
        if isinstance(first, Tensor) and first.is_sparse and first.is_cpu:
            return self._allreduce_sparse(first, opts)
        return self._run(Call.all_reduce, opts, tensors)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        try:
            if reduce_op(opts) != "sum":
                raise ValueError("sparse tensors can only be summed")
        except ValueError as error:
            interruptible(self._native, self._native.refuse, "all_reduce", str(error), None)
        _sparse.all_reduce(self, tensor)
        return Work([tensor])

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        return self._run(Call.all_reduce_coalesced, opts, tensors)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._run(Call.reduce, opts, tensors)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._run(Call.broadcast, opts, tensors)

    def allgather(self, outs: Sequence[Any], tensors: Tensors, opts: Any = None) -> Work:
        return self._run(Call.all_gather, opts, outs, tensors)

    def allgather_coalesced(
        self, outs: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self._run(Call.all_gather_coalesced, opts, outs, tensors)

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._run(Call.all_gather_single, opts, out, tensor)

    def all_gather_single_coalesced(
        self, outs: Sequence[Tensor], tensors: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self._run(Call.all_gather_single_coalesced, opts, outs, tensors)

    def reduce_scatter(self, outs: Tensors, tensors: Sequence[Any], opts: Any = None) -> Work:
        return self._run(Call.reduce_scatter, opts, outs, tensors)

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._run(Call.reduce_scatter_single, opts, out, tensor)

    def reduce_scatter_single_coalesced(
        self, outs: Sequence[Tensor], tensors: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self._run(Call.reduce_scatter_single_coalesced, opts, outs, tensors)

    def gather(self, outs: Sequence[Any], tensors: Tensors, opts: Any = None) -> Work:
        return self._run(Call.gather, opts, outs, tensors)

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._run(Call.gather_single, opts, out, tensor)

    gather_into_tensor = gather_single

    def scatter(self, outs: Tensors, tensors: Sequence[Any], opts: Any = None) -> Work:
        return self._run(Call.scatter, opts, outs, tensors)

    def alltoall(self, outs: Sequence[Tensor], tensors: Sequence[Tensor], opts: Any = None) -> Work:
        return self._run(Call.all_to_all, opts, outs, tensors)

    def all_to_all_single(
        self,
        out: Tensor,
        tensor: Tensor,
        out_rows: Sequence[int],
        rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        return self._run(Call.all_to_all_single, opts, out, tensor, out_rows, rows)

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        try:
            input = read(only(tensors))
        except ValueError as error:
            raise self._invalid("send", error) from None
        return self._work(Started(self._native, self._native.send(input, dst, tag), Outputs()))

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Work:
        outputs = Outputs()
        try:
            out = outputs.write(only(tensors))
        except ValueError as error:
            raise self._invalid("recv", error) from None
        call = Started(self._native, self._native.recv(out, src, tag), outputs)
        self._receives.add(call)
        return self._work(call)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _invalid(self, name: str, error: ValueError) -> CommError:
        return CommError(f"{name} on rank {self.rank()}: {error}", "InvalidArgument")

    def start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def end_coalescing(self, device: torch.device) -> Work:
        """Each call has started by itself, so this only makes one work of them."""
        batch, self._batch = self._batch or [], None
        tensors = [tensor for work in batch for tensor in work.tensors]
        return Work(tensors, tuple(call for work in batch for call in work.calls))

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(timeout)

    def abort(self) -> None:
        self._native.abort("the program aborted the process group")
        self.shutdown()

    def shutdown(self) -> None:
        for call in list(self._receives):
            call.native.cancel("the process group was destroyed before a message came")
        self._native.close()
        if self.parent_of_groups is not None:
            self.parent_of_groups.close()
            self.parent_of_groups = None

    @property
    def _device_types(self) -> list[torch.device]:
        """`monitored_barrier` and checkpoints look for the CPU here.

        While torch makes a group, it takes any device for the sign of a C++ backend.
        """
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    _get_backend = get_backend

    # torch's own groups answer these from C++ state that this one lacks.

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
