"""The kinds of function that compiled code can call, each declared by a decorator and its annotations.

Arguments and results are integers, bools and structs. An exception passes through compiled code as
it would through Python: a callback or a C API call sets it, and every compiled caller then returns.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic

from . import (
    checks,  # noqa: F401  (it defines symbols that compiled code may name)
    keys,
    linker,
)
from .declarations import Declaration, External, Inlined, InPython, P, R, Separate
from .structs import PyObject, Struct

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_METH_FASTCALL = 0x80


class inline(Inlined[P, R]):
    """A small function, of which each compiled caller gets a copy."""


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Function(Struct, Generic[P, R]):
    """A compiled function as the value of a field. `code_of` gives its address, and loads it on first use."""

    code: int
    declaration: PyObject

    if not TYPE_CHECKING:

        def __class_getitem__(cls, signature):
            return cls


class compiled(Separate[P, R]):
    """A function that is compiled, cached and loaded on its own, when it is first called.

    So a cold start compiles only what the program uses.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__(function)
        self._slot = ctypes.c_int64()
        linker.keep_for_ever(self._slot)
        linker.define(f"{self.name}.slot", ctypes.addressof(self._slot))
        linker.define(f"{self.name}.load", linker.keep_for_ever(self.load))

    def load(self) -> int:
        """Give the address of its machine code."""

        def build(symbol: str) -> bytes:
            from .compiler import compile_declared

            return compile_declared(self, symbol)

        if not self._slot.value:
            self._slot.value = linker.load(keys.key_of(self), build, self.name.removeprefix("numbacoll."))
        return self._slot.value

    @functools.cached_property
    def pointer(self) -> Function[P, R]:
        linker.keep_for_ever(pointer := Function[P, R].new())
        pointer.declaration = PyObject(id(self))
        return pointer

    @functools.cached_property
    def _from_python(self) -> Any:
        return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (1 + len(self.parameters)))(self.load())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call it from Python, which takes a few microseconds. It starts with the GIL held."""
        result = self._from_python(*(a.address if isinstance(a, Struct) else a for a in args), **kwargs)
        return self.result and self.result.kind(result)  # type: ignore[return-value]

    @functools.cached_property
    def _method(self) -> _MethodDef:
        method = _MethodDef(self.function.__name__.encode(), self.load(), _METH_FASTCALL, None)
        linker.keep_for_ever(method)
        return method

    def builtin(self, owner: object) -> Callable[..., Any]:
        """Wrap it as a Python builtin, which takes nanoseconds to call.

        It receives `owner`, the array of the arguments, and their count, and gives a new reference.
        """
        return _new_builtin(ctypes.addressof(self._method), owner, None)


_preloaded: list[compiled[..., Any]] = []


def preloaded(function: compiled[P, R]) -> compiled[P, R]:
    """Marks one that nearly every program needs, for `preload`."""
    _preloaded.append(function)
    return function


def preload(backwards: bool) -> None:
    """Load the functions that nearly every program needs.

    With a cold cache, processes that start at opposite ends share the compiling.
    """
    for function in _preloaded[:: -1 if backwards else 1]:
        function.load()


def load_with_callees(*functions: compiled[..., Any]) -> None:
    """Load these, and all that they name, which would otherwise wait until a rare path needs it."""
    found: list[Declaration[..., Any]] = list(functions)
    for declaration in found:
        named = keys.named_by(declaration).values()
        found += {x for x in named if isinstance(x, compiled | inline) and x not in found}
        if isinstance(declaration, compiled):
            declaration.load()


class callback(InPython[P, R]):
    """A Python function that compiled code calls, with or without the GIL.

    What is annotated as neither a number nor a struct is a `PyObject` to the compiled caller, who
    owns a result of that kind.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__(function)
        is_plain = set(function.__annotations__.values()) <= {
            Any,
            int,
            None,
        }  # converting costs a microsecond
        linker.define(self.name, linker.keep_for_ever(function if is_plain else self._from_compiled))

    def _from_compiled(self, *args: Any) -> Any:
        result = self.function(  # type: ignore[call-arg]
            *[arg if m.kind is PyObject else m.kind(arg) for m, arg in zip(self.parameters, args)]
        )
        return result.address if isinstance(result, Struct) else result

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


@callback
def _load(function: Function[..., Any]) -> int:
    function.code = function.declaration.value.load()
    return function.code


@inline
def code_of(function: Function[..., Any]) -> int:
    return function.code if function.code else _load(function)


def external(symbol: str, failure: int | None = None) -> Callable[[Callable[P, R]], External[P, R]]:
    """Declare a C function of this process. If it returns `failure`, it has set a Python exception."""
    return lambda function: External(function, symbol, failure)


def constant(symbol: str, value: object) -> PyObject:
    """Declare a Python object that compiled code can name."""
    reference = PyObject(linker.keep_for_ever(value))
    vars(reference)["symbol"] = f"numbacoll.constant.{symbol}"
    linker.define(vars(reference)["symbol"], reference.address)
    return reference


def text(value: str) -> PyObject:
    return constant(repr(value), sys.intern(value))
