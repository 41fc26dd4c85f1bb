"""What a backend in C++ gets from torch, and one in Python does not.

The calls into torch's private parts are all here. Each says which gap it closes, so that it can go
once torch has closed that.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend, OpType
from torch._C._dynamo import eval_frame
from torch.futures import Future

_Class = TypeVar("_Class", bound=type)

# torch 2.16 names it `dist.BackendBase`.
BackendBase = Backend

_IS_BEFORE_2_16 = torch.__version__ < "2.16.0.dev"

# Earlier versions cannot convert the arguments of `allocate_tensor` for Python.
CAN_ALLOCATE_BUCKETS = not _IS_BEFORE_2_16


def let_backends_allocate_buckets() -> None:
    """DDP asks a backend for its buckets only if this variable is 0.

    It would change how NCCL's buckets are allocated too, so a process with a GPU keeps the default.
    """
    if CAN_ALLOCATE_BUCKETS and not torch.accelerator.is_available():
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")


def timeout_of(options: Any) -> timedelta:
    """The timeout that `split_group` was given."""
    timeout: timedelta = options._timeout
    return timeout


def untraced(cls: _Class) -> _Class:
    """Has `torch.compile` skip each method, and all that it calls.

    `torch.compiler.disable` would add to each call, and take seconds to import the compiler.
    """
    skip = eval_frame._FrameAction.SKIP
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return cls


def is_called_from_cpp(get_future: FrameType | None) -> bool:
    """True if the Python code below this frame of `get_future` has no call of that name."""
    caller = get_future.f_back if get_future else None
    return caller is None or "get_future" not in caller.f_code.co_names


def tensor_list_future(tensors: list[Tensor]) -> Future:
    """A finished future whose value has C++'s type for a list of tensors.

    DDP's built-in fp16 hook takes no other. Python cannot make such a future that ends later.
    """
    return torch._C.fork(lambda: tensors)


def forward_what_torch_does_not() -> None:
    """torch keeps some calls from a backend in Python. This passes them on.

    The program gets a wrapper of our `Work`. That never asks ours whether it has failed, and before
    2.16 it passes on only `wait` and `get_future`. So `is_completed` would never be true, and
    `recv` from any rank would fail. The replacements change nothing for other backends.
    """
    _forward("is_success", to="is_success")
    _forward("exception", to="exception")
    if _IS_BEFORE_2_16:
        _forward("is_completed", to="is_completed")
        _forward("result", to="result")
        _forward("source_rank", to="source_rank")
        _forward("_source_rank", to="source_rank")
        _forward_gather_single()


class _Search(threading.local):
    """While `is_on`, the `get_future` of our `Work` only sets `found` to that work."""

    is_on = False
    found: dist.Work | None = None


search = _Search()


def _work_inside(wrapper: dist.Work) -> dist.Work | None:
    # The works of Gloo and NCCL know their operation.
    if wrapper._get_op_type() != int(OpType.UNKNOWN):
        return None
    search.is_on = True
    try:
        with suppress(RuntimeError):
            wrapper.get_future()
        return search.found
    finally:
        search.is_on = False
        search.found = None


def _forward(name: str, to: str) -> None:
    original = getattr(dist.Work, name)

    def method(wrapper: dist.Work) -> Any:
        work = _work_inside(wrapper) if type(wrapper) is dist.Work else None
        return original(wrapper) if work is None else getattr(work, to)()

    setattr(dist.Work, name, method)


def _forward_gather_single() -> None:
    original: Callable[..., dist.Work] = dist.ProcessGroup.gather_single

    def gather_single(group: dist.ProcessGroup, *arguments: Any, **named: Any) -> dist.Work:
        has_options = len(arguments) == 3 and isinstance(arguments[2], dist.GatherOptions)
        if has_options and arguments[1].is_cpu:
            backend = group.get_backend(arguments[1].device)
            if type(backend).__module__.startswith(f"{__package__}."):
                return backend.gather_single(*arguments)
        return original(group, *arguments, **named)

    dist.ProcessGroup.gather_single = gather_single
