"""Runs the engine's functions as plain Python, so that pdb, coverage and tracebacks see them.

Importing this module switches it on. Kernels and intrinsics stay machine code, so ranks that are interpreted
work with ranks that are not. An exception is Python's own, until `fails` keeps it as the one that is set.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from . import linker
from .declarations import Declaration, External, Inlined, Intrinsic
from .functions import callback, compiled
from .intrinsics import I1, I64, Special, pointer
from .structs import Array, Int32, Member, PyObject, Struct

_Objects = Array[PyObject]
_by_address: dict[int, compiled[..., Any]] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.error: BaseException | None = None  # the exception that is set
        self.stack: list[Struct] = []
        self.errno = Array[Int32].of_length(1)


_thread = _Thread()


def _word(value: Any) -> int:
    return value.address if isinstance(value, Struct) else ctypes.c_int64(value or 0).value


def _as(member: Member, value: Any) -> Any:
    """Convert an argument or a result. As in compiled code, an integer wraps, and a bool is one too."""
    if member.kind is float:
        return value
    return member.kind(_word(value)) if issubclass(member.kind, Struct) else _word(value)


def _new_reference(thing: object) -> PyObject:
    return PyObject(linker.keep_for_ever(thing))


# Functions with bodies


def _inline(declaration: Declaration[..., Any], *args: Any, **keywords: Any) -> Any:
    """Run it on its caller's stack."""
    result = declaration.function(*map(_as, declaration.parameters, args), **keywords)
    return declaration.result and _as(declaration.result, result)


def _separate(declaration: Declaration[..., Any], *args: Any, **keywords: Any) -> Any:
    depth = len(_thread.stack)
    try:
        return _inline(declaration, *args, **keywords)
    finally:
        del _thread.stack[depth:]


def _load(declaration: compiled[..., Any]) -> int:
    """Give a word that stands for its address."""
    _by_address[id(declaration)] = declaration
    return id(declaration)


def _builtin(declaration: compiled[..., Any], owner: object) -> Callable[..., Any]:
    def builtin(*args: Any) -> Any:
        array = _Objects.of_length(len(args))
        for i, arg in enumerate(args):
            array[i] = PyObject(id(arg))
        result = _separate(declaration, id(owner), array, len(args)).value
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(result))
        return result

    return builtin


def _callback(declaration: callback[..., Any], *args: Any, **keywords: Any) -> Any:
    """Wrap an uncompiled function so that it has an address.

    Python's own callers pass objects, and the engine's pass their addresses.
    """
    frame = sys._getframe(1)
    caller = Declaration.by_name.get(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")
    if not isinstance(caller, compiled | Inlined):
        return declaration.function(*args, **keywords)
    members = declaration.parameters
    result = declaration.function(
        *(x.value if m.kind is PyObject else m.kind(_word(x)) for m, x in zip(members, args))
    )
    member = declaration.result
    return member and (_new_reference(result) if member.kind is PyObject else _as(member, result))


# Machine code


@functools.cache
def _machine_code(emit: Callable[..., Any], count: int) -> Any:
    """Compile what `emit` writes as a C function of that many words."""

    def build(symbol: str) -> bytes:
        module = ir.Module()
        module.triple = llvm.get_process_triple()
        function = ir.Function(module, ir.FunctionType(I64, [I64] * count), symbol)
        b = ir.IRBuilder(function.append_basic_block())
        result = emit(b, *function.args)
        b.ret(result if getattr(result, "type", None) == I64 else I64(0))
        return linker.target_machine().emit_object(llvm.parse_assembly(str(module)))

    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + count))(linker.load(None, build, "intrinsic"))


def _intrinsic(declaration: Intrinsic[..., Any], *args: Any) -> int:
    return _machine_code(declaration.emit, len(args))(*map(_word, args))


def _emit_kernel_call(b: ir.IRBuilder, address: ir.Value, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(ir.LiteralStructType([I64, I1]), [I64] * len(args))
    return b.zext(b.extract_value(b.call(pointer(b, address, kind), args), 1), I64)


def _call_c(function: Any, args: Sequence[Any], failure: int) -> Any:
    """Call a function that may set an exception, which then stays set."""
    try:
        return function(*args)
    except BaseException as error:
        _thread.error = error
        return failure


@functools.cache
def _c_function(declaration: External[..., Any]) -> Any:
    kinds: list[Any] = [member and member.stored for member in (declaration.result, *declaration.parameters)]
    address = llvm.address_of_symbol(declaration.symbol)
    place = address or (declaration.symbol, ctypes.pythonapi)
    is_pythons = declaration.symbol.startswith(("Py", "_Py"))
    return (ctypes.PYFUNCTYPE(*kinds) if is_pythons else ctypes.CFUNCTYPE(*kinds, use_errno=True))(place)


def _fetch_exception(kind: int, value: int, traceback: int) -> None:
    error, _thread.error = _thread.error, None
    _Objects(kind)[0], _Objects(value)[0], _Objects(traceback)[0] = (
        PyObject(0),
        _new_reference(error),
        PyObject(0),
    )


def _errno() -> int:
    _thread.errno[0] = ctypes.get_errno()
    return _thread.errno.address


# The interpreter has the GIL, apart from calls of the C library. It keeps its own exception and errno.
_REPLACED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("PyEval_SaveThread", "PyEval_RestoreThread", "PyGILState_Ensure"), lambda *args: 0),
    **dict.fromkeys(("PyGILState_Release", "PyErr_NormalizeException"), lambda *args: 0),
    "PyErr_Occurred": lambda: 0 if _thread.error is None else id(type(_thread.error)),
    "PyErr_ExceptionMatches": lambda kind: isinstance(_thread.error, PyObject(kind).value),
    "PyErr_Clear": lambda: setattr(_thread, "error", None),
    "PyErr_Fetch": _fetch_exception,
    "PyErr_SetObject": lambda kind, error: setattr(_thread, "error", PyObject(error).value),
    "__errno_location": _errno,
}


def _external(declaration: External[..., Any], *args: Any) -> Any:
    members, result = declaration.parameters, declaration.result
    args += (declaration.function.__defaults__ or ())[len(args) - len(members) :][: len(members) - len(args)]
    words = [x if member.kind is float else _word(x) for member, x in zip(members, args)]
    function = _REPLACED.get(declaration.symbol) or _c_function(declaration)
    if declaration.failure is None:
        value = _call_c(function, words, 0 if result and issubclass(result.kind, Struct) else -1)
    else:
        value = function(*words)
    return result and _as(result, value)


# The functions that take arguments of any type


def _on_stack(struct: Any, count: int = 1) -> Struct:
    _thread.stack.append(struct.of_length(count) if issubclass(struct, Array) else struct.new())
    return _thread.stack[-1]


def _call_at(address: int, *args: Any) -> int:
    if address in _by_address:
        return _word(_separate(_by_address[address], *args))
    if _machine_code(_emit_kernel_call, 1 + len(args))(address, *map(_word, args)):
        raise RuntimeError("a kernel has raised")
    return 0


def _fails(address: int, *args: Any) -> bool:
    try:
        _call_at(address, *args)
    except BaseException as error:
        _thread.error = error
        return True
    return False


def _call_pointer(address: int, *args: Any) -> int:
    function = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * len(args))(address)
    return _call_c(function, list(map(_word, args)), -1)


def _take_error() -> BaseException:
    error, _thread.error = _thread.error, None
    assert error is not None
    return error


def _unwind() -> None:
    raise _take_error()


_SPECIALS: dict[str, Callable[..., Any]] = {
    "on_stack": _on_stack,
    "address_of": _load,
    "call_at": _call_at,
    "fails": _fails,
    "call_c": _call_pointer,
    "unwind": _unwind,
}

for _kind, _name, _method in (
    (Inlined, "__call__", _inline),
    (compiled, "__call__", _separate),
    (compiled, "load", _load),
    (compiled, "builtin", _builtin),
    (callback, "__call__", _callback),
    (Intrinsic, "__call__", _intrinsic),
    (External, "__call__", _external),
    (Special, "__call__", lambda special, *args: _SPECIALS[special.name](*args)),
):
    setattr(_kind, _name, _method)
