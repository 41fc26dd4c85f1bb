"""Each kind of parallelism gives Gloo's losses, and so do DDP's options."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import training
from ranks import on, run
from torch.nn.parallel import DistributedDataParallel


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", training.KINDS)
def test_losses(kind, size):
    run(size, lambda rank: training.compare(kind))


def weights_after_training(rank, backend, prepare):
    """`prepare` takes the model, and returns a context to train in and a number of steps."""
    model = DistributedDataParallel(
        training.blocks(1), process_group=dist.new_group(backend=backend)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs = torch.randn(4, training.WIDTH, generator=torch.Generator().manual_seed(rank))
    context, steps = prepare(model)
    with context:
        for _ in range(steps):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
    return [weight.detach() for weight in model.parameters()]


def join_uneven_batches(model):
    return model.join(divide_by_initial_world_size=False), 2 + 3 * dist.get_rank()


def built_in_fp16_hook(model):
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return contextlib.nullcontext(), 3


@pytest.mark.parametrize("prepare", [join_uneven_batches, built_in_fp16_hook])
@on(2)
def test_ddp_gives_gloos_weights(rank, prepare):
    theirs, ours = (weights_after_training(rank, it, prepare) for it in ("gloo", "comm"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not torch.equal(ours[0], next(training.blocks(1).parameters()))


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions = line.split()[:2]
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return permissions.endswith("s")
    raise AssertionError("the tensor is not mapped")


@on(2)
def test_ddps_buckets_are_in_shared_memory_where_torch_allows(rank):
    model = DistributedDataParallel(torch.nn.Linear(100, 100), gradient_as_bucket_view=True)
    for _ in range(2):
        model.zero_grad()
        model(torch.full([100], 2.0 * rank)).sum().backward()
    grad = model.module.weight.grad
    del model
    assert grad.eq(1).all()
    assert is_shared(grad) == (torch.__version__ >= "2.16.0.dev")

    buffer = dist.get_backend_impl().allocate_tensor(
        1 << 16, dtype=torch.bfloat16, device=torch.device("cpu")
    )
    dist.all_reduce(buffer.fill_(rank + 1))
    assert is_shared(buffer) and buffer.eq(3).all()
