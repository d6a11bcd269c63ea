"""Sleeping on a futex without missing a wake-up.

A sleeper reads the bell, counts itself in, and only then checks its condition for the last time. A waker
makes the condition true, and only then looks for sleepers. All four steps are sequentially consistent,
so one of the two sees the other.
"""

from ...jit.functions import inline
from ...jit.intrinsics import atomic_add, atomic_load
from ...system.linux import futex_wake
from .layout import Bell


@inline
def get_drowsy(bell: Bell) -> int:
    """Gives what to pass to `futex_wait`."""
    rung = atomic_load(bell.rung)
    atomic_add(bell.sleepers, 1)
    return rung


@inline
def get_up(bell: Bell) -> None:
    atomic_add(bell.sleepers, -1)


@inline
def ring(bell: Bell) -> None:
    if atomic_load(bell.sleepers):
        atomic_add(bell.rung, 1)
        futex_wake(bell.rung)
