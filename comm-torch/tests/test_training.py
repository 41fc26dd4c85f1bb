"""Each kind of parallelism gives Gloo's losses, and compiled code may make calls."""

import pytest
import torch
import torch.distributed as dist
import training
from ranks import on, run


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", training.KINDS)
def test_losses(kind, size):
    run(size, lambda rank: training.compare(kind))


@on(2)
def test_a_compiled_function(rank):
    @torch.compile(backend="eager")
    def step(data):
        data = data + rank
        dist.all_reduce(data)
        # These two break the graph, so Dynamo meets the backend's own frames.
        dist.broadcast(data.add_(rank), 1, async_op=True).wait()
        dist.barrier()
        return data * 2

    assert step(torch.tensor([1.0, 2.0])).tolist() == [8, 12]
