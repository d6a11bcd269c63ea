"""`Value`: the Numba type of a number in a user's function. It knows the dtype that NumPy would give it."""

from collections.abc import Iterable
from typing import Any

import numba
from numba import types
from numba.core.errors import TypingError
from numba.extending import models, register_model
from numba.np.numpy_support import as_dtype

from . import dtypes
from .dtypes import BOOL, COMPLEX128, FLOAT64, INT64, UINT64, DType

_OF_PYTHON = {BOOL: bool, INT64: int, UINT64: int, FLOAT64: float, COMPLEX128: complex}


class Value(types.Type):
    """It is held in a type that may be wider than its dtype.

    A **weak** one is a Python number, which takes the dtype of the arrays that it meets. If it can only be
    one of some `literals`, those are known. A **whole** one is a float from `round` or `math.floor`: it
    may be a NaN, as in NumPy, and yet serves as an integer, as in Python.
    """

    def __init__(
        self, dtype: DType, is_weak: bool = False, literals: Iterable[Any] = (), is_whole: bool = False
    ) -> None:
        by_text = dict(sorted({repr(literal): literal for literal in literals}.items()))
        self.dtype, self.is_weak, self.is_whole, self.literals = dtype, is_weak, is_whole, [*by_text.values()]
        self.kind = dtypes.kind(dtype)
        is_short_integer = self.kind in "iu" and dtype != UINT64
        self.held = FLOAT64 if is_whole else INT64 if is_short_integer else dtypes.widened(dtype)
        self.plain = numba.from_dtype(self.held)
        name = f"Python {_OF_PYTHON[dtype].__name__} ({dtype})" if is_weak else dtype.name
        super().__init__(" ".join(["whole"] * is_whole + [name, *by_text]))

    @property
    def literal(self) -> Any:
        """Its only possible value, or None."""
        return self.literals[0] if len(self.literals) == 1 else None

    @property
    def python_type(self) -> type:
        return _OF_PYTHON[self.dtype]

    def unify(self, context: Any, other: types.Type) -> "Value | None":
        return common([self, value_of(other)]) if is_number(other) else None


@register_model(Value)
class _Model(models.StructModel):
    """`is_strict` says that an integer stems from a Python one that NumPy would have refused as too large."""

    def __init__(self, manager: Any, value: Value) -> None:
        super().__init__(manager, value, [("number", value.plain), ("is_strict", types.boolean)])


def is_number(kind: types.Type) -> bool:
    return isinstance(kind, Value | types.Number | types.Boolean)


def value_of(kind: types.Type, is_strong: bool = False) -> Value:
    """Give the value that a number of Numba's stands for. The types of Python's numbers are weak ones."""
    if isinstance(kind, Value):
        return kind
    dtype = as_dtype(types.unliteral(kind))
    return Value(dtype, not is_strong and dtype != UINT64 and dtype in _OF_PYTHON)


def literal(number: complex) -> Value:
    is_unsigned = type(number) is int and number >= 2**63
    dtype = UINT64 if is_unsigned else next(d for d, kind in _OF_PYTHON.items() if kind is type(number))
    return Value(dtype, True, [number])


def common(values: list[Value]) -> Value:
    """Give the type that holds any of these, as `np.where` would choose it."""
    if all(value.is_weak for value in values):
        dtype = max((value.dtype for value in values), key=list(_OF_PYTHON).index)
        are_literals = all(value.literals for value in values)
        return Value(dtype, True, [n for value in values for n in value.literals if are_literals])
    strong = [value.dtype for value in values if not value.is_weak]
    dtype = dtypes.promote(strong, [value.python_type for value in values if value.is_weak])
    return Value(dtype, is_whole=stay_whole(values))


def stay_whole(values: list[Value]) -> bool:
    """Tell whether sums and products of these are whole floats."""
    return any(v.is_whole for v in values) and all(v.is_whole or v.kind in "biu" for v in values)


def refuse(reason: str) -> TypingError:
    return TypingError(f"numbacoll: {reason}")
