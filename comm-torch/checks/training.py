"""Trains with each kind of parallelism, on Gloo and on this backend, and compares the losses.

Under torchrun: `training.py [--transport local|ucx] [KIND...]`.
"""

import argparse
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import comm_torch

WIDTH, BATCH, STEPS = 24, 12, 12

# Two ranks add in the same order on both backends. More need not, and then differ by rounding.
TOLERANCE = 1e-6


def blocks(count: int) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [(nn.Linear(WIDTH, 60), nn.Tanh(), nn.Linear(60, WIDTH)) for _ in range(count)]
    return nn.Sequential(*(nn.Sequential(*block) for block in layers))


def batches(model: nn.Module, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives each step's inputs and targets, and then updates the model."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(seed))
    for _ in range(STEPS):
        optimizer.zero_grad()
        yield inputs, inputs.flip(1)
        optimizer.step()


def train(model: nn.Module, seed: int) -> list[float]:
    losses = []
    for inputs, targets in batches(model, seed):
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        losses.append(loss.item())
    return losses


def ddp(group: dist.ProcessGroup) -> list[float]:
    model = DistributedDataParallel(blocks(2), process_group=group, bucket_cap_mb=0.005)
    return train(model, group.rank())


def fsdp2(group: dist.ProcessGroup) -> list[float]:
    model, mesh = blocks(2), DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return train(model, group.rank())


def tensor(group: dist.ProcessGroup) -> list[float]:
    model, mesh = blocks(2), DeviceMesh.from_group(group, "cpu")
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(model, 0)


def pipeline(group: dist.ProcessGroup) -> list[float]:
    rank, size = group.rank(), group.size()
    block, losses = blocks(size)[rank], torch.zeros(STEPS)
    stage = PipelineStage(block, rank, size, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=mse_loss)
    for step, (inputs, targets) in enumerate(batches(block, 0)):
        parts: list[Tensor] = []
        schedule.step(*[inputs][: rank == 0], target=targets, losses=parts)
        losses[step] = sum(part.item() for part in parts)
    dist.broadcast(losses, group=group, group_src=size - 1)
    return list(losses.tolist())


KINDS: dict[str, Callable[[dist.ProcessGroup], list[float]]] = {
    kind.__name__: kind for kind in (ddp, fsdp2, tensor, pipeline)
}


def compare(kind: str) -> None:
    """The world must be on this backend."""
    theirs, ours = (KINDS[kind](dist.new_group(backend=name)) for name in ("gloo", "comm"))
    size = dist.get_world_size()
    difference = max(abs(own / other - 1) for own, other in zip(ours, theirs, strict=True))
    assert all(loss > 0 for loss in ours) and theirs[-1] < 0.9 * theirs[0], (kind, ours, theirs)
    assert difference <= (0 if size == 2 else TOLERANCE), (kind, ours, theirs)
    if dist.get_rank() == 0:
        print(
            f"ok      {kind} on {size} ranks: the loss goes from {ours[0]:.4f} to {ours[-1]:.4f}, "
            f"within {difference:.1e} of Gloo's"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", default="local", help="what must move the data")
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    arguments = parser.parse_args()
    dist.init_process_group("comm")
    assert comm_torch.transport() == arguments.transport, comm_torch.transport()
    for kind in arguments.kinds:
        compare(kind)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
