"""Collectives and fused elementwise math for NumPy and CuPy arrays."""

from typing import Any

from numbacoll_tracker.release import __version__ as __version__

from .calls.background import Handle
from .calls.programs import Program, record
from .communicator import Communicator
from .errors import (
    AbortedError,
    CollectiveTimeoutError,
    Error,
    MismatchError,
    RankFailedError,
    RendezvousError,
)
from .fused.builtin import decay_add, floor_divide, scaled_add, scaled_subtract
from .fused.custom import elementwise
from .launch.processes import spawn
from .numerics import dtypes as _dtypes
from .numerics.ops import reducer
from .world.joining import init

bfloat16: Any
"""The bfloat16 type of `ml_dtypes`, which is imported on first use."""

__all__ = [
    "AbortedError",
    "CollectiveTimeoutError",
    "Communicator",
    "Error",
    "Handle",
    "MismatchError",
    "Program",
    "RankFailedError",
    "RendezvousError",
    "bfloat16",
    "decay_add",
    "elementwise",
    "floor_divide",
    "init",
    "record",
    "reducer",
    "scaled_add",
    "scaled_subtract",
    "spawn",
]


def __getattr__(name: str) -> Any:
    if name == "bfloat16":
        return _dtypes.named(name).type
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
