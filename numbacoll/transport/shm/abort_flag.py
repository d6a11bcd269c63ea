"""A rank that gives up a call says so before its caller can touch an array that others may be reading.

They ask after reading. With a fence on each side, a reader that has seen the caller's writes sees this too.
"""

from ...jit.functions import compiled, inline, preloaded
from ...jit.intrinsics import atomic_load, atomic_store, fence
from ..state import Transport


@preloaded
@compiled
def declare(transport: Transport) -> None:
    atomic_store(transport.segment.abandoned, 1)
    fence()


@inline
def is_declared(transport: Transport) -> bool:
    fence()
    return atomic_load(transport.segment.abandoned) != 0
