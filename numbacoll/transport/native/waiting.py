"""Waiting without the GIL: spin, then yield the core, then sleep on a futex."""

import platform
import time

import numba

from ...kernels.cpu.machine import atomic_add, atomic_load, external, peek, poke, relax, stack_words
from ...numerics.elements import inlined
from . import words as w

# Waking a sleeper cost about 50 us in a virtual machine; a chunk's work is shorter than this.
YIELD_NANOSECONDS = 300_000

_SYS_FUTEX = {"x86_64": 202, "ppc64le": 221, "s390x": 238}.get(platform.machine(), 98)
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_CLOCK = time.CLOCK_MONOTONIC

_clock_gettime = external("clock_gettime", numba.int32)
_syscall = external("syscall")
sched_yield = external("sched_yield", numba.int32)


@inlined
def now() -> int:
    moment = stack_words()
    _clock_gettime((_CLOCK, moment))
    return peek(moment) * 1_000_000_000 + peek(moment + 8)


@inlined
def sleep_on(bell: int, rung: int, nanoseconds: int) -> int:
    """Sleep unless the bell has rung since it read `rung`.

    The caller reads the bell, counts itself a sleeper, and only then checks its condition for the
    last time. The waker makes the condition true, and only then looks for sleepers. All four are
    sequentially consistent, so one of them sees the other.
    """
    timeout = stack_words()
    poke(timeout, 0)
    poke(timeout + 8, nanoseconds)
    return _syscall((_SYS_FUTEX, bell + w.BELL, _FUTEX_WAIT, rung & 0xFFFFFFFF, timeout))


@inlined
def ring(bell: int) -> int:
    if atomic_load(bell + w.SLEEPERS):
        atomic_add(bell + w.BELL, 1)
        _syscall((_SYS_FUTEX, bell + w.BELL, _FUTEX_WAKE, 0x7FFFFFFF, 0))
    return 0


@inlined
def await_epoch(context: int, flag: int, epoch: int) -> bool:
    """False if it is time to return to Python instead."""
    for _ in range(peek(context + w.SPINS)):
        if atomic_load(flag) >= epoch:
            return True
        relax()
    bell, began = peek(context + w.SEGMENT), now()
    while atomic_load(flag) < epoch:
        waited = now() - began
        if waited < YIELD_NANOSECONDS:
            sched_yield(())
        elif waited < w.PAUSE_NANOSECONDS:
            rung = atomic_load(bell + w.BELL)
            atomic_add(bell + w.SLEEPERS, 1)
            if atomic_load(flag) < epoch:
                sleep_on(bell, rung, w.PAUSE_NANOSECONDS - waited)
            atomic_add(bell + w.SLEEPERS, -1)
        else:
            return False
    return True
