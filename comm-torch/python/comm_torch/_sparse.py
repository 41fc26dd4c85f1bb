"""The sum of sparse tensors, which DDP needs for sparse embeddings."""

import torch
import torch.distributed as dist
from torch import Tensor

from ._error import CommError


def all_reduce(group: dist.ProcessGroup, tensor: Tensor) -> None:
    """Every rank gathers all entries, and adds them up in rank order."""
    own = tensor.detach().coalesce()
    indices, values = own.indices(), own.values()
    form = torch.tensor([len(values), own.sparse_dim(), *own.shape], device="cpu")
    forms = [it.tolist() for it in _gather(group, form, [form.shape] * group.size())]
    if differing := [rank for rank, it in enumerate(forms) if it[1:] != forms[0][1:]]:
        found = "; ".join(
            f"rank {rank} has {forms[rank][2:]}, {forms[rank][1]} of them sparse"
            for rank in (0, differing[0])
        )
        cause = f"all_reduce on rank {group.rank()}: ranks disagree on dimensions: {found}"
        raise CommError(cause, "Mismatch", differing)
    indices = torch.cat(_gather(group, indices, [(len(indices), it[0]) for it in forms]), dim=1)
    values = torch.cat(_gather(group, values, [(it[0], *values.shape[1:]) for it in forms]))
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def _gather(group: dist.ProcessGroup, own: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    parts = [own.new_empty(shape) for shape in shapes]
    group.allgather([parts], [own]).wait()
    return parts
