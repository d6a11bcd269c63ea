"""The tracker: it introduces the workers of a job to each other, and hands out their ranks."""

import os
import sys
from typing import TYPE_CHECKING, Any

# numbacoll imports this package first.
if os.name != "posix" or sys.maxsize < 2**32 or sys.byteorder != "little":
    raise ImportError("numbacoll needs a 64-bit, little-endian Linux; on Windows, use WSL 2")

if TYPE_CHECKING:
    from .service import Tracker

__all__ = ["Tracker"]


def __getattr__(name: str) -> Any:
    """Import the server on first use.

    It needs asyncio, which every program that uses Numba would otherwise import through us.
    """
    if name != "Tracker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .service import Tracker

    return Tracker
