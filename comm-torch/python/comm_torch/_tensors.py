"""Tensors as the flat memory that the library moves.

A contiguous tensor is passed as it is. Any other goes through a contiguous copy.
"""

import ctypes
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from . import _native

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


def check(tensor: Tensor) -> None:
    """torch picks the backend by one tensor of a call, so the others may be anything."""
    if not tensor.is_cpu:
        raise ValueError(
            f'a tensor is on {tensor.device}, and the backend "comm" takes only CPU tensors'
        )
    if tensor.layout is not torch.strided:
        raise ValueError(f"a tensor's layout is {tensor.layout}, and this call takes dense ones")
    if tensor.is_nested:
        raise ValueError("a tensor is nested, and this call takes dense ones")


def check_reducible(tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{tensor.dtype} can be moved, but not reduced")


def is_direct(tensor: Tensor) -> bool:
    """True if its memory holds its elements, in order."""
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def count(tensor: Tensor, elements: int) -> int:
    """That many of its elements, as the library counts them."""
    return elements if tensor.dtype in _DTYPES else elements * int(tensor.itemsize)


def memory(tensor: Tensor) -> Memory:
    """The memory of a tensor that `is_direct`."""
    # The storage stays, even if the program gives the tensor another.
    owner = tensor.untyped_storage()
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None:
        return owner, tensor.data_ptr(), tensor.nbytes, "uint8"
    return owner, tensor.data_ptr(), tensor.numel(), dtype


def copy(target: Tensor, source: Tensor) -> None:
    """A copy that autograd does not see, as it does not see what the library writes."""
    with torch.inference_mode():
        target.data.copy_(source)


def _room_for(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A new flat tensor, and a piece of it in the shape of each of these."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        check(tensor)
        if tensor.dtype != dtype:
            raise ValueError(f"a list has both {dtype} and {tensor.dtype}")
    counts = [tensor.numel() for tensor in tensors]
    whole = torch.empty(sum(counts), dtype=dtype, device="cpu")
    pieces = zip(whole.split(counts), tensors, strict=True)
    return whole, [piece.view(tensor.shape) for piece, tensor in pieces]


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """A copy of the tensors, one after another."""
    whole, pieces = _room_for(tensors)
    for piece, tensor in zip(pieces, tensors, strict=True):
        copy(piece, tensor)
    return whole


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if the library can read that, or else a copy."""
    check(tensor)
    return tensor if is_direct(tensor) else pack([tensor])


def allocate(group: _native.Group, elements: int, dtype: torch.dtype) -> Tensor:
    """A flat tensor that the group's ranks on this machine can reach with no copy."""
    if elements == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    length = elements * dtype.itemsize
    allocation = group.allocate(length)
    buffer = (ctypes.c_byte * length).from_address(allocation.address)
    # The tensor keeps the buffer, and that keeps the allocation.
    vars(buffer)["allocation"] = allocation
    return torch.frombuffer(buffer, dtype=dtype)


class Outputs:
    """The tensors that one call writes, and the copies that must follow it."""

    __slots__ = ("copies", "stages_all", "tensors")

    def __init__(self, *, stages_all: bool = False) -> None:
        # True if the library must not write any of the program's tensors itself.
        self.stages_all = stages_all
        # The call's result.
        self.tensors: list[Tensor] = []
        # Each of the program's tensors that is staged, and the piece that stands in for it.
        self.copies: list[tuple[Tensor, Tensor]] = []

    def write(self, tensor: Tensor) -> Tensor:
        """The tensor itself if the library can write that, or else one that stands in for it."""
        check(tensor)
        if self.stages_all or not is_direct(tensor):
            return self.unpack([tensor])
        self.tensors.append(tensor)
        return tensor

    def update(self, tensor: Tensor) -> Tensor:
        """As `write`, for a tensor that the call also reads."""
        written = self.write(tensor)
        if written is not tensor:
            copy(written.view(tensor.shape), tensor)
        return written

    def unpack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A flat tensor whose contents will fill these, one after another."""
        whole, pieces = _room_for(tensors)
        for tensor in tensors:
            strides = zip(tensor.shape, tensor.stride(), strict=True)
            if tensor.numel() and any(length > 1 and not stride for length, stride in strides):
                raise ValueError("an output is expanded, so its elements share memory")
        self.tensors += tensors
        self.copies += zip(tensors, pieces, strict=True)
        return whole

    def finish(self) -> None:
        for tensor, piece in self.copies:
            copy(tensor, piece)
        self.copies = []
