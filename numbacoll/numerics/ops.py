"""Reduction ops: which dtypes each takes, and the formula that combines two values."""

import functools
import hashlib
import types
from collections.abc import Callable
from typing import Any

from . import dtypes
from .dtypes import DType
from .formulas import Formula
from .user_functions import UserFunction

# op -> dtype kind -> function in `scalar`
_FUNCTIONS = {
    "sum": {"b": "bit_or", "i": "add", "u": "add", "f": "add", "c": "add"},
    "prod": {"b": "bit_and", "i": "multiply", "u": "multiply", "f": "multiply", "c": "multiply"},
    "min": {"b": "bit_and", "i": "least", "u": "least", "f": "float_least"},
    "max": {"b": "bit_or", "i": "greatest", "u": "greatest", "f": "float_greatest"},
    "avg": {"f": "add", "c": "add"},
    "band": dict.fromkeys("biu", "bit_and"),
    "bor": dict.fromkeys("biu", "bit_or"),
    "bxor": dict.fromkeys("biu", "bit_xor"),
}
_NEEDS = {"min": "real numbers", "max": "real numbers", "avg": "floats or complex numbers"}


def _digest(code: types.CodeType, *captured: Any) -> str:
    constants = [_digest(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    constants = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
    return hashlib.sha256(code.co_code + repr((constants, code.co_names, captured)).encode()).hexdigest()[:8]


class Reducer(UserFunction):
    """A function of two scalars that serves as an `op`."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__(function, range(2, 3))
        numbers = [
            v for cell in self.function.__closure__ or () if isinstance(v := cell.cell_contents, int | float)
        ]
        self.label = f"{self.function.__name__} {_digest(self.function.__code__, *numbers)}"

    def __call__(self, a: Any, b: Any) -> Any:
        return self.function(a, b)

    def __str__(self) -> str:
        return self.label


def reducer(function: Callable[[Any, Any], Any]) -> Reducer:
    """Make a function of two scalars into an `op`, compiled into the same path as the built-in ones.

    Its first argument always stands for the lower ranks, so it need not commute.
    """
    return Reducer(function)


Op = str | Reducer


def check_name(op: Any) -> None:
    if not isinstance(op, Reducer) and not (isinstance(op, str) and op in _FUNCTIONS):
        raise (ValueError if isinstance(op, str) else TypeError)(
            f"op must be one of {', '.join(_FUNCTIONS)}, or a function decorated with @reducer; not {op!r}"
        )


def check(op: Op, dtype: DType) -> None:
    check_name(op)
    if isinstance(op, Reducer):
        combine(op, dtype, dtype, dtype)
    elif dtypes.kind(dtype) not in _FUNCTIONS[op]:
        raise TypeError(f"op {op!r} needs {_NEEDS.get(op, 'integers or bools')}, not {dtype}")


@functools.lru_cache(1024)
def combine(op: Op, left: DType, right: DType, out: DType, divide: bool = False) -> Formula:
    """`left op right`. With `divide`, a third operand holds the divisor, in `divisor_dtype`."""
    work = dtypes.widened(left)
    if isinstance(op, Reducer):
        values = (op.value_dtype(work),) * 2
        function, returned = op.specialise(values, work)
        if "biufc".index(returned.kind.replace("i", "u")) > "biufc".index(work.kind.replace("i", "u")) > 0:
            raise TypeError(f"reducer {op.function.__name__} returns {returned} for {left} operands")
        return Formula(function, (left, right), values, out)
    if divide:
        count = divisor_dtype(left)
        return Formula(
            "complex_mean" if work.kind == "c" else "mean", (left, right, count), (work, work, count), out
        )
    return Formula(_FUNCTIONS[op][dtypes.kind(work)], (left, right), (work, work), out)


def divisor_dtype(dtype: DType) -> DType:
    return dtypes.FLOAT64 if dtype in (dtypes.FLOAT64, dtypes.COMPLEX128) else dtypes.FLOAT32
