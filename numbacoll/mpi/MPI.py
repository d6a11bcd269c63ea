"""mpi4py's module `MPI`. Importing it joins the job, unless `mpi4py.rc.initialize` is false."""

# ruff: noqa: F401

import operator as _operator
import sys as _sys
from typing import Any as _Any

from . import communicators as _communicators
from . import datatypes as _datatypes
from . import environment as _environment
from . import exceptions as _exceptions
from . import handles as _handles
from .communicators import Cartcomm, Comm, Distgraphcomm, Graphcomm, Intercomm, Intracomm, Topocomm
from .constants import *  # noqa: F403
from .environment import (
    Alloc_mem,
    Attach_buffer,
    Detach_buffer,
    Finalize,
    Free_mem,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Pcontrol,
    Query_thread,
    Wtick,
    Wtime,
    get_vendor,
)
from .exceptions import Get_error_class, Get_error_string
from .groups import Group
from .info import Errhandler, Info
from .left_out import FUNCTIONS as _LEFT_OUT
from .left_out import File, Session, Win
from .memory import Get_address, buffer
from .messages import Message
from .ops import Op
from .pickling import Pickle, pickle
from .requests import Grequest, Prequest, Request
from .status import Status
from .topologies import Compute_dims

Exception, memory, Aint_add, Aint_diff = _exceptions.MPIError, buffer, _operator.add, _operator.sub
globals().update(_handles.predefined | _LEFT_OUT)

# `mpi4py.util`, `mpi4py.run` and other libraries ask for these.
_typedict = _typedict_c = _datatypes.BY_CODE
_set_abort_status, _comm_lock = _environment.set_abort_status, _communicators.lock_of
_commctx_intra = _commctx_inter = _communicators.private_of


def _typecode(datatype: _datatypes.Datatype) -> str | None:
    return datatype._state.code if datatype else None


def _typealign(datatype: _datatypes.Datatype) -> int | None:
    return datatype._state.alignment if _typecode(datatype) or (datatype and datatype._state.pair) else None


def __getattr__(name: str) -> _Any:
    """Stop a compiled extension that would read real handles out of our objects.

    As it is loaded, one that uses mpi4py's C API asks for `__pyx_capi__`, and one in Cython for `Datatype`.
    """
    if (
        name in ("Datatype", "__pyx_capi__")
        and _sys._getframe(1).f_code.co_name == "_call_with_frames_removed"
    ):
        _exceptions.refuse("mpi4py's C API, which this extension module imports,", _handles.C_HANDLES)
    if name == "Datatype":
        return _datatypes.Datatype
    if name == "__pyx_capi__":
        raise AttributeError(
            f"mpi4py's C API is not implemented: numbacoll's MPI has no {_handles.C_HANDLES}"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["Datatype", *(name for name in globals() if not name.startswith("_"))]  # noqa: F405


def __dir__() -> list[str]:
    return [*globals(), "Datatype"]


_environment.begin_unless_told_not_to()
