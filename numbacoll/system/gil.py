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
    """0 unless Python knows it."""


@external("PyThreadState_GetUnchecked" if sys.version_info >= (3, 13) else "_PyThreadState_UncheckedGet")
def thread_with_gil() -> int:
    """`this_thread()` if that has it, and otherwise anything else."""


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
    """The opposite, for a thread that may have the GIL or not."""
    state = ensure_gil()
    raised = fails(function, first, second, third)
    restore_gil(state)
    if raised:
        unwind()
