"""The parts of MPI that are left out. They can be named, and raise when they are used."""

from typing import Any

from .constants import ERR_FILE, ERR_SESSION, ERR_WIN
from .exceptions import leave_out, left_out
from .handles import C_HANDLES, MpiHandle


class Win(MpiHandle):
    _kind, _error_class = "WIN", ERR_WIN


class File(MpiHandle):
    _kind, _error_class = "FILE", ERR_FILE


class Session(MpiHandle):
    _kind, _error_class = "SESSION", ERR_SESSION


leave_out(
    Win, "one-sided calls", "Create Create_dynamic Allocate Create_keyval Free_keyval Create_errhandler"
)
leave_out(Win, "shared windows", "Allocate_shared")
leave_out(File, "MPI-IO", "Open Delete Create_errhandler Get_errhandler Set_errhandler")
leave_out(Session, "sessions", "Init Create_errhandler")
for _cls in (Win, File, Session):
    _cls._predefine(f"{_cls._kind}_NULL")

_NAMES = {
    C_HANDLES: "_addressof _handleof _sizeof Get_abi_version Get_abi_info Get_abi_fortran_info",
    "way to add processes": "Open_port Close_port Publish_name Unpublish_name Lookup_name",
    "MPI-IO": "Register_datarep",
    "calls of MPI 4": "Flush_buffer Iflush_buffer Get_hw_resource_info",
    "error codes of a program's own": "Add_error_class Add_error_code Add_error_string"
    " Remove_error_class Remove_error_code Remove_error_string",
}
FUNCTIONS: dict[str, Any] = {
    name: left_out(name, what) for what, own in _NAMES.items() for name in own.split()
}
