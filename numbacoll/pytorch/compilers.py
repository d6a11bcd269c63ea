"""Keeps PyTorch's compilers and tracers from seeing a call as anything but what it is."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

_SKIP_ALL = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def eager(function: F) -> F:
    """Do what `torch.compiler.disable` does, without importing the compiler or adding to each call."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIP_ALL)
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="it is a collective")
    return function


def refuse_tracing() -> None:
    """Raise within a tracer that would leave out of its graph a call that does not pass the dispatcher."""
    if torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        raise RuntimeError(
            "a call of this process group cannot be traced; use torch.distributed._functional_collectives"
        )
