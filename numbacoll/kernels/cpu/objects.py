"""Python objects as compiled code sees them: C API calls, and the fields of NumPy's stable ABI."""

import numba
import numpy as np

from ...numerics.elements import inlined
from .machine import external, peek, stack_words, symbol

_HEAD = object.__basicsize__
TYPE = _HEAD - 8
DATA, NDIM, SHAPE, STRIDES, DESCR, FLAGS = (_HEAD + 8 * i for i in (0, 1, 2, 3, 5, 6))
DESCR_CODE, DESCR_ITEMSIZE = _HEAD + 8, _HEAD + 24  # the code holds kind, byte order and type number
WRITEABLE = 0x400

new_int = external("PyLong_FromLongLong")
as_word = external("PyLong_AsUnsignedLongLongMask")
as_float = external("PyFloat_AsDouble", numba.float64)
as_checked_word = external("PyLong_AsLongLongAndOverflow")
release_gil = external("PyEval_SaveThread")
take_gil = external("PyEval_RestoreThread")
int_type = symbol("PyLong_Type")
none = symbol("_Py_NoneStruct")

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inlined
def mix(state: int, word: int) -> int:
    product = np.uint64(state ^ word) * _GOLDEN
    product = (product ^ (product >> np.uint64(32))) * _GOLDEN
    return np.int64(product ^ (product >> np.uint64(29)))  # type: ignore[return-value]


@inlined
def _reach(array: int, sign: int) -> int:
    """The array's lowest address (sign -1) or its end (sign 1)."""
    reach = peek(array + DATA) + (sign > 0) * peek(peek(array + DESCR) + DESCR_ITEMSIZE)
    for axis in range(peek(array + NDIM) & 0xFF):
        extent = (peek(peek(array + SHAPE) + 8 * axis) - 1) * peek(peek(array + STRIDES) + 8 * axis)
        reach += extent * (extent * sign > 0)
    return reach


def fingerprint(array_type: int, args: int, count: int) -> int:
    """A 64-bit hash of all that a plan may depend on, but for where the arrays lie.

    It covers each argument's type; an array's dtype, shape, strides and writability; the distance
    between any two arrays that may overlap; and an int's class: 16 bits, 64 bits or more.
    """
    state = count
    overflow = stack_words()
    for i in range(count):
        item = peek(args + 8 * i)
        kind = peek(item + TYPE)
        state = mix(state, kind)
        if kind == int_type():
            value = as_checked_word((item, overflow))
            state = mix(state, (-32768 <= value < 32768) + 2 * (peek(overflow) & 3))
        elif kind == array_type:
            ndim = peek(item + NDIM) & 0xFF
            state = mix(
                mix(state, peek(peek(item + DESCR) + DESCR_CODE)), ndim | peek(item + FLAGS) & WRITEABLE
            )
            for axis in range(ndim):
                state = mix(
                    mix(state, peek(peek(item + SHAPE) + 8 * axis)), peek(peek(item + STRIDES) + 8 * axis)
                )
            low, high = _reach(item, -1), _reach(item, 1)
            for j in range(i):
                other = peek(args + 8 * j)
                if peek(other + TYPE) == array_type and low < _reach(other, 1) and _reach(other, -1) < high:
                    state = mix(mix(state, ~j), peek(item + DATA) - peek(other + DATA))
    return new_int((state,))
