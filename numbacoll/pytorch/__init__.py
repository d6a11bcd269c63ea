"""numbacoll as a back end of `torch.distributed`, and its helpers for DDP and torchft."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .creation import process_group
    from .fault_tolerance import TorchftGroup
    from .hooks import quantized_hook

__all__ = ["TorchftGroup", "process_group", "quantized_hook"]

# Each is imported when it is first used, since only the first needs torchft.
_MODULES = {"TorchftGroup": "fault_tolerance", "process_group": "creation", "quantized_hook": "hooks"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
