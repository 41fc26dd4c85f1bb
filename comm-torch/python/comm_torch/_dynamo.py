"""Keeps `torch.compile` out of this package, as it stays out of a backend in C++."""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)


def untraced(cls: _Class) -> _Class:
    """Has Dynamo skip each method, and all that it calls.

    `torch.compiler.disable` would add to each call, and take seconds to import the compiler.
    """
    skip = eval_frame._FrameAction.SKIP
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return cls
