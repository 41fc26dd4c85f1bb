"""Every collective's results, against torch's arithmetic on each rank's known values."""

import functools
import itertools
import mmap
import time
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on
from torch.distributed.distributed_c10d import _coalescing_manager

from comm_torch._collectives import LONG_PART_BYTES

SIZE = 3
RANKS = range(SIZE)
LONG = LONG_PART_BYTES // 8


def values(rank, rows, salt=0):
    return (torch.arange(rows * 2.0).reshape(rows, 2) * 7 + rank * 1000 + salt * 13) % 4093


def total(rows, salt=0):
    return sum(values(rank, rows, salt) for rank in RANKS)


def strided(tensor):
    return torch.full([*tensor.shape, 2], -5.0)[..., 0].copy_(tensor)


# Each case makes a call with `lay`ed out tensors, and returns its work, outputs and their values.


def all_reduce(rank, lay, **how):
    data = lay(values(rank, 5))
    return dist.all_reduce(data, **how), data, total(5)


def reduce(rank, lay, **how):
    data = lay(values(rank, 5))
    return dist.reduce(data, 1, **how), data, total(5) if rank == 1 else values(rank, 5)


def broadcast(rank, lay, **how):
    data = lay(values(rank, 5))
    return dist.broadcast(data, 2, **how), data, values(2, 5)


def all_gather(rank, lay, rows, **how):
    outs = [lay(torch.zeros(it, 2)) for it in rows]
    work = dist.all_gather(outs, lay(values(rank, rows[rank])), **how)
    return work, outs, [values(it, rows[it]) for it in RANKS]


def all_gather_single(rank, lay, **how):
    out = lay(torch.zeros(SIZE, 4, 2))
    work = dist.all_gather_single(out, lay(values(rank, 4)), **how)
    return work, out, torch.stack([values(it, 4) for it in RANKS])


def all_gather_from_output(rank, lay, **how):
    """Rank 0 gives its own part of the output, rank 1 another part, and rank 2 none."""
    out = lay(torch.zeros(SIZE, 4, 2))
    own = [out[0], out[2], torch.zeros(4, 2)][rank].copy_(values(rank, 4))
    work = dist.all_gather_single(out, own, **how)
    return work, out, torch.stack([values(it, 4) for it in RANKS])


def reduce_scatter(rank, lay, rows, **how):
    out, parts = lay(torch.zeros(rows[rank], 2)), [lay(values(rank, rows[it], it)) for it in RANKS]
    work = dist.reduce_scatter(out, parts, **how)
    inputs = [values(rank, rows[it], it) for it in RANKS]
    return work, [out, *parts], [total(rows[rank], rank), *inputs]


def reduce_scatter_of_one_tensor(rank, lay, **how):
    data = lay(values(rank, LONG))
    return dist.reduce_scatter(data, [data] * SIZE, **how), data, total(LONG)


def reduce_scatter_into_view_of_input(rank, lay, **how):
    """The output is every other element of a long tensor, whose first half is another's part."""
    both = lay(torch.zeros(2 * LONG, 2))
    parts = [lay(values(rank, LONG, it)) for it in RANKS]
    other = (rank + 1) % SIZE
    parts[other] = both[:LONG].copy_(parts[other])
    out = both[::2]
    return dist.reduce_scatter(out, parts, **how), out, total(LONG, rank)


def all_reduce_of_one_tensor_twice(rank, lay, **how):
    data = lay(values(rank, 5))
    return dist.all_reduce_coalesced([data, data], **how), data, total(5)


def all_gather_into_one_tensor(rank, lay, **how):
    out = lay(torch.zeros(LONG, 2))
    work = dist.all_gather([out] * SIZE, lay(values(rank, LONG)), **how)
    return work, out, values(SIZE - 1, LONG)


def reduce_scatter_single(rank, lay, **how):
    out = lay(torch.zeros(2, 2))
    work = dist.reduce_scatter_single(out, lay(values(rank, 6)), **how)
    return work, out, total(6).chunk(SIZE)[rank]


def reduce_scatter_into_input(rank, lay, **how):
    data = lay(values(rank, 6))
    out = data.chunk(SIZE)[rank]
    return dist.reduce_scatter_single(out, data, **how), out, total(6).chunk(SIZE)[rank]


def gather(rank, lay, **how):
    outs = [lay(torch.zeros(4, 2)) for _ in RANKS if rank == 1]
    work = dist.gather(lay(values(rank, 4)), outs or None, 1, **how)
    return work, outs, [values(it, 4) for it in RANKS if rank == 1]


def gather_single(rank, lay, **how):
    out = lay(torch.zeros(12, 2))
    work = dist.gather_single(lay(values(rank, 4)), out, 1, **how)
    return work, out, torch.cat([values(it, 4) for it in RANKS]) * (rank == 1)


def scatter(rank, lay, **how):
    out, parts = lay(torch.zeros(4, 2)), [lay(values(it, 4)) for it in RANKS if rank == 2]
    return dist.scatter(out, parts or None, 2, **how), out, values(rank, 4)


def all_to_all(rank, lay, **how):
    outs = [lay(torch.zeros(2 * it + rank, 2)) for it in RANKS]
    work = dist.all_to_all(outs, [lay(values(rank, 2 * rank + it, it)) for it in RANKS], **how)
    return work, outs, [values(it, 2 * it + rank, rank) for it in RANKS]


def all_to_all_single(rank, lay, **how):
    out = lay(torch.zeros(6, 2))
    work = dist.all_to_all_single(out, lay(values(rank, 6)), **how)
    return work, out, torch.cat([values(it, 6).chunk(SIZE)[rank] for it in RANKS])


def all_to_all_split(rank, lay, sizes=list, **how):
    sent, expected = [2 * rank + it for it in RANKS], [2 * it + rank for it in RANKS]
    data = lay(torch.cat([values(rank, sent[it], it) for it in RANKS]))
    out = lay(torch.zeros(sum(expected), 2))
    work = dist.all_to_all_single(out, data, sizes(expected), sizes(sent), **how)
    return work, out, torch.cat([values(it, expected[it], rank) for it in RANKS])


def all_to_all_split_by_numpy(rank, lay, **how):
    return all_to_all_split(rank, lay, numpy.array, **how)


def all_reduce_coalesced(rank, lay, **how):
    data = [lay(values(rank, rows)) for rows in (1, LONG, 0)]
    return dist.all_reduce_coalesced(data, **how), data, [total(rows) for rows in (1, LONG, 0)]


def all_gather_coalesced(rank, lay, **how):
    outs = [[lay(torch.zeros(rows, 2)) for rows in (3, LONG)] for _ in RANKS]
    work = dist.all_gather_coalesced(outs, [lay(values(rank, rows)) for rows in (3, LONG)], **how)
    return work, outs, [[values(it, rows) for rows in (3, LONG)] for it in RANKS]


def managed(case, rank, lay, async_op):
    with _coalescing_manager(async_ops=async_op) as manager:
        made = [case(rank, lay)[1:] for _ in range(2)]
    return manager.works[0] if async_op else None, *map(list, zip(*made, strict=True))


LISTS = {"short": [4] * SIZE, "long": [LONG] * SIZE, "uneven": [3, 0, 5]}
CASES = {
    case.__name__: case
    for case in (
        *(all_reduce, reduce, broadcast, all_gather_single, all_gather_from_output),
        *(reduce_scatter_of_one_tensor, reduce_scatter_single, reduce_scatter_into_input),
        *(gather, scatter, all_to_all, all_to_all_single, all_to_all_split),
        *(all_reduce_coalesced, all_gather_coalesced),
        *(gather_single, reduce_scatter_into_view_of_input, all_reduce_of_one_tensor_twice),
        *(all_gather_into_one_tensor, all_to_all_split_by_numpy),
    )
}
for case, (name, rows) in itertools.product([all_gather, reduce_scatter], LISTS.items()):
    CASES[f"{case.__name__}-{name}"] = functools.partial(case, rows=rows)
for case in (all_reduce, all_gather_single, reduce_scatter_single):
    CASES[f"managed-{case.__name__}"] = functools.partial(managed, case)


def poll(work):
    while not (work.is_completed() if isinstance(work, dist.Work) else work.done()):
        time.sleep(0.001)


ENDINGS = {
    "blocking": None,
    "wait": lambda work: work.wait(),
    "poll": poll,
    "future": lambda work: (work.get_future() if isinstance(work, dist.Work) else work).wait(),
}


@pytest.mark.parametrize("lay", [torch.clone, strided])
@pytest.mark.parametrize("ending", ENDINGS)
@on(SIZE)
def test_results(rank, lay, ending):
    warnings.simplefilter("ignore", FutureWarning)
    for name, case in CASES.items():
        work, outputs, expected = case(rank, lay, async_op=ending != "blocking")
        if end := ENDINGS[ending]:
            end(work)
        message = functools.partial("{}: {}".format, name)
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0, msg=message)


@on(SIZE)
def test_ops_and_dtypes(rank):
    op = dist.ReduceOp
    folds = {op.SUM: torch.add, op.PRODUCT: torch.mul, op.MIN: torch.min, op.MAX: torch.max}
    bitwise = {op.BAND: torch.bitwise_and, op.BOR: torch.bitwise_or, op.BXOR: torch.bitwise_xor}
    integers = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in integers + floats:
        given = [((torch.arange(9) + 2) * (it + 1) % 7).to(dtype) for it in RANKS]
        for kind, fold in (folds | bitwise if dtype in integers else folds).items():
            data = given[rank].clone()
            dist.all_reduce(data, kind)
            assert torch.equal(data, functools.reduce(fold, given)), (dtype, kind)
    data = torch.tensor([complex(3 * rank, -6 * rank)])
    dist.all_reduce(data, op.AVG)
    assert data.item() == 3 - 6j


@on(SIZE)
def test_a_dtype_that_the_library_lacks_moves_as_bytes(rank):
    data = (torch.arange(6, dtype=torch.uint8) + 10 * rank).view(torch.float8_e5m2fnuz)
    out = torch.empty_like(data)
    dist.all_to_all_single(out, data, [2] * SIZE, [2] * SIZE)
    expected = [10 * it + 2 * rank + at for it in RANKS for at in (0, 1)]
    assert out.view(torch.uint8).tolist() == expected


@on(SIZE)
def test_tensors_whose_memory_is_not_their_values(rank):
    negated = torch.tensor([complex(0, rank + 1)]).conj().imag
    lazy = functional.all_reduce(torch.tensor([rank + 1.0]), "sum", dist.group.WORLD)
    expanded, out = torch.tensor(rank + 1.0).expand(2), torch.zeros(6)
    negations = torch.zeros(3)
    dist.all_gather_single(negations, negated)
    dist.all_reduce(lazy)
    dist.all_gather_single(out, expanded)
    assert negations.tolist() == [-1, -2, -3]
    assert (lazy.item(), out.tolist()) == (18, [1, 1, 2, 2, 3, 3])


@on(SIZE)
def test_autograd_does_not_see_an_all_reduce(rank):
    weight = values(rank, 3).t().requires_grad_()
    version = weight._version
    dist.all_reduce(weight)
    with torch.inference_mode():
        inferred = values(rank, 3).t()
    dist.all_reduce(inferred, async_op=True).wait()
    assert torch.equal(weight, total(3).t()) and torch.equal(inferred, total(3).t())
    assert (weight._version, weight.grad_fn) == (version, None)


@on(SIZE)
def test_autograd_notices_a_gather_into_a_tensor_that_it_has_saved(rank):
    gathers = [
        lambda saved: dist.all_gather_single(saved, torch.ones(2)),
        lambda saved: dist.all_gather(list(saved.chunk(SIZE)), torch.ones(2)),
    ]
    for gather_into in gathers:
        saved = torch.zeros(2 * SIZE)
        loss = (torch.ones(2 * SIZE, requires_grad=True) * saved).sum()
        gather_into(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on(SIZE)
def test_inputs_may_be_mapped_read_only(rank, tmp_path):
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    path = tmp_path / str(rank)
    path.write_bytes(bytes([1, 0, 2, 0]) * LONG_PART_BYTES)
    with path.open() as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    for dtype in (torch.bool, torch.uint8):
        mapped = torch.frombuffer(mapping, dtype=dtype)
        expected = mapped.view(torch.uint8) != 0
        outs = torch.zeros(SIZE, len(mapped), dtype=dtype)
        data = mapped if rank == 1 else outs[0].clone()
        dist.broadcast(data, 1)
        assert torch.equal(data.view(torch.uint8) != 0, expected)
        dist.all_gather_single(outs, mapped)
        assert torch.equal(outs[2].view(torch.uint8) != 0, expected)
        dist.reduce_scatter(outs[0].zero_(), [mapped] * SIZE, dist.ReduceOp.MAX)
        assert torch.equal(outs[0].view(torch.uint8) != 0, expected)


@on(SIZE)
def test_contiguous_tensors_are_not_copied(rank):
    def copies(lay):
        data, whole = lay(values(rank, 6)), lay(torch.zeros(SIZE * 6, 2))
        parts, long = [lay(torch.zeros(LONG, 2)) for _ in RANKS], lay(values(rank, LONG))
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(data)
            dist.broadcast(data, 1)
            dist.all_gather_single(whole, data)
            dist.reduce_scatter_single(data, whole)
            dist.all_gather(parts, long)
        return sum(event.name == "aten::copy_" for event in profile.function_events)

    # The one is this rank's own part of the list.
    assert copies(torch.clone) == 1 < copies(strided)


@on(SIZE)
def test_sparse_sum(rank):
    def entries(it):
        return values(it, 5) * (torch.arange(5) < 2 * it)[:, None]

    data = entries(rank).to_sparse(1)
    dist.all_reduce(data)
    assert torch.equal(data.to_dense(), sum(map(entries, RANKS)))


@on(SIZE)
def test_objects(rank):
    objects = [{"rank": it, "text": "x" * 100_000 * it} for it in RANKS]
    gathered, rooted, scattered, chosen = [None] * SIZE, [None] * SIZE, [None], [objects[rank]]
    dist.all_gather_object(gathered, objects[rank])
    dist.gather_object(objects[rank], rooted if rank == 1 else None, dst=1)
    dist.scatter_object_list(scattered, objects if rank == 2 else None, src=2)
    dist.broadcast_object_list(chosen, src=1)
    assert (gathered, scattered, chosen) == (objects, [objects[rank]], [objects[1]])
    assert rooted == (objects if rank == 1 else [None] * SIZE)


@on(SIZE)
def test_the_short_forms_of_a_groups_methods(rank):
    group, data, outs = (
        dist.group.WORLD,
        torch.tensor([rank + 1]),
        list(torch.zeros(SIZE, 1).long()),
    )
    group.allgather(outs, data).wait()
    group.allreduce(data, dist.ReduceOp.MAX).wait()
    group.allreduce(data, op=dist.ReduceOp.MIN).wait()
    group.allreduce([data]).wait()
    assert data.item() == 9
    group.broadcast(data.add_(rank), 2).wait()
    assert (data.item(), torch.cat(outs).tolist()) == (11, [1, 2, 3])
