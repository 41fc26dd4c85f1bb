"""The sum of sparse tensors, which DDP needs for sparse embeddings."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ._error import CommError

# It fills a list with every rank's tensor.
AllGather: TypeAlias = Callable[[list[Tensor], Tensor], None]


def all_reduce(tensor: Tensor, rank: int, size: int, all_gather: AllGather) -> None:
    """Every rank gathers all entries, and adds them up in rank order."""

    def gather(own: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        parts = [own.new_empty(shape) for shape in shapes]
        all_gather(parts, own)
        return parts

    own = tensor.detach().coalesce()
    indices = own.indices()
    values = own.values()
    # A form is the number of entries, the number of sparse dimensions, and the shape.
    form = torch.tensor([len(values), own.sparse_dim(), *own.shape], device="cpu")
    forms = [it.tolist() for it in gather(form, [form.shape] * size)]
    _check_dimensions(rank, forms)
    lengths = [it[0] for it in forms]
    indices = torch.cat(gather(indices, [(len(indices), length) for length in lengths]), dim=1)
    values = torch.cat(gather(values, [(length, *values.shape[1:]) for length in lengths]))
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def _check_dimensions(rank: int, forms: list[list[int]]) -> None:
    differing = [peer for peer, form in enumerate(forms) if form[1:] != forms[0][1:]]
    if differing:
        found = "; ".join(
            f"rank {peer} has {forms[peer][2:]}, {forms[peer][1]} of them sparse"
            for peer in (0, differing[0])
        )
        cause = f"all_reduce on rank {rank}: ranks disagree on dimensions: {found}"
        raise CommError(cause, "Mismatch", differing)
