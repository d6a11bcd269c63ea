"""Users' scalar functions: checked, given weak literals, and typed by Numba."""

import dis
import functools
import inspect
import re
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from . import dtypes
from .dtypes import DType


def _weak(value: Any) -> Any:
    """A number that does not drag float32 arithmetic up to float64.

    Numba promotes float32 with int16 to float32, and int16 with any integer to 64 bits.
    """
    if type(value) is float:
        with np.errstate(over="ignore"):
            return np.float32(value)
    if type(value) is complex:
        return np.complex64(value)
    return np.int16(value) if type(value) is int and -(2**15) <= value < 2**15 else value


def _with_listed_integers(code: types.CodeType) -> types.CodeType:
    """From Python 3.14, a small integer is part of its instruction, and not among the constants."""
    instructions, constants = bytearray(code.co_code), list(code.co_consts)
    places: dict[int, int] = {}
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_SMALL_INT":
            place = places.setdefault(step.argval, len(constants) + len(places))
            instructions[step.offset : step.offset + 2] = dis.opmap["LOAD_CONST"], place
    return code.replace(co_code=bytes(instructions), co_consts=(*constants, *places))


def _weakened_code(code: types.CodeType) -> types.CodeType:
    code = _with_listed_integers(code)
    constants = (_weakened_code(c) if isinstance(c, types.CodeType) else _weak(c) for c in code.co_consts)
    return code.replace(co_consts=tuple(constants))


def _copy(function: Any, single: bool) -> Any:
    """A private copy to compile; for single precision, with its literals and constants weakened."""
    code, names, cells = function.__code__, function.__globals__, function.__closure__
    if single:
        code = _weakened_code(code)
        names = names | {name: _weak(names[name]) for name in code.co_names if name in names}
        cells = cells and tuple(types.CellType(_weak(cell.cell_contents)) for cell in cells)
    return types.FunctionType(code, names, function.__name__, None, cells)


def _explain(function: Any, values: tuple[DType, ...], error: Exception) -> str:
    """Numba's page of diagnostics, cut to the cause and the user's line."""
    code = function.__code__
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    cause = lines[0] if lines else type(error).__name__
    if call := re.search(r">>> (.*)", text):
        cause = f"no implementation of {call[1]}"
    line = getattr(getattr(error, "loc", None), "line", None) or code.co_firstlineno
    return (
        f"cannot compile {function.__name__}({', '.join(d.name for d in values)}) "
        f"at {code.co_filename}, line {line}: {cause[:200]}"
    )


class UserFunction:
    def __init__(self, function: Callable[..., Any], arities: range) -> None:
        function = getattr(function, "py_func", function)
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"expected a Python function, not {type(function).__name__}")
        code = function.__code__
        self.arity = code.co_argcount
        variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        if self.arity not in arities or variadic or code.co_kwonlyargcount:
            wanted = str(arities[0]) if len(arities) == 1 else f"{arities[0]} to {arities[-1]}"
            raise TypeError(f"{function.__name__} must take {wanted} plain positional arguments")
        self.function = function
        self._typed: dict[Any, tuple[Callable[..., Any], DType]] = {}
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code stays behind. The copy has no importable name, so it travels by value."""
        return type(self), (_copy(self.function, single=False),)

    @staticmethod
    def value_dtype(dtype: DType) -> DType:
        """The type in which the function sees an operand."""
        if dtype.kind in "iu":
            return dtypes.UINT64 if dtype == dtypes.UINT64 else dtypes.INT64
        return dtypes.widened(dtype)

    def specialise(self, values: tuple[DType, ...], precision: DType) -> tuple[Callable[..., Any], DType]:
        """The function to put in a kernel, and the dtype that it returns."""
        single = dtypes.widened(precision) in (dtypes.FLOAT32, dtypes.COMPLEX64)
        if (values, single) not in self._typed:
            self._typed[values, single] = self._type(_copy(self.function, single), values)
        return self._typed[values, single]

    def _type(self, function: Any, values: tuple[DType, ...]) -> tuple[Callable[..., Any], DType]:
        import numba
        from numba.np.numpy_support import as_dtype

        from ..jit.compiler import KERNEL_OPTIONS
        from .elements import inlined

        try:
            with warnings.catch_warnings(action="ignore"):
                signature = tuple(map(numba.from_dtype, values))
                compiled = numba.njit([signature], **KERNEL_OPTIONS)(function)
        except Exception as error:
            raise TypeError(_explain(function, values, error)) from None
        returned = numba.types.unliteral(compiled.nopython_signatures[0].return_type)
        if not isinstance(returned, numba.types.Number | numba.types.Boolean):
            code = function.__code__
            raise TypeError(
                f"{function.__name__} at {code.co_filename}, line {code.co_firstlineno} "
                f"must return one number, not {returned}"
            )
        return inlined(function), as_dtype(returned)
