"""Releasing and taking Python's global interpreter lock from compiled code."""

import sys

from ..jit.functions import external, inline
from ..jit.intrinsics import fails, unwind
from ..jit.structs import Int32


@external("PyEval_SaveThread")
def release_gil() -> int: ...


@external("PyEval_RestoreThread")
def take_gil(thread: int) -> None: ...


@external("PyThread_get_thread_ident")
def thread_number() -> int: ...


@external("PyGILState_GetThisThreadState")
def this_thread() -> int:
    """Give this thread's state in Python, or 0 if it has none."""


@external("PyThreadState_GetUnchecked" if sys.version_info >= (3, 13) else "_PyThreadState_UncheckedGet")
def thread_with_gil() -> int:
    """Give `this_thread()` if it has the GIL, and otherwise anything else."""


@external("PyGILState_Ensure")
def ensure_gil() -> Int32: ...


@external("PyGILState_Release")
def restore_gil(state: Int32) -> None: ...


@inline
def without_gil(function: int, first: int, second: int = 0, third: int = 0) -> None:
    """Call the compiled function at that address, which ignores the arguments that it does not take."""
    thread = release_gil()
    raised = fails(function, first, second, third)
    take_gil(thread)
    if raised:
        unwind()


@inline
def with_gil(function: int, first: int, second: int = 0, third: int = 0) -> None:
    """Call a function with the GIL, from a thread that may have it or not."""
    state = ensure_gil()
    raised = fails(function, first, second, third)
    restore_gil(state)
    if raised:
        unwind()
