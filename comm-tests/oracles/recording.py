"""The inputs that the oracles are given, and the file that their answers go into.

A recording is JSON lines, for one number of ranks. The first line has the versions used. A
"pool" line has each rank's input bytes for one dtype and kind of value. A "case" line names a
call, whose input on a rank is the start of that rank's pool, and has each rank's result. A list
with one entry stands for every rank; a null result is one that the oracle does not define.
Bytes are little-endian hex. src/suite/recorded.rs reads these files.
"""

import json
import math
import random
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Shape = tuple[int, ...]

FLOATS = ("f16", "bf16", "f32", "f64")
INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u32", "u64")
DTYPES = (*FLOATS, *INTEGERS, "bool")
FP8 = ("f8e4m3", "f8e5m2")
COMPLEX = ("complex_f32", "complex_f64")

# Elements in a pool: every number of ranks from 1 to 5 divides it.
POOL = 60


def size_of(dtype: str) -> int:
    """Bytes in one element."""
    if dtype in COMPLEX:
        return 2 * size_of(dtype.removeprefix("complex_"))
    return 1 if dtype in ("bool", *FP8) else int(dtype.lstrip("bfiu")) // 8


def _float(values: str, rng: random.Random) -> float:
    sign = 1 - 2 * rng.getrandbits(1)
    if values == "whole":
        # Five of these add up exactly in any order, even in bf16.
        return float(sign * (1 + rng.getrandbits(5)))
    if values == "factors":
        # And five of these multiply exactly.
        return float(sign * (1 + rng.getrandbits(8) % 3))
    if values == "cancelling":
        # Large terms swallow the small ones before them, so the order of a sum shows.
        small = math.ldexp(1 + rng.random(), -5 - rng.getrandbits(3))
        return sign * (8192.0 if rng.getrandbits(1) else small)
    if values == "holes" and rng.getrandbits(1):
        return math.nan
    return sign * math.ldexp(1 + rng.random(), rng.getrandbits(2) - 2)


def _fp8(dtype: str, values: str, rng: random.Random) -> bytes:
    sign = rng.getrandbits(1) << 7
    if values == "holes" and rng.getrandbits(1):
        return bytes([0x7F])
    if values == "any":
        # Every finite value, so that results overflow and underflow.
        return bytes([sign | rng.randrange(0x7F if dtype == "f8e4m3" else 0x7C)])
    return bytes([sign | rng.randrange(0x28, 0x48)])


def _element(dtype: str, values: str, rng: random.Random) -> bytes:
    size = size_of(dtype)
    if dtype == "bool":
        return bytes([rng.getrandbits(1)])
    if dtype in COMPLEX:
        return b"".join(_element(dtype.removeprefix("complex_"), values, rng) for _ in range(2))
    if dtype in FP8:
        return _fp8(dtype, values, rng)
    if dtype in INTEGERS and values == "whole":
        return (rng.getrandbits(16) - 2**15).to_bytes(size, "little", signed=True)
    if dtype in (*INTEGERS, "u16"):
        return rng.getrandbits(8 * size).to_bytes(size, "little")
    if dtype == "bf16":
        return struct.pack("<f", _float(values, rng))[2:]
    return struct.pack({2: "<e", 4: "<f", 8: "<d"}[size], _float(values, rng))


@cache
def pool(dtype: str, values: str, rank: int) -> bytes:
    """One rank's inputs of one kind. "any" spans an integer's whole range."""
    rng = random.Random(f"{dtype}/{values}/{rank}")
    return b"".join(_element(dtype, values, rng) for _ in range(POOL))


@dataclass(frozen=True)
class Case:
    """One call. `oracle` says who answered it."""

    case: str
    oracle: str
    dtype: str
    values: str
    shapes: Sequence[Shape]
    op: str | None = None
    root: int | None = None
    dim: int | None = None
    sizes: Sequence[Sequence[int]] | None = None
    # The rows in the output of all_to_all_split_into.
    room: int | None = None

    def shape(self, rank: int) -> Shape:
        """The shape of a rank's input."""
        return self.shapes[rank % len(self.shapes)]

    def input(self, rank: int) -> bytes:
        """The bytes of a rank's input."""
        count = math.prod(self.shape(rank))
        if count > POOL:
            raise ValueError(f"{self} needs more than {POOL} elements")
        return pool(self.dtype, self.values, rank)[: count * size_of(self.dtype)]


@dataclass(frozen=True)
class Answer:
    """What one rank got."""

    dtype: str
    shape: Shape
    hex: str


def _once_if_equal(items: Sequence[T]) -> Sequence[T]:
    return items[:1] if all(item == items[0] for item in items) else items


def write(
    path: Path,
    versions: dict[str, str],
    cases: Sequence[Case],
    answers: Sequence[Sequence[Answer | None]],
) -> None:
    """Writes a recording. `answers[rank][i]` is that rank's result of `cases[i]`."""
    lines: list[object] = [{"versions": versions}]
    for dtype, values in sorted({(case.dtype, case.values) for case in cases}):
        ranks = [pool(dtype, values, rank).hex() for rank in range(len(answers))]
        lines.append({"pool": values, "dtype": dtype, "ranks": ranks})
    for case, *results in zip(cases, *answers, strict=True):
        fields = {key: value for key, value in asdict(case).items() if value is not None}
        out = [result and asdict(result) for result in _once_if_equal(results)]
        lines.append(fields | {"out": out})
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
