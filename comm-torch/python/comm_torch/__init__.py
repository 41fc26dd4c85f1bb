"""A torch.distributed backend for CPU tensors: `dist.init_process_group("comm")`.

`_meeting` makes a `ProcessGroup` (`_group`), which turns torch's arguments into the library's
(`_collectives`, `_sparse`, `_tensors`) and returns a `Work` (`_work`). `_completions` serves
futures, `_interrupt` Ctrl-C, and `_dynamo` `torch.compile`. `_native` is the Rust library.
"""

import torch.distributed as dist

from ._error import CommError
from ._group import NAME, ProcessGroup
from ._meeting import create

__all__ = ["CommError", "ProcessGroup", "register"]


def register() -> None:
    """Makes the backend known to torch. Importing this package does that."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])


register()
