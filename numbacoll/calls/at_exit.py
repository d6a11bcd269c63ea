"""What is left to do at exit. It is registered with the package, so users' later handlers run before it."""

import atexit
import ctypes
import os
import sys
import traceback
from collections.abc import Callable

endings: set[Callable[[], None]] = set()
_errors: list[BaseException] = []
stuck_gpus: set[int] = set()  # their work has failed, and may never end, so the exit does not wait for it

os.register_at_fork(after_in_child=_errors.clear)


def fail(error: BaseException) -> None:
    """Report an error that no call is left to raise, and make the process's exit status 1."""
    _errors.append(error)
    print("numbacoll:", *traceback.format_exception_only(error), end="", file=sys.stderr)


@atexit.register
def _end_all() -> None:
    for end in list(endings):
        end()
    if alarms := sys.modules.get("numbacoll.kernels.cuda.alarms"):  # or else no kernel has run on a GPU
        try:
            alarms.finish_all(stuck_gpus)
        except RuntimeError as error:
            fail(error)
    if _errors:
        # Python has chosen its status by now. C's handlers run after it has shut down and flushed all files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
