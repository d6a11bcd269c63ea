"""The built-in elementwise calls: the scaled forms and floor division."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import numpy as np

from ..buffers import scales
from ..numerics import dtypes, formulas
from ..numerics.dtypes import DType
from ..numerics.formulas import Formula
from .operation import FusedCall
from .typed import Input, Typed, strong, weak_type

X = TypeVar("X")
Out = TypeVar("Out")
Rounding = Literal["nearest", "stochastic"]

_NO_SEED = "stochastic rounding needs seed=, an integer or a one-element integer array"


def _seed(seed: Any) -> Input:
    if isinstance(seed, int | np.integer):
        return Input(dtypes.INT64, scales.wrapped)
    if not isinstance(seed, np.dtype) or seed.kind not in "iu":
        raise TypeError(_NO_SEED)
    return Input(seed)


def _scale(value: Any, label: str, work: DType) -> Input:
    if isinstance(value, np.dtype):
        scales.check_dtype(value, label, work)
        return Input(value)
    scales.converted(value, label, work)
    return Input(work, functools.partial(scales.converted, label=label, work=work))


def _scaled(form: str, x: Any, y: Any, a: Any, b: Any, *seed: Any) -> Typed:
    first = strong(x if weak_type(x) is None else np.asarray(x)[()], "x")
    if (weak := weak_type(y)) is None:
        second = strong(y, "y")
    else:  # as precise as the arithmetic, and no more
        second = _scale(
            y, "y", formulas.scale_dtype(first.dtype, np.dtype(weak) if weak is complex else first.dtype)
        )
    work = formulas.scale_dtype(first.dtype, second.dtype)
    inputs = [first, second, _scale(a, "a", work), _scale(b, "b", work), *map(_seed, seed)]

    def formula(out: DType) -> Formula:
        nearest = formulas.scaled(form, *(x.dtype for x in inputs[:4]), out)  # type: ignore[call-arg]
        if seed and not dtypes.is_half(out):
            raise TypeError(f"stochastic rounding is for float16 and bfloat16 results, not {out}")
        return formulas.stochastic(nearest, inputs[4].dtype) if seed else nearest

    return Typed(inputs, 2, first.dtype, formula, indexed=bool(seed))


def _by_chance(form: str) -> Callable[..., Any]:
    operation = FusedCall([*"xyab", "seed"], functools.partial(_scaled, form))

    def run(x: Any, y: Any, a: Any, b: Any, out: Any, rounding: str, seed: Any) -> Any:
        if rounding != "stochastic":
            problem = "seed= is only for rounding='stochastic'" if rounding == "nearest" else None
            raise ValueError(problem or f"rounding must be 'nearest' or 'stochastic', not {rounding!r}")
        if seed is None:
            raise TypeError(_NO_SEED)
        return operation.run(x if out is None else out, x, y, a, b, seed)

    return run


_FORMS = ("scaled_add", "scaled_subtract", "decay_add")
_add, _subtract, _decay = (FusedCall("xyab", functools.partial(_scaled, form)) for form in _FORMS)
_add_by_chance, _subtract_by_chance, _decay_by_chance = map(_by_chance, _FORMS)


@overload
def scaled_add(
    x: X, y: Any, *, a: Any = ..., b: Any = ..., out: None = None, rounding: Rounding = ..., seed: Any = ...
) -> X: ...
@overload
def scaled_add(
    x: Any, y: Any, *, a: Any = ..., b: Any = ..., out: Out, rounding: Rounding = ..., seed: Any = ...
) -> Out: ...
def scaled_add(
    x: Any,
    y: Any,
    *,
    a: Any = 1,
    b: Any = 1,
    out: Any = None,
    rounding: Rounding = "nearest",
    seed: Any = None,
) -> Any:
    """Compute `a*x + b*y` in one pass.

    Args:
        x, y: Arrays of integers or real floats, which broadcast.
        a, b: Numbers or one-element arrays. A new value never recompiles.
        out: Where the result goes, if not into `x`.
        rounding: "stochastic" rounds a float16 or bfloat16 result by chance.
        seed: For stochastic rounding, an integer such as the step's number.

    Returns:
        The array that was written.

    Raises:
        TypeError: If a dtype is not taken, or the result cannot be cast to the output's.
        ValueError: If the shapes do not broadcast, or the output cannot be written.

    Example:
        nc.scaled_add(weights, gradient, b=-rate)
    """
    if rounding == "nearest" and seed is None:
        return _add.run(x if out is None else out, x, y, a, b)
    return _add_by_chance(x, y, a, b, out, rounding, seed)


@overload
def scaled_subtract(
    x: X, y: Any, *, a: Any = ..., b: Any = ..., out: None = None, rounding: Rounding = ..., seed: Any = ...
) -> X: ...
@overload
def scaled_subtract(
    x: Any, y: Any, *, a: Any = ..., b: Any = ..., out: Out, rounding: Rounding = ..., seed: Any = ...
) -> Out: ...
def scaled_subtract(
    x: Any,
    y: Any,
    *,
    a: Any = 1,
    b: Any = 1,
    out: Any = None,
    rounding: Rounding = "nearest",
    seed: Any = None,
) -> Any:
    """Compute `a*x - b*y` in one pass.

    The arguments, result and errors are those of `scaled_add`.

    Example:
        nc.scaled_subtract(weights, gradient, b=rate)
    """
    if rounding == "nearest" and seed is None:
        return _subtract.run(x if out is None else out, x, y, a, b)
    return _subtract_by_chance(x, y, a, b, out, rounding, seed)


@overload
def decay_add(
    x: X, y: Any, *, a: Any, b: Any, out: None = None, rounding: Rounding = ..., seed: Any = ...
) -> X: ...
@overload
def decay_add(
    x: Any, y: Any, *, a: Any, b: Any, out: Out, rounding: Rounding = ..., seed: Any = ...
) -> Out: ...
def decay_add(
    x: Any, y: Any, *, a: Any, b: Any, out: Any = None, rounding: Rounding = "nearest", seed: Any = None
) -> Any:
    """Compute `x - a*x + b*y` in one pass.

    The arguments, result and errors are those of `scaled_add`.

    Example:
        nc.decay_add(weights, update, a=rate * decay, b=-rate)
    """
    if rounding == "nearest" and seed is None:
        return _decay.run(x if out is None else out, x, y, a, b)
    return _decay_by_chance(x, y, a, b, out, rounding, seed)


def _floor_divide(*operands: Any) -> Typed:
    weak = list(map(weak_type, operands))
    given = {i: strong(x, "xy"[i]) for i, x in enumerate(operands) if weak[i] is None}
    result = dtypes.promote((x.dtype for x in given.values()), filter(None, weak))
    if result.kind == "c":
        raise TypeError("floor_divide needs real numbers, not complex ones")
    result = np.dtype(np.int8) if result.kind == "b" else result
    # An integer that does not fit raises, as in NumPy.
    convert = (
        np.errstate(over="ignore")(lambda x: result.type(x)) if dtypes.kind(result) == "f" else result.type
    )
    x, y = (given.get(i, Input(result, convert)) for i in range(2))
    return Typed([x, y], 2, result, functools.partial(formulas.floor_divide, x.dtype, y.dtype, result))


_divide = FusedCall("xy", _floor_divide)


@overload
def floor_divide(x: Any, y: Any, *, out: None = None) -> Any: ...
@overload
def floor_divide(x: Any, y: Any, *, out: Out) -> Out: ...
def floor_divide(x: Any, y: Any, *, out: Any = None) -> Any:
    """Compute `x // y` with NumPy's values, and without its warnings.

    Args:
        x, y: Arrays or numbers, which broadcast.
        out: Where the result goes, if not into a new array.

    Returns:
        The array that was written.

    Raises:
        TypeError: If a dtype is not taken, or the result cannot be cast to the output's.
        ValueError: If the shapes do not broadcast, or the output cannot be written.

    Example:
        bins = nc.floor_divide(positions, width)
    """
    return _divide.run(out, x, y)
