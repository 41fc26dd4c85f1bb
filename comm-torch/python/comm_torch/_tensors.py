"""Tensors as the flat memory that the library moves.

A contiguous tensor is passed as it is. Any other goes through a contiguous copy.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

# What keeps the elements allocated, their address, their count and their dtype.
Memory: TypeAlias = tuple[object, int, int, str]

_DTYPES = {
    getattr(torch, name): name
    for names in (
        ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
        ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
        ("complex64", "complex128"),
    )
    for name in names
}
_NO_DISPATCH = Tensor.__torch_dispatch__


def check(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        advice = '; use a group with the backend "nccl" for it' if tensor.is_cuda else ""
        raise ValueError(
            f'a tensor is on {tensor.device}, and the backend "comm" takes only CPU tensors{advice}'
        )
    if tensor.layout is not torch.strided:
        raise ValueError(f"a tensor's layout is {tensor.layout}, and this call takes dense ones")
    if tensor.is_nested:
        raise ValueError("a tensor is nested, and this call takes dense ones")


def check_reducible(tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{tensor.dtype} can be moved, but not reduced")


def is_direct(tensor: Tensor) -> bool:
    """Whether its memory holds its elements, in order."""
    return bool(
        tensor.is_contiguous()
        and type(tensor).__torch_dispatch__ is _NO_DISPATCH
        and not (tensor.is_conj() or tensor.is_neg())
    )


def overlap(first: Memory, second: Tensor) -> bool:
    start, other = first[1], second.data_ptr()
    return bool(other < start + size_in_bytes(first) and start < other + second.nbytes)


def size_in_bytes(memory: Memory) -> int:
    return memory[2] * int(getattr(torch, memory[3]).itemsize)


def count(tensor: Tensor, elements: int) -> int:
    """That many of its elements, as the library counts them."""
    return elements if tensor.dtype in _DTYPES else elements * int(tensor.itemsize)


def copy(target: Tensor, source: Tensor) -> None:
    """A copy that autograd does not see, as it does not see what the library writes."""
    with torch.inference_mode():
        plain = type(target).__torch_dispatch__ is _NO_DISPATCH
        (target.data if plain else target).copy_(source)


def _memory(tensor: Tensor) -> Memory:
    # The storage stays, even if the program gives the tensor another.
    owner, dtype = tensor.untyped_storage(), _DTYPES.get(tensor.dtype)
    if dtype is None:
        return owner, tensor.data_ptr(), tensor.nbytes, "uint8"
    return owner, tensor.data_ptr(), tensor.numel(), dtype


def _room(tensors: Sequence[Tensor]) -> tuple[Memory, list[Tensor]]:
    """One new run of memory, and a piece of it in the shape of each tensor."""
    dtype, counts = tensors[0].dtype, [tensor.numel() for tensor in tensors]
    for tensor in tensors:
        check(tensor)
        if tensor.dtype != dtype:
            raise ValueError(f"a list has both {dtype} and {tensor.dtype}")
    whole = torch.empty(sum(counts), dtype=dtype, device="cpu")
    pieces = zip(whole.split(counts), tensors, strict=True)
    return _memory(whole), [piece.view(tensor.shape) for piece, tensor in pieces]


def read(tensor: Tensor) -> Memory:
    check(tensor)
    return _memory(tensor) if is_direct(tensor) else pack([tensor])


def pack(tensors: Sequence[Tensor]) -> Memory:
    """A copy of the tensors, one after another."""
    memory, pieces = _room(tensors)
    for piece, tensor in zip(pieces, tensors, strict=True):
        copy(piece, tensor)
    return memory


class Outputs:
    """The tensors that one call writes, and the copies that must follow it."""

    __slots__ = ("copies", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.copies: list[tuple[Tensor, Tensor]] = []

    def write(self, tensor: Tensor, apart_from: Memory | None = None) -> Memory:
        check(tensor)
        if not is_direct(tensor) or (apart_from and overlap(apart_from, tensor)):
            return self.unpack([tensor])
        self.tensors.append(tensor)
        return _memory(tensor)

    def update(self, tensor: Tensor) -> Memory:
        """As `write`, for a tensor that the call also reads."""
        memory = self.write(tensor)
        if self.copies and self.copies[-1][0] is tensor:
            copy(self.copies[-1][1], tensor)
        return memory

    def unpack(self, tensors: Sequence[Tensor]) -> Memory:
        """Memory whose contents will fill the tensors, one after another."""
        memory, pieces = _room(tensors)
        for tensor in tensors:
            strides = zip(tensor.shape, tensor.stride(), strict=True)
            if tensor.numel() and any(length > 1 and not stride for length, stride in strides):
                raise ValueError("an output is expanded, so its elements share memory")
        self.tensors += tensors
        self.copies += zip(tensors, pieces, strict=True)
        return memory

    def finish(self) -> None:
        for tensor, piece in self.copies:
            copy(tensor, piece)
        self.copies = []
