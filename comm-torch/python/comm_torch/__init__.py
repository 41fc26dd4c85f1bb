"""A torch.distributed backend for CPU tensors: `dist.init_process_group("comm")`.

torch's own `ProcessGroup` calls a `Backend` (`_backend`), whose ranks meet in `_meeting`. It turns
torch's arguments into the library's (`_collectives`, `_sparse`, `_tensors`), and returns a `Work`
(`_work`) for the call that it has started (`_started`, `_messages`). Threads serve futures
(`_completions`), the deadlines of messages (`_deadlines`) and Ctrl-C (`_interrupt`).

`_gaps` has the calls into torch's private parts. `_native` is the Rust library.
"""

from typing import Any

import torch
import torch.distributed as dist

from . import _gaps, _meeting
from ._backend import NAME, Backend
from ._error import CommError

__all__ = ["Backend", "CommError", "register", "transport"]


def register() -> None:
    """Makes the backend known to torch. Importing this package does that."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def transport(group: dist.ProcessGroup | None = None) -> str:
    """What moves the data of `group`, or else of the world: `local` or `ucx`."""
    backend = dist.get_backend_impl(group, torch.device("cpu"))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
    backend = getattr(backend, "wrapped_pg", backend)
    if not isinstance(backend, Backend):
        raise ValueError(f'the group\'s CPU backend is "{backend.name()}", and not "{NAME}"')
    return backend.transport


def _create(opts: Any, backend_options: object) -> Backend:
    """torch calls this for each new group, on its members alone."""
    _gaps.let_backends_allocate_buckets()
    timeout = _meeting.effective_timeout(opts.timeout)
    # The list is empty for the world.
    world_ranks = opts.global_ranks_in_group or range(opts.group_size)
    return Backend(opts.store, opts.group_rank, world_ranks, timeout)


_gaps.forward_what_torch_does_not()
register()
