"""torch's collectives, as lists of the library's.

Each method of `Call` adds one, or raises `ValueError`. Tensors are passed flat, so that ranks may
differ in shape where they agree in count, as they may with Gloo.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor

from . import _tensors
from ._tensors import Memory, Outputs, pack, read

# The operation, output, input, reduce op and root; and for an uneven all-to-all, the counts to
# send and to receive.
Description: TypeAlias = tuple[
    str, Memory | None, Memory | None, str | None, int, tuple[list[int], list[int]] | None
]

# A list with parts this long is worth a call for each part, which needs no packed copy.
LONG_PART_BYTES = 256 << 10

_OPS = {
    int(getattr(dist.ReduceOp, name)): name.lower()
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
}


def reduce_op(opts: Any) -> str:
    """The op in torch's options, or the one that is given in their place."""
    op = getattr(opts, "reduceOp", opts)
    if op is None:
        return "sum"
    op = getattr(op, "op", op)
    if (name := _OPS.get(int(op))) is None:
        raise ValueError(f"the reduce op {op.name} is not supported")
    return name


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def only(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    """torch passes a tensor in a list of one."""
    if isinstance(tensors, Tensor):
        return tensors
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
    _tensors.check(part)
    _tensors.check(tensor)
    if (part.numel(), part.dtype) != (tensor.numel(), tensor.dtype):
        raise ValueError(
            f"this rank's tensor has {tensor.numel()} of {tensor.dtype}, "
            f"but its place in the list has {part.numel()} of {part.dtype}"
        )


class Call:
    __slots__ = ("descriptions", "outputs", "rank", "size")

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.descriptions: list[Description] = []
        self.outputs = Outputs()

    def _add(
        self,
        operation: str,
        out: Memory | None,
        input: Memory | None = None,
        op: str | None = None,
        root: int = 0,
    ) -> None:
        self.descriptions.append((operation, out, input, op, root, None))

    def _parts(self, parts: Sequence[Any]) -> Sequence[Tensor]:
        """A tensor for each rank, which torch may pass in a list of one."""
        if len(parts) == 1 and not isinstance(parts[0], Tensor):
            parts = parts[0]
        if len(parts) != self.size:
            raise ValueError(f"a list has {len(parts)} tensors, for {self.size} ranks")
        return parts

    def _even_parts(self, parts: Sequence[Any]) -> Sequence[Tensor]:
        parts = self._parts(parts)
        if not _is_even(parts):
            raise ValueError(f"the list's tensors differ in count: {[it.numel() for it in parts]}")
        return parts

    def barrier(self, opts: Any) -> None:
        self._add("barrier", None)

    def all_reduce(self, tensor: Tensor | Sequence[Tensor], opts: Any) -> None:
        tensor = only(tensor)
        _tensors.check_reducible(tensor)
        self._add("all_reduce", self.outputs.update(tensor), None, reduce_op(opts))

    def all_reduce_coalesced(self, tensors: Sequence[Tensor], opts: Any) -> None:
        for tensor in tensors:
            self.all_reduce(tensor, opts)

    def reduce(self, tensor: Tensor | Sequence[Tensor], opts: Any) -> None:
        tensor, op = only(tensor), reduce_op(getattr(opts, "reduceOp", None))
        _tensors.check_reducible(tensor)
        self._add("reduce", self.outputs.update(tensor), None, op, _root(opts))

    def broadcast(self, tensor: Tensor | Sequence[Tensor], opts: Any) -> None:
        tensor, root = only(tensor), _root(opts)
        if root == self.rank:
            self.outputs.tensors.append(tensor)
        data = read(tensor) if root == self.rank else self.outputs.write(tensor)
        self._add("broadcast", data, root=root)

    def all_gather(
        self, parts: Sequence[Any], tensor: Tensor | Sequence[Tensor], opts: Any
    ) -> None:
        parts, tensor = self._parts(parts), only(tensor)
        if _is_worth_packing(parts):
            self._add("all_gather", self.outputs.unpack(parts), read(tensor))
            return
        own = parts[self.rank]
        _check_own_part(own, tensor)
        _tensors.copy(own, tensor.detach().reshape(own.shape))
        for root, part in enumerate(parts):
            self.broadcast(part, root)

    def all_gather_coalesced(
        self, lists: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor], opts: Any
    ) -> None:
        if [len(outs) for outs in lists] != [len(tensors)] * self.size:
            raise ValueError(f"it needs {self.size} lists of {len(tensors)} outputs each")
        for index, tensor in enumerate(tensors):
            self.all_gather([outs[index] for outs in lists], tensor, opts)
        self.outputs.tensors = [out for outs in lists for out in outs]

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> None:
        input = read(tensor)
        _tensors.check(out)
        part = _tensors.size_in_bytes(input)
        if (
            _tensors.is_direct(out)
            and (out.dtype, out.nbytes) == (tensor.dtype, part * self.size)
            and input[1] == out.data_ptr() + part * self.rank
        ):
            self._add("all_gather_in_place", self.outputs.write(out))
        else:
            self._add("all_gather", self.outputs.write(out, input), input)

    def all_gather_single_coalesced(
        self, outs: Sequence[Tensor], tensors: Sequence[Tensor], opts: Any
    ) -> None:
        for out, tensor in _pairs(outs, tensors):
            self.all_gather_single(out, tensor, opts)

    def reduce_scatter(
        self, out: Tensor | Sequence[Tensor], parts: Sequence[Any], opts: Any
    ) -> None:
        out, parts, op = only(out), self._parts(parts), reduce_op(opts)
        _tensors.check_reducible(out)
        if _is_worth_packing(parts):
            self._add("reduce_scatter", self.outputs.write(out), pack(parts), op)
            return
        own = parts[self.rank]
        _check_own_part(own, out)
        # The library takes each as a buffer to write, so no two may be the same.
        data, taken = [], {out.data_ptr()} if _tensors.is_direct(out) else set()
        for root, part in enumerate(parts):
            memory = None if root == self.rank else read(part)
            data.append(pack([part]) if memory and memory[1] in taken else memory)
            taken.add(memory and memory[1])
        _tensors.copy(out, own.detach().reshape(out.shape))
        for root, memory in enumerate(data):
            self._add("reduce", memory or self.outputs.update(out), None, op, root)

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any) -> None:
        _tensors.check_reducible(tensor)
        input = read(tensor)
        self._add("reduce_scatter", self.outputs.write(out, input), input, reduce_op(opts))

    def reduce_scatter_single_coalesced(
        self, outs: Sequence[Tensor], tensors: Sequence[Tensor], opts: Any
    ) -> None:
        for out, tensor in _pairs(outs, tensors):
            self.reduce_scatter_single(out, tensor, opts)

    def gather(self, parts: Sequence[Any], tensor: Tensor | Sequence[Tensor], opts: Any) -> None:
        root = _root(opts)
        out = self.outputs.unpack(self._even_parts(parts)) if root == self.rank else None
        self._add("gather", out, read(only(tensor)), root=root)

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> None:
        root, input = _root(opts), read(tensor)
        whole = self.outputs.write(out, input) if root == self.rank else None
        self._add("gather", whole, input, root=root)

    def scatter(self, out: Tensor | Sequence[Tensor], parts: Sequence[Any], opts: Any) -> None:
        root = _root(opts)
        input = pack(self._even_parts(parts)) if root == self.rank else None
        self._add("scatter", self.outputs.write(only(out)), input, root=root)

    def all_to_all(self, outs: Sequence[Tensor], parts: Sequence[Tensor], opts: Any) -> None:
        outs, parts = self._parts(outs), self._parts(parts)
        sent, expected = ([_tensors.count(it, it.numel()) for it in its] for its in (parts, outs))
        out = self.outputs.unpack(outs)
        self.descriptions.append(("all_to_all", out, pack(parts), None, 0, (sent, expected)))

    def all_to_all_single(
        self,
        out: Tensor,
        tensor: Tensor,
        out_rows: Sequence[int],
        rows: Sequence[int],
        opts: Any,
    ) -> None:
        input, counts = read(tensor), None
        if rows or out_rows:
            counts = self._counts("input", tensor, rows), self._counts("output", out, out_rows)
        whole = self.outputs.write(out, input)
        self.descriptions.append(("all_to_all", whole, input, None, 0, counts))

    def _counts(self, role: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """The counts of the parts with these numbers of rows, or with none, of equal parts."""
        length = tensor.shape[0] if tensor.dim() else 1
        rows = rows or [length // self.size] * self.size
        if len(rows) != self.size or min(rows) < 0 or sum(rows) != length:
            raise ValueError(
                f"the split sizes {list(rows)} do not share the {role}'s {length} rows "
                f"among {self.size} ranks"
            )
        return [_tensors.count(tensor, it * tensor.shape[1:].numel()) for it in rows]
