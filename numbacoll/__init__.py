"""Collectives and fused elementwise math for NumPy and CuPy arrays."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from numbacoll_tracker.release import __version__ as __version__

from .calls import at_exit as _at_exit  # noqa: F401
from .errors import (
    AbortedError,
    CheckpointError,
    CollectiveTimeoutError,
    DeadlockError,
    Error,
    MismatchError,
    RankFailedError,
    RendezvousError,
)
from .jit import sources as _sources  # noqa: F401

if os.environ.get("NUMBACOLL_BUILD") == "interpreted":
    from .jit import interpreter as _interpreter  # noqa: F401

if TYPE_CHECKING:
    from .calls.background import Handle
    from .calls.bind.addressing import ANY
    from .calls.programs import Program, record
    from .calls.quantizer import Quantizer
    from .calls.requests import wait_all, wait_any
    from .checkpoint.loading import load_checkpoint
    from .communicator import Communicator
    from .fused.builtin import decay_add, floor_divide, scaled_add, scaled_subtract
    from .fused.custom import elementwise
    from .launch.processes import spawn
    from .numerics.ops import reducer
    from .p2p.descriptions import Envelope
    from .recovery.loop import elastic
    from .world.joining import init

# They are imported when the first is used, since launchers and Numba import this package and need none.
_MODULES = {
    "calls.bind.addressing": ["ANY"],
    "calls.requests": ["wait_all", "wait_any"],
    "p2p.descriptions": ["Envelope"],
    "calls.background": ["Handle"],
    "calls.programs": ["Program", "record"],
    "calls.quantizer": ["Quantizer"],
    "communicator": ["Communicator"],
    "fused.builtin": ["decay_add", "floor_divide", "scaled_add", "scaled_subtract"],
    "fused.custom": ["elementwise"],
    "launch.processes": ["spawn"],
    "numerics.ops": ["reducer"],
    "recovery.loop": ["elastic"],
    "checkpoint.loading": ["load_checkpoint"],
    "world.joining": ["init"],
}

bfloat16: Any
"""The bfloat16 type of `ml_dtypes`, which is imported on first use."""

__all__ = [
    "ANY",
    "AbortedError",
    "CheckpointError",
    "CollectiveTimeoutError",
    "Communicator",
    "DeadlockError",
    "Envelope",
    "Error",
    "Handle",
    "MismatchError",
    "Program",
    "Quantizer",
    "RankFailedError",
    "RendezvousError",
    "bfloat16",
    "decay_add",
    "elastic",
    "elementwise",
    "floor_divide",
    "init",
    "load_checkpoint",
    "record",
    "reducer",
    "scaled_add",
    "scaled_subtract",
    "spawn",
    "wait_all",
    "wait_any",
]


def __getattr__(name: str) -> Any:
    if name == "bfloat16":
        from .numerics import dtypes

        return dtypes.named(name).type
    if name not in (*__all__, "backends"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module, names in _MODULES.items():
        members = vars(importlib.import_module(f".{module}", __name__))
        globals().update({name: members[name] for name in names})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
