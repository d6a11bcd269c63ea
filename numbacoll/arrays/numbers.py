"""Python numbers in collectives. They travel with their type, and combine as they do in Python."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..numerics import ops

_WHOLE, _REAL = struct.Struct("<qqQ"), struct.Struct("<qdd")
_BOOL, _INT, _FLOAT, _COMPLEX = range(4)
SIZE = _WHOLE.size


def is_number(x: Any) -> bool:
    """NumPy's float64 and complex128 scalars are Python numbers too, so `sum([])` pairs with them."""
    return isinstance(x, (int, float, complex))


def pack(x: Any) -> bytes:
    if isinstance(x, float):
        return _REAL.pack(_FLOAT, x, 0)
    if isinstance(x, complex):
        return _REAL.pack(_COMPLEX, x.real, x.imag)
    return _WHOLE.pack(_BOOL if isinstance(x, bool) else _INT, x >> 64, x & (2**64 - 1))


def check(x: Any, label: str, op: ops.Op | None) -> None:
    if isinstance(x, int) and not -(2**63) <= x < 2**64:
        raise ValueError(f"{label} does not fit in 64 bits; allgather_object takes larger integers")
    if op is not None and not isinstance(x, int):
        ops.check(op, np.dtype(complex if isinstance(x, complex) else float))


def encode(values: Sequence[Any]) -> np.ndarray:
    return np.frombuffer(bytearray().join(map(pack, values)), np.uint8)


def decode(data: np.ndarray) -> list[Any]:
    values: list[Any] = []
    for (kind, high, low), (_, real, imag) in zip(
        _WHOLE.iter_unpack(data.data), _REAL.iter_unpack(data.data)
    ):
        if kind >= _FLOAT:
            values.append(real if kind == _FLOAT else complex(real, imag))
        else:
            values.append(high << 64 | low if kind == _INT else bool(low))
    return values


def _least(a: Any, b: Any) -> Any:
    return a if a < b or a != a or (a == b and math.copysign(1, a) <= math.copysign(1, b)) else b


def _greatest(a: Any, b: Any) -> Any:
    return a if a > b or a != a or (a == b and math.copysign(1, a) >= math.copysign(1, b)) else b


_FUNCTIONS: dict[Any, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": _least,
    "max": _greatest,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


def reduce(values: list[Any], op: ops.Op) -> Any:
    """The defined value of one number from each rank."""
    count, function = len(values), op if isinstance(op, ops.Reducer) else _FUNCTIONS[op]
    while len(values) > 1:
        values = [*map(function, values[::2], values[1::2]), *values[len(values) & ~1 :]]
    return values[0] / count if op == "avg" else +values[0] if op in ("sum", "prod") else values[0]


def like(given: Any, result: Any) -> Any:
    """A NumPy scalar comes back as one."""
    return np.result_type(given, result).type(result) if isinstance(given, np.generic) else result
