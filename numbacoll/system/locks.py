"""A lock for compiled code, which threads may take with or without the GIL. Its word holds the owner."""

from typing import NoReturn

from ..errors import Busy
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import atomic_claim, atomic_load, atomic_release
from ..jit.structs import Atomic
from . import gil
from .linux import yield_core


@callback
def _held_by_this_thread() -> NoReturn:
    raise Busy("the communicator is in use by the code that this signal handler or finalizer has interrupted")


@inline
def try_acquire(lock: Atomic) -> bool:
    return atomic_claim(lock, gil.thread_number())


@inline
def acquire(lock: Atomic) -> None:
    """Wait for the lock, and meanwhile release the GIL, which the owner may need."""
    if try_acquire(lock):
        return
    if atomic_load(lock) == gil.thread_number():
        _held_by_this_thread()
    thread = gil.release_gil() if gil.thread_with_gil() == gil.this_thread() else 0
    while not try_acquire(lock):
        yield_core()
    if thread:
        gil.take_gil(thread)


@inline
def release(lock: Atomic) -> None:
    atomic_release(lock, 0)  # the next owner's claim acquires all that this one wrote


@compiled
def take(lock: Atomic, waits: bool) -> bool:
    """Take the lock for Python code, and tell whether that worked. Storing 0 releases it."""
    if waits:
        acquire(lock)
    return waits or try_acquire(lock)
