"""The start and the end of MPI in a process, and what a program may ask about it."""

import atexit
import os
import socket
import sys
import threading
import time
from typing import Any

from numbacoll_tracker.release import __version__

from .. import errors
from ..calls import at_exit
from .communicators import COMM_SELF, COMM_WORLD
from .constants import ERR_BUFFER, SUBVERSION, THREAD_MULTIPLE, THREAD_SINGLE, VERSION
from .contexts import runtime
from .exceptions import MPIError
from .handles import Attributed
from .info import INFO_NULL, Info
from .memory import buffer, memory_of

_LEVELS = ("single", "funneled", "serialized", "multiple")
_attached: list[Any] = []

Wtime = time.perf_counter


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    for comm, context in zip((COMM_WORLD, COMM_SELF), runtime.begin(required)):
        context.constant, context.name = comm._constant, f"MPI_{comm._constant}"
        comm._refer_to(context)
    atexit.register(_end_at_exit, os.getpid())
    return required


def Init() -> None:
    Init_thread()


def begin_unless_told_not_to() -> None:
    """Join the job as `MPI` is imported, as `mpi4py.rc` has it."""
    settings = getattr(sys.modules.get("mpi4py"), "rc", None)
    if getattr(settings, "initialize", True):
        level = _LEVELS.index(getattr(settings, "thread_level", "multiple"))
        Init_thread(level if getattr(settings, "threads", True) else THREAD_SINGLE)


def Finalize() -> None:
    """Wait for this rank's sends, and leave. It does not wait for the other ranks."""
    runtime.world()
    Attributed._release(COMM_SELF)
    runtime.end()


def _end_at_exit(pid: int) -> None:
    """Finalize, unless an exception ends the program; its communicators then tell the other ranks of that."""
    if runtime.is_finalized or os.getpid() != pid:
        return
    if runtime.abort_status:
        runtime.abort(runtime.abort_status, f"it exits with the status {runtime.abort_status}")
    if hasattr(sys, "ps1") or not hasattr(sys, "last_value"):
        try:
            Finalize()
        except errors.Busy:
            pass  # a daemon thread is still inside a call
        except MPIError as error:
            at_exit.fail(error)


def set_abort_status(status: int) -> None:
    runtime.abort_status = status


def Is_initialized() -> bool:
    return runtime.is_initialized


def Is_finalized() -> bool:
    return runtime.is_finalized


def Query_thread() -> int:
    return runtime.thread_level


def Is_thread_main() -> bool:
    return threading.get_ident() == runtime.main_thread


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    return f"numbacoll {__version__}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "numbacoll", tuple(map(int, __version__.split(".")[:3]))


def Get_processor_name() -> str:
    return socket.gethostname()


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Pcontrol(level: int) -> None:
    """Do nothing, as MPI does with no profiler."""


def Alloc_mem(size: int, info: Info = INFO_NULL) -> buffer:
    return buffer.allocate(size)


def Free_mem(mem: buffer) -> None:
    mem.release()


def Attach_buffer(buf: Any) -> None:
    """Note a buffer for `Detach_buffer` to give back. Buffered sends make their own copies."""
    memory_of(buf, True)
    _attached[:] = [buf]


def Detach_buffer() -> Any:
    if not _attached:
        raise MPIError(ERR_BUFFER, "no buffer is attached")
    return _attached.pop()
