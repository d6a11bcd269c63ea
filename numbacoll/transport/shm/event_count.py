"""Sleeping on a futex without missing a wake-up.

A sleeper reads the epoch and counts itself in, and only then checks its condition for the last time. A waker
makes the condition true, and only then looks for sleepers. All four steps are sequentially consistent,
so one of the two sees the other.
"""

from ...jit.functions import inline
from ...jit.intrinsics import atomic_add, atomic_load
from ...system.linux import futex_wake
from .layout import EventCount


@inline
def prepare_wait(event: EventCount) -> int:
    """Count this thread in, and give the epoch to pass to `futex_wait`."""
    epoch = atomic_load(event.epoch)
    atomic_add(event.waiters, 1)
    return epoch


@inline
def finish_wait(event: EventCount) -> None:
    atomic_add(event.waiters, -1)


@inline
def notify(event: EventCount) -> None:
    if atomic_load(event.waiters):
        atomic_add(event.epoch, 1)
        futex_wake(event.epoch)
