"""torch's collectives, as lists of the library's.

Each public method of `Call` adds one to its plan, or raises `ValueError`. None changes the
program's tensors. Tensors are passed flat, so that ranks may differ in shape where they agree in
count, as they may with Gloo.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native, _tensors
from ._tensors import Memory, Outputs, memory, pack, readable

# A list with parts this long is worth a call for each part, which needs no packed copy.
LONG_PART_BYTES = 256 << 10

_OPS = {
    int(getattr(dist.ReduceOp, name)): name.lower()
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
}


def reduce_op(opts: Any) -> str:
    op = opts.reduceOp.op
    name = _OPS.get(int(op))
    if name is None:
        raise ValueError(f"the reduce op {op.name} is not supported")
    return name


def only(tensors: Sequence[Any]) -> Any:
    """torch passes a tensor, or a list of them, in a list of one."""
    if len(tensors) != 1:
        raise ValueError(f"it takes one tensor on each rank, and was given {len(tensors)}")
    return tensors[0]


def _pairs(outs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    if len(outs) != len(inputs):
        raise ValueError(f"there are {len(outs)} outputs for {len(inputs)} inputs")
    return list(zip(outs, inputs, strict=True))


def _is_even(parts: Sequence[Tensor]) -> bool:
    return all(part.numel() == parts[0].numel() for part in parts)


def _is_worth_packing(parts: Sequence[Tensor]) -> bool:
    return _is_even(parts) and parts[0].numel() * parts[0].itemsize < LONG_PART_BYTES


def _check_own_part(part: Tensor, tensor: Tensor) -> None:
    if part.numel() != tensor.numel() or part.dtype != tensor.dtype:
        raise ValueError(
            f"this rank's tensor has {tensor.numel()} of {tensor.dtype}, "
            f"but its place in the list has {part.numel()} of {part.dtype}"
        )


def prepare(add: Callable[..., None], rank: int, size: int, arguments: Sequence[Any]) -> "Call":
    """The call that `add`, a method of `Call`, makes of the arguments. It is ready to run."""
    call = Call(rank, size, Outputs())
    add(call, *arguments)
    if call.plan.has_overlap():
        # Outputs then go through copies. Where two of them overlap, the later wins.
        call = Call(rank, size, Outputs(stages_all=True))
        add(call, *arguments)
    for target, source in call.first_copies:
        if source.untyped_storage() is target.untyped_storage():
            source = pack([source])
        _tensors.copy(target, source.view(target.shape))
    if call.changed:
        torch.autograd.graph.increment_version(call.changed)
    return call


class Call:
    __slots__ = ("changed", "first_copies", "outputs", "plan", "rank", "size")

    def __init__(self, rank: int, size: int, outputs: Outputs) -> None:
        self.rank = rank
        self.size = size
        self.outputs = outputs
        self.plan = _native.Plan()
        # The target and the source of each copy that must come before the call.
        self.first_copies: list[tuple[Tensor, Tensor]] = []
        # The outputs whose version counters Gloo would raise, so that autograd notices the change.
        self.changed: list[Tensor] = []

    def _parts(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(parts) != self.size:
            raise ValueError(f"a list has {len(parts)} tensors, for {self.size} ranks")
        return parts

    def _even_parts(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        if not _is_even(self._parts(parts)):
            raise ValueError(f"the list's tensors differ in count: {[it.numel() for it in parts]}")
        return parts

    def _lend(self, tensor: Tensor) -> Memory:
        """An input that the library takes in a buffer to write, as at the root of a broadcast.

        It leaves such a buffer alone, except that it rewrites bools as 0 and 1.
        """
        if self.outputs.stages_all or tensor.dtype is torch.bool:
            return memory(pack([tensor]))
        return memory(readable(tensor))

    def _start_from(self, out: Tensor, source: Tensor) -> Memory:
        """An output that must hold `source` when the call begins."""
        _check_own_part(out, source)
        written = self.outputs.write(out)
        source = readable(source)
        if source.data_ptr() != written.data_ptr():
            self.first_copies.append((written, source.detach()))
        return memory(written)

    def barrier(self, opts: Any) -> None:
        self.plan.barrier()

    def all_reduce(self, tensors: Sequence[Tensor], opts: Any) -> None:
        tensor = only(tensors)
        op = reduce_op(opts)
        _tensors.check_reducible(tensor)
        self.plan.all_reduce(memory(self.outputs.update(tensor)), op)
        if op == "avg":
            self.changed.append(tensor)

    def all_reduce_coalesced(self, tensors: Sequence[Tensor], opts: Any) -> None:
        for tensor in tensors:
            self.all_reduce([tensor], opts)
        self.changed += tensors

    def reduce(self, tensors: Sequence[Tensor], opts: Any) -> None:
        tensor = only(tensors)
        op = reduce_op(opts)
        _tensors.check_reducible(tensor)
        self.plan.reduce(memory(self.outputs.update(tensor)), op, opts.rootRank)
        if op == "avg" and opts.rootRank == self.rank:
            self.changed.append(tensor)

    def broadcast(self, tensors: Sequence[Tensor], opts: Any) -> None:
        tensor = only(tensors)
        if opts.rootRank == self.rank:
            self.outputs.tensors.append(tensor)
            data = self._lend(tensor)
        else:
            data = memory(self.outputs.write(tensor))
        self.plan.broadcast(data, opts.rootRank)

    def all_gather(
        self, lists: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor], opts: Any
    ) -> None:
        parts = self._parts(only(lists))
        tensor = only(tensors)
        self.changed += parts
        if _is_worth_packing(parts):
            self.plan.all_gather(memory(self.outputs.unpack(parts)), memory(readable(tensor)))
            return
        for root, part in enumerate(parts):
            if root == self.rank:
                data = self._start_from(part, tensor)
            else:
                data = memory(self.outputs.write(part))
            self.plan.broadcast(data, root)

    def all_gather_coalesced(
        self, lists: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor], opts: Any
    ) -> None:
        if [len(outs) for outs in lists] != [len(tensors)] * self.size:
            raise ValueError(f"it needs {self.size} lists of {len(tensors)} outputs each")
        for index, tensor in enumerate(tensors):
            self.all_gather([[outs[index] for outs in lists]], [tensor], opts)
        self.outputs.tensors = [out for outs in lists for out in outs]

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> None:
        self._all_gather_into(out, tensor)
        if opts.asyncOp and out.dim() and len(out) % self.size == 0:
            # Gloo's future has each rank's part.
            self.outputs.tensors = list(out.detach().chunk(self.size))

    def _all_gather_into(self, out: Tensor, tensor: Tensor) -> None:
        whole = self.outputs.write(out)
        part = readable(tensor)
        self.changed.append(out)
        is_in_place = (
            whole.dtype == part.dtype
            and whole.nbytes == part.nbytes * self.size
            and part.data_ptr() == whole.data_ptr() + part.nbytes * self.rank
        )
        if is_in_place:
            self.plan.all_gather_in_place(memory(whole))
        else:
            self.plan.all_gather(memory(whole), memory(part))

    def all_gather_single_coalesced(
        self, outs: Sequence[Tensor], tensors: Sequence[Tensor], opts: Any
    ) -> None:
        for out, tensor in _pairs(outs, tensors):
            self._all_gather_into(out, tensor)

    def reduce_scatter(
        self, outs: Sequence[Tensor], lists: Sequence[Sequence[Tensor]], opts: Any
    ) -> None:
        out = only(outs)
        parts = self._parts(only(lists))
        op = reduce_op(opts)
        _tensors.check_reducible(out)
        self.changed.append(out)
        if _is_worth_packing(parts):
            self.plan.reduce_scatter(memory(self.outputs.write(out)), memory(pack(parts)), op)
            return
        for root, part in enumerate(parts):
            data = self._start_from(out, part) if root == self.rank else self._lend(part)
            self.plan.reduce(data, op, root)

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any) -> None:
        _tensors.check_reducible(tensor)
        self.changed.append(out)
        whole = memory(readable(tensor))
        self.plan.reduce_scatter(memory(self.outputs.write(out)), whole, reduce_op(opts))

    def reduce_scatter_single_coalesced(
        self, outs: Sequence[Tensor], tensors: Sequence[Tensor], opts: Any
    ) -> None:
        for out, tensor in _pairs(outs, tensors):
            self.reduce_scatter_single(out, tensor, opts)

    def gather(
        self, lists: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor], opts: Any
    ) -> None:
        whole = None
        if opts.rootRank == self.rank:
            parts = self._even_parts(only(lists))
            whole = memory(self.outputs.unpack(parts))
            self.changed += parts
        self.plan.gather(whole, memory(readable(only(tensors))), opts.rootRank)

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> None:
        whole = None
        if opts.rootRank == self.rank:
            whole = memory(self.outputs.write(out))
            self.changed.append(out)
        self.plan.gather(whole, memory(readable(tensor)), opts.rootRank)

    def scatter(self, outs: Sequence[Tensor], lists: Sequence[Sequence[Tensor]], opts: Any) -> None:
        whole = None
        if opts.rootRank == self.rank:
            whole = memory(pack(self._even_parts(only(lists))))
        self.plan.scatter(memory(self.outputs.write(only(outs))), whole, opts.rootRank)

    def all_to_all(self, outs: Sequence[Tensor], parts: Sequence[Tensor], opts: Any) -> None:
        sent = [_tensors.count(part, part.numel()) for part in self._parts(parts)]
        expected = [_tensors.count(out, out.numel()) for out in self._parts(outs)]
        self.changed += outs
        whole = memory(self.outputs.unpack(outs))
        self.plan.all_to_all_uneven(whole, memory(pack(parts)), sent, expected)

    def all_to_all_single(
        self,
        out: Tensor,
        tensor: Tensor,
        out_rows: Sequence[int],
        rows: Sequence[int],
        opts: Any,
    ) -> None:
        input = memory(readable(tensor))
        whole = memory(self.outputs.write(out))
        if not rows and not out_rows:
            self.plan.all_to_all(whole, input)
            return
        sent = self._counts("input", tensor, rows)
        expected = self._counts("output", out, out_rows)
        self.plan.all_to_all_uneven(whole, input, sent, expected)

    def _counts(self, role: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """The counts of the parts with these numbers of rows. With no numbers, parts are equal."""
        length = tensor.shape[0] if tensor.dim() else 1
        rows = rows or [length // self.size] * self.size
        if len(rows) != self.size or min(rows) < 0 or sum(rows) != length:
            raise ValueError(
                f"the split sizes {list(rows)} do not share the {role}'s {length} rows "
                f"among {self.size} ranks"
            )
        return [_tensors.count(tensor, it * tensor.shape[1:].numel()) for it in rows]
