"""The tracker: it introduces the workers of a job to each other, and hands out their ranks."""

import os
import sys

# numbacoll imports this package first.
if os.name != "posix" or sys.maxsize < 2**32 or sys.byteorder != "little":
    raise ImportError("numbacoll needs a 64-bit, little-endian Linux; on Windows, use WSL 2")

from .service import Tracker

__all__ = ["Tracker"]
