"""The built-in elementwise calls: the scaled forms and floor division."""

import functools
from typing import Any

import numpy as np

from ..arrays import intake, scales
from ..kernels.jobs import Operand
from ..numerics import dtypes, formulas
from ..numerics.dtypes import DType
from ..numerics.formulas import Formula
from .operation import Operation, Typed, operand, weak_type


def _seed(seed: Any) -> Operand:
    if isinstance(seed, int | np.integer):
        return scales.wrapped(int(seed))
    array = None if seed is None else scales.one_element(seed, "seed")
    if array is None or array.dtype.kind not in "iu":
        raise TypeError("stochastic rounding needs seed=, an integer or a one-element integer array")
    return array


def _scaled(form: str, x: Any, y: Any, a: Any, b: Any, *seed: Any) -> Typed:
    first = (
        intake.view(x, "x") if weak_type(x) is None and not isinstance(x, np.generic) else np.asarray(x)[()]
    )
    dtypes.check(first.dtype, "x")
    if (weak := weak_type(y)) is None:
        second = operand(y, "y")
    else:  # as precise as the arithmetic, and no more
        second = scales.scale(
            y, "y", formulas.scale_dtype(first.dtype, first.dtype if weak is not complex else np.dtype(weak))
        )
    work = formulas.scale_dtype(first.dtype, second.dtype)
    inputs = [first, second, scales.scale(a, "a", work), scales.scale(b, "b", work), *map(_seed, seed)]

    def formula(out: DType) -> Formula:
        nearest = formulas.scaled(form, *(x.dtype for x in inputs[:4]), out)  # type: ignore[call-arg]
        if seed and not dtypes.is_half(out):
            raise TypeError(f"stochastic rounding is for float16 and bfloat16 results, not {out}")
        return formulas.stochastic(nearest, inputs[4].dtype) if seed else nearest

    whole = work.kind == "f" or all(isinstance(v, int | np.integer) or not np.isscalar(v) for v in (y, a, b))
    return Typed(inputs, 2, first.dtype, formula, whole)


def _scaled_operations(form: str) -> tuple[Any, Any]:
    typed = functools.partial(_scaled, form)
    nearest, stochastic = Operation("xyab", typed), Operation([*"xyab", "seed"], typed)

    def by_chance(x: Any, y: Any, a: Any, b: Any, out: Any, rounding: str, seed: Any) -> Any:
        if rounding != "stochastic":
            problem = "seed= is only for rounding='stochastic'" if rounding == "nearest" else None
            raise ValueError(problem or f"rounding must be 'nearest' or 'stochastic', not {rounding!r}")
        return stochastic.call(x, y, a, b, seed, out=x if out is None else out)

    return nearest.call, by_chance


_add, _add_by_chance = _scaled_operations("scaled_add")
_subtract, _subtract_by_chance = _scaled_operations("scaled_subtract")
_decay, _decay_by_chance = _scaled_operations("decay_add")


def scaled_add(
    x: Any, y: Any, *, a: Any = 1, b: Any = 1, out: Any = None, rounding: str = "nearest", seed: Any = None
) -> Any:
    """`a*x + b*y`, into `x` unless `out` is given. Scales are numbers or one-element arrays."""
    if rounding == "nearest" and seed is None:
        return _add(x, y, a, b, out=x if out is None else out)
    return _add_by_chance(x, y, a, b, out, rounding, seed)


def scaled_subtract(
    x: Any, y: Any, *, a: Any = 1, b: Any = 1, out: Any = None, rounding: str = "nearest", seed: Any = None
) -> Any:
    """`a*x - b*y`; see `scaled_add`."""
    if rounding == "nearest" and seed is None:
        return _subtract(x, y, a, b, out=x if out is None else out)
    return _subtract_by_chance(x, y, a, b, out, rounding, seed)


def decay_add(
    x: Any, y: Any, *, a: Any, b: Any, out: Any = None, rounding: str = "nearest", seed: Any = None
) -> Any:
    """`x - a*x + b*y`; see `scaled_add`."""
    if rounding == "nearest" and seed is None:
        return _decay(x, y, a, b, out=x if out is None else out)
    return _decay_by_chance(x, y, a, b, out, rounding, seed)


def _floor_divide(*operands: Any) -> Typed:
    weak = list(map(weak_type, operands))
    strong = {i: operand(x, "xy"[i]) for i, x in enumerate(operands) if weak[i] is None}
    result = dtypes.promote((x.dtype for x in strong.values()), filter(None, weak))
    if result.kind == "c":
        raise TypeError("floor_divide needs real numbers, not complex ones")
    result = np.dtype(np.int8) if result.kind == "b" else result
    with np.errstate(over="ignore"):  # an integer that does not fit raises, as in NumPy
        x, y = (strong[i] if i in strong else result.type(value) for i, value in enumerate(operands))
    fits = (
        result.kind == "i"
        and result.itemsize > 1
        and all(abs(v) < 2**15 for v, w in zip(operands, weak) if w)
    )
    formula = functools.partial(formulas.floor_divide, x.dtype, y.dtype, result)
    return Typed([x, y], 2, result, formula, not any(weak) or dtypes.kind(result) == "f" or fits)


_divide = Operation("xy", _floor_divide).call


def floor_divide(x: Any, y: Any, *, out: Any = None) -> Any:
    """`x // y` with NumPy's values, and without its warnings."""
    return _divide(x, y, out=out)
