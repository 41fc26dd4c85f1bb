"""Records torch's answers: torchrun --nproc-per-node N record_torch.py FOLDER.

Each case names one of four oracles:

gloo       torch.distributed itself, on the Gloo backend.
bytes      the same, moving as uint8 a dtype that Gloo refuses.
coalesced  the same, with the call between two others in torch's coalescing manager.
fold       torch's arithmetic in one process, folding from the left in rank order. It answers where
           Gloo refuses or depends on its own order, and it defines reproducible mode.

torch-N.jsonl has the full grid of `cases`. torch-brief-N.jsonl has `brief_cases`: the other dtypes
and operations, with fewer calls each.
"""

import functools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from recording import COMPLEX, DTYPES, FLOATS, FP8, Answer, Case, Shape, write

TORCH_DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
    "u32": torch.uint32,
    "u64": torch.uint64,
    "bool": torch.bool,
    "u16": torch.uint16,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "complex_f32": torch.complex64,
    "complex_f64": torch.complex128,
}
GLOO_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
    "band": dist.ReduceOp.BAND,
    "bor": dist.ReduceOp.BOR,
    "bxor": dist.ReduceOp.BXOR,
}
FOLD_STEPS = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.fmin,
    "max": torch.fmax,
    "avg": torch.add,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
GLOO_REFUSES = ("i16", "u16", "u32", "u64", *FP8)
SIGNED_TWINS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def reductions(dtype: str) -> Iterator[tuple[str, str, str]]:
    """Yields (op, oracle, values) for every reduction of a dtype."""
    if dtype not in FLOATS:
        for op in GLOO_OPS:
            if (dtype, op) != ("bool", "avg"):
                # Gloo has no integer average, and its bool sum stores bytes above 1.
                unfit = dtype in GLOO_REFUSES or op == "avg" or (dtype, op) == ("bool", "sum")
                yield op, "fold" if unfit else "gloo", "any"
        return
    for op in ("sum", "prod", "min", "max", "avg"):
        yield op, "gloo", "factors" if op == "prod" else "whole"
        yield op, "fold", "rough"
        if op in ("min", "max"):
            yield op, "fold", "holes"
        elif dtype in ("f32", "f64"):
            # Not the half types, which Gloo rounds at every hop.
            yield op, "gloo", "rough"
        if op in ("sum", "avg"):
            yield op, "fold", "cancelling"


def cases(n: int) -> Iterator[Case]:
    """Every call to record on `n` ranks."""
    uneven = [(2 * rank + 2) % 3 for rank in range(n)]
    for number, dtype in enumerate(DTYPES):
        root = number % n
        for op, oracle, values in reductions(dtype):
            case = Case("all_reduce", oracle, dtype, values, [(4, 15)], op)
            yield case
            yield replace(case, case="reduce", shapes=[(17,)], root=root)
            yield replace(case, case="reduce_scatter_base", shapes=[(2 * n, 3)])
            if op == "sum":
                yield replace(case, shapes=[()])
                yield replace(case, shapes=[(1, 0, 2)])
                shapes = [(2, sum(uneven), 2)]
                yield replace(
                    case, case="reduce_scatter_split", shapes=shapes, dim=1, sizes=[uneven]
                )

        oracle = "bytes" if dtype in GLOO_REFUSES else "gloo"
        case = Case("broadcast", oracle, dtype, "rough" if dtype in FLOATS else "any", [(2, 3)])
        yield replace(case, root=root)
        yield replace(case, case="all_gather_base")
        yield replace(case, case="gather", root=root)
        yield replace(case, case="scatter", shapes=[(2 * n, 3)], root=root)
        yield replace(case, case="all_to_all", shapes=[(n, 3)])
        yield replace(case, case="send")
        yield replace(case, case="send_recv")
        rows = [[(src + 2 * dst + 1) % 3 for dst in range(n)] for src in range(n)]
        yield replace(case, case="all_to_all_split", shapes=[(sum(r), 2) for r in rows], sizes=rows)
        # Gloo gathers equal shapes only.
        shapes = [(2, length, 2) for length in uneven]
        yield replace(case, case="all_gather_cat", oracle="fold", shapes=shapes, dim=1)


def brief_reductions(dtype: str) -> list[tuple[str, str, str]]:
    """As `reductions`, for the dtypes that only `brief_cases` has."""
    if dtype in COMPLEX:
        sums = [(op, oracle, "rough") for op in ("sum", "avg") for oracle in ("gloo", "fold")]
        # Gloo has no complex product. torch's own rounds by an element's place in the tensor, so it
        # is given values that multiply exactly.
        return [*sums, ("prod", "fold", "factors")]
    if dtype in FP8:
        ordered = [(op, "fold", "holes") for op in ("min", "max")]
        kinds = ("rough", "any")
        return [*((op, "fold", kind) for op in ("sum", "prod", "avg") for kind in kinds), *ordered]
    return list(reductions(dtype))


def brief_cases(n: int) -> Iterator[Case]:
    """u16, fp8 and complex; then scans, the uneven forms with a root or an output, and lists."""
    rows = [[(src + 2 * dst + 1) % 3 for dst in range(n)] for src in range(n)]
    sent = [(sum(r), 2) for r in rows]
    for number, dtype in enumerate(("u16", *FP8, *COMPLEX)):
        for op, oracle, values in brief_reductions(dtype):
            case = Case("all_reduce", oracle, dtype, values, [(5, 12)], op)
            yield case
            if op == "sum":
                yield replace(case, case="reduce", shapes=[(17,)], root=number % n)
                yield replace(case, case="reduce_scatter_base", shapes=[(2 * n, 3)])
        oracle, values = ("bytes", "any") if dtype in GLOO_REFUSES else ("gloo", "rough")
        yield Case("broadcast", oracle, dtype, values, [(2, 3)], root=number % n)
        yield Case("all_gather_base", oracle, dtype, values, [(2, 3)])
        yield Case("all_to_all_split", oracle, dtype, values, sent, sizes=rows)

    # Gloo has no scan.
    for dtype, op, values in [
        ("f32", "sum", "cancelling"),
        ("bf16", "avg", "cancelling"),
        ("f16", "prod", "rough"),
        ("f64", "max", "holes"),
        ("f8e4m3", "sum", "rough"),
        ("complex_f32", "avg", "rough"),
        ("i32", "avg", "any"),
        ("u64", "min", "any"),
    ]:
        yield Case("scan", "fold", dtype, values, [(5, 12)], op)
        yield Case("exclusive_scan", "fold", dtype, values, [(5, 12)], op)

    uneven = [(2 * rank + 2) % 3 for rank in range(n)]
    for dtype, values in [("i64", "any"), ("f32", "rough")]:
        case = Case("all_to_all_split_into", "gloo", dtype, values, sent)
        yield replace(case, sizes=rows, room=2 * n + 1)
        # Gloo gathers and scatters equal shapes only.
        case = replace(case, oracle="fold", root=n - 1, dim=1)
        yield replace(case, case="gather_cat", shapes=[(2, length, 2) for length in uneven])
        yield replace(case, case="scatter_split", shapes=[(2, sum(uneven), 2)], sizes=[uneven])

        case = Case("all_gather_base", "coalesced", dtype, values, [(2 * n, 3)])
        yield case
        for op in ("sum", "max"):
            yield replace(case, case="all_reduce", op=op)
            yield replace(case, case="reduce_scatter_base", op=op)


def tensor(case: Case, rank: int) -> torch.Tensor:
    """A rank's input."""
    dtype, data = TORCH_DTYPES[case.dtype], bytearray(case.input(rank))
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(case.shape(rank))


def fold(inputs: list[torch.Tensor], op: str) -> torch.Tensor:
    """Reduces in one process, from the left."""
    dtype, n = inputs[0].dtype, len(inputs)
    if dtype in SIGNED_TWINS:
        return fold_unsigned(inputs, op)
    if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        total = fold([x.float() for x in inputs], op).to(dtype)
        # torch's conversion gives E5M2 a NaN with every payload bit set. Ours has none.
        nan = 0x7F if dtype == torch.float8_e4m3fn else 0x7E
        return total.view(torch.uint8).masked_fill(total.float().isnan(), nan).view(dtype)
    if dtype.is_complex and op == "avg":
        return torch.view_as_complex(fold([torch.view_as_real(x) for x in inputs], op))
    if dtype in (torch.float16, torch.bfloat16) and op not in ("min", "max"):
        return fold([x.float() for x in inputs], op).to(dtype)
    total = functools.reduce(FOLD_STEPS[op], inputs)
    if op != "avg":
        return total
    rounding = None if dtype.is_floating_point else "trunc"
    return torch.div(total, torch.full_like(total, n), rounding_mode=rounding)


def fold_unsigned(inputs: list[torch.Tensor], op: str) -> torch.Tensor:
    """torch has no arithmetic on wide unsigned types, so this works on their signed twins."""
    dtype = inputs[0].dtype
    signed = SIGNED_TWINS[dtype]
    if op == "avg":
        total = fold_unsigned(inputs, "sum")
        return torch.from_numpy(total.numpy() // len(inputs))
    # Flipping the top bit turns unsigned order into signed order.
    flip = torch.iinfo(signed).min if op in ("min", "max") else 0
    return (fold([x.view(signed) ^ flip for x in inputs], op) ^ flip).view(dtype)


def in_one_process(case: Case, rank: int, n: int) -> torch.Tensor | None:
    """A rank's result, worked out from every rank's input."""
    inputs = [tensor(case, peer) for peer in range(n)]
    if case.case == "scatter_split" and case.sizes and case.root is not None:
        return inputs[case.root].split(case.sizes[0], case.dim)[rank]
    if case.op is None:
        return torch.cat(inputs, case.dim) if case.root in (None, rank) else None
    if case.case in ("scan", "exclusive_scan"):
        prefix = inputs[: rank + (case.case == "scan")]
        return fold(prefix, case.op) if prefix else None
    total = fold(inputs, case.op)
    if case.case == "reduce_scatter_base":
        return total.chunk(n)[rank]
    if case.sizes:
        return total.split(case.sizes[0], case.dim)[rank]
    return total if case.root in (None, rank) else None


def reduce_on_gloo(case: Case, x: torch.Tensor, rank: int, n: int) -> torch.Tensor | None:
    """Runs a reduction."""
    op = GLOO_OPS[str(case.op)]
    if case.case == "reduce":
        dist.reduce(x, case.root, op)
        # Gloo leaves partial results on the other ranks.
        return x if rank == case.root else None
    if case.case == "reduce_scatter_base":
        out = x.new_empty((len(x) // n, *x.shape[1:]))
        dist.reduce_scatter_single(out, x, op)
        return out
    dist.all_reduce(x, op)
    return x.split(case.sizes[0], case.dim)[rank] if case.sizes else x


def move_on_gloo(case: Case, x: torch.Tensor, rank: int, n: int) -> torch.Tensor | None:
    """Runs an operation that only moves data."""

    def rows(count: int) -> torch.Tensor:
        return x.new_empty((count, *x.shape[1:]))

    is_root = rank == case.root
    match case.case:
        case "broadcast":
            dist.broadcast(out := x, case.root)
        case "all_gather_base":
            dist.all_gather_single(out := rows(n * len(x)), x)
        case "gather":
            out = rows(n * len(x))
            dist.gather(x, list(out.chunk(n)) if is_root else None, case.root)
            return out if is_root else None
        case "scatter":
            dist.scatter(out := rows(len(x) // n), list(x.chunk(n)) if is_root else None, case.root)
        case "all_to_all":
            dist.all_to_all_single(out := rows(len(x)), x)
        case "all_to_all_split" if case.sizes:
            counts = [sent[rank] for sent in case.sizes]
            dist.all_to_all_single(out := rows(sum(counts)), x, counts, case.sizes[rank])
        case "all_to_all_split_into" if case.sizes and case.room:
            counts = [sent[rank] for sent in case.sizes]
            # The suite fills an output with this byte before the call.
            (out := rows(case.room)).view(torch.uint8).fill_(0xA5)
            dist.all_to_all_single(out[: sum(counts)], x, counts, case.sizes[rank])
        case "send":
            if rank > 0:
                dist.recv(out := rows(len(x)), rank - 1)
            if rank + 1 < n:
                dist.send(x, rank + 1)
            return out if rank > 0 else None
        case "send_recv" if n > 1:
            send = dist.P2POp(dist.isend, x, (rank + 1) % n)
            recv = dist.P2POp(dist.irecv, out := rows(len(x)), (rank - 1) % n)
            for work in dist.batch_isend_irecv([send, recv]):
                work.wait()
        case "send_recv":
            return None  # Gloo cannot send to the sender.
        case _:
            raise ValueError(f"no such operation: {case.case}")
    return out


def coalesced_on_gloo(case: Case, x: torch.Tensor, rank: int, n: int) -> torch.Tensor | None:
    """Runs a call as the second of three. torch coalesces only calls of one kind."""
    run = reduce_on_gloo if case.op else move_on_gloo
    inputs = [x[:n].clone(), x, x.flip(0)]
    with dist._coalescing_manager():
        outputs = [run(case, each, rank, n) for each in inputs]
    return outputs[1]


def answer(case: Case, rank: int, n: int) -> Answer | None:
    """Asks the case's oracle."""
    x = tensor(case, rank)
    if case.oracle == "fold":
        out = in_one_process(case, rank, n)
    elif case.oracle == "coalesced":
        out = coalesced_on_gloo(case, x, rank, n)
    elif case.op:
        out = reduce_on_gloo(case, x, rank, n)
    else:
        out = move_on_gloo(case, x.view(torch.uint8) if case.oracle == "bytes" else x, rank, n)
        out = None if out is None else out.view(x.dtype)
    if out is None:
        return None
    shape: Shape = tuple(out.shape)
    data = bytes(out.flatten().contiguous().view(torch.uint8).tolist()) if out.numel() else b""
    return Answer(case.dtype, shape, data.hex())


def main() -> None:
    """Records every case, and writes the files on rank 0."""
    dist.init_process_group("gloo")
    rank, n = dist.get_rank(), dist.get_world_size()
    for stem, calls in [("torch", list(cases(n))), ("torch-brief", list(brief_cases(n)))]:
        answers: list[list[Answer | None]] = [[] for _ in range(n)]
        dist.all_gather_object(answers, [answer(case, rank, n) for case in calls])
        if rank == 0:
            path = Path(sys.argv[1]) / f"{stem}-{n}.jsonl"
            write(path, {"torch": torch.__version__}, calls, answers)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
