"""The exception that a user's function has raised in a kernel, which itself only says that there was one."""

import ctypes
import pickle
import threading

from ...jit import linker
from ...jit.structs import Int32, Struct

SYMBOL = "numbacoll.note_exception"
_last = threading.local()


class _Raised(Struct):
    """How Numba's record of a `raise` statement begins. The pickle was made by this process's compiler."""

    pickle: int
    size: Int32


@ctypes.CFUNCTYPE(None, ctypes.c_size_t)
def _note(address: int) -> None:
    kind, args, _ = pickle.loads(ctypes.string_at(_Raised(address).pickle, _Raised(address).size))
    _last.text = ": ".join([kind.__name__, *(arg for arg in args or () if isinstance(arg, str))])


linker.keep_for_ever(_note)
linker.define(SYMBOL, ctypes.cast(_note, ctypes.c_void_p).value or 0)


def last() -> str:
    """Describe this thread's last one."""
    return _last.text
