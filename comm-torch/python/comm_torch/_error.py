"""The one error type."""

from collections.abc import Sequence

import torch.distributed as dist


class CommError(dist.DistBackendError):
    """A failure of this backend, with the library's message.

    `kind` is `InvalidArgument`, `Mismatch`, `Timeout`, `PeerLost`, `Unsupported`, `Launch` or
    `Backend`. `ranks` are those at fault, counted within the group.
    """

    def __init__(self, message: str, kind: str = "Backend", ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.kind = kind
        self.ranks = list(ranks)
