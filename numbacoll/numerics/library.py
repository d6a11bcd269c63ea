"""The rules of the functions and methods, other than ufuncs, that a user's function may call on numbers."""

import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.np.numpy_support import as_dtype

from . import dtypes, operators, terms, ufuncs
from .dtypes import BOOL, COMPLEX128, FLOAT64
from .elements import inlined
from .terms import Term, cast, chosen, computed, converted, literal
from .ufuncs import apply, operate, weakened
from .value_types import Value, refuse

Rule = Callable[..., Any]


def _strong(x: Term) -> Term:
    """Give a number as NumPy's functions return it."""
    return converted(x, Value(x.type.dtype)) if x.type.is_weak or x.type.is_whole else x


def _where(condition: Term, x: Term, y: Term) -> Term:
    return _strong(chosen(condition, x, y))


def _clip(a: Term, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Term:
    result = _strong(a)
    for limit, ufunc, passes in ((a_min or min, np.maximum, np.less), (a_max or max, np.minimum, np.greater)):
        if limit and limit.type.is_weak and limit.type.kind in "iu" and a.type.kind in "iu":
            result = chosen(apply(passes, result, limit), limit, result)  # it may lie outside the dtype
        elif limit:
            result = apply(ufunc, result, limit)
    return result


def _round(a: Term, decimals: Term | None = None) -> Term:
    a = _strong(a)
    if decimals is None or decimals.type.literal == 0:
        return a if a.type.kind in "iu" else apply(np.rint, a)
    if a.type.kind in "bc":
        raise refuse(f"{a.type} cannot be rounded to decimals")
    decimals = terms.as_integer(decimals)
    scale = computed(Value(FLOAT64, is_weak=True), operators.power_of_ten, operate(abs, decimals))
    coarse = apply(np.multiply, apply(np.rint, apply(np.divide, a, scale)), scale)
    if a.type.kind in "iu":
        fine, coarse = a, cast(coarse, a.type.dtype)
    else:
        fine = apply(np.divide, apply(np.rint, apply(np.multiply, a, scale)), scale)
    return chosen(apply(np.less, decimals, literal(0)), coarse, fine)


def _to_whole(ufunc: np.ufunc, x: Term) -> Term:
    """Round as Python's functions do that give an integer."""
    if x.type.kind != "f":
        return terms.as_integer(x) if x.type.is_weak or x.type.kind in "bc" else x
    whole = apply(ufunc, x)
    return terms.as_integer(whole) if x.type.is_weak else converted(whole, Value(x.type.dtype, is_whole=True))


def _pythons_round(number: Term, ndigits: Term | None = None) -> Term:
    if ndigits is None:
        return _to_whole(np.rint, number)
    return weakened(_round(number, ndigits)) if number.type.is_weak else _round(number, ndigits)


def _extreme(beats: Any, *items: Any) -> Term:
    first, *rest = items[0] if len(items) == 1 else items
    return functools.reduce(lambda best, x: chosen(operate(beats, x, best), x, best), rest, first)


def _sum(items: tuple[Term, ...], start: Term | None = None) -> Term:
    return functools.reduce(functools.partial(operate, operator.add), items, start or literal(0))


def _part(name: str, x: Term) -> Term:
    if x.type.kind != "c":
        return x if name == "real" else terms.constant(0, Value(x.type.dtype, x.type.is_weak))
    kind = Value(np.finfo(x.type.dtype).dtype, x.type.is_weak)
    return Term(kind, lambda e: getattr(e.context.make_complex(e.builder, x.type.plain, e[x]), name))


def _complex(real: Term, imag: Term | None = None) -> Term:
    if imag is None:
        return weakened(cast(real, COMPLEX128))
    strong = [x.type.dtype for x in (real, imag) if not x.type.is_weak]
    kind = Value(dtypes.promote(strong, [complex])) if strong else Value(COMPLEX128, is_weak=True)
    return computed(kind, complex, *(cast(x, np.finfo(kind.dtype).dtype) for x in (real, imag)))


def _conjugate(x: Term) -> Term:
    return computed(x.type, np.conjugate, x) if x.type.kind == "c" else x


def _math(ufunc: np.ufunc, *operands: Term) -> Any:
    """Give a function of `math` as the ufunc of that meaning. Integers become float64, as in Python."""
    floats = [cast(x, FLOAT64) if x.type.kind in "biu" and not x.type.is_weak else x for x in operands]
    result = apply(ufunc, *(_strong(x) if x.type.is_whole else x for x in floats))
    return weakened(result) if all(x.type.is_weak for x in operands) else result


def _math_power(base: Term, exponent: Term) -> Any:
    return _math(np.power, converted(base, Value(FLOAT64, True)) if base.type.is_weak else base, exponent)


def _nan_to_num(x: Term, *, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Term:
    if x.type.kind == "c":
        raise refuse("nan_to_num takes no complex numbers here")
    if (result := _strong(x)).type.kind == "f":
        largest = float(np.nextafter(x.type.dtype.type(np.inf), x.type.dtype.type(0)))
        x = terms.narrowed(result, x.type.dtype)
        for is_such, given, default in (
            (apply(np.isnan, x), nan, 0.0),
            (apply(np.equal, x, literal(np.inf)), posinf, largest),
            (apply(np.equal, x, literal(-np.inf)), neginf, -largest),
        ):
            result = chosen(is_such, cast(given or literal(default), x.type.dtype), result)
    return result


def astype(given: Any) -> tuple[Rule, Any]:
    """Give the rule for `astype` with that argument, and the function for arrays."""
    dtype = dtype_named_by(given)

    def rule(x: Term) -> Term:
        if dtype is None:
            raise refuse("astype takes a dtype that is known when the function is compiled")
        return cast(x, dtype)

    return rule, inlined(lambda array: array.astype(dtype))


def _sample_of(given: Any) -> Any:
    if isinstance(given, tuple):
        return tuple(map(_sample_of, given))
    if not isinstance(given, Term):
        return np.ones((1,) * given.type.ndim, as_dtype(given.type.dtype))
    return given.type.python_type(1) if given.type.is_weak else np.ones(1, given.type.dtype)


def in_numpys_dtype(result: Any, function: Any, args: tuple[Any, ...]) -> Any:
    """Give the result of Numba's version of a NumPy function the dtype that NumPy's own gives for samples."""
    if not isinstance(result, Term):
        return result
    try:
        with warnings.catch_warnings(action="ignore"):
            dtype = np.asarray(function(*map(_sample_of, args))).dtype
    except Exception:  # the samples do not suit it, so Numba's dtype stands
        return result
    is_alike = dtypes.is_numeric(dtype) and dtypes.kind(dtype) == result.type.kind in "fc"
    return converted(result, Value(dtype)) if is_alike else result


def dtype_named_by(thing: Any) -> dtypes.DType | None:
    """Give the dtype that a scalar type of NumPy's or Numba's or a name stands for, if it is numeric."""
    is_numbas = type(thing).__module__.startswith("numba.") and hasattr(thing, "cast_python_value")
    name = str(thing) if is_numbas else thing
    try:
        dtype = dtypes.named(name) if isinstance(name, str) else np.dtype(name)
    except TypeError:
        return None
    return dtype if thing is not None and dtypes.is_numeric(dtype) else None


_MATH = {
    math.exp: np.exp,
    math.tanh: np.tanh,
    math.atan2: np.arctan2,
    math.hypot: np.hypot,
    math.copysign: np.copysign,
    math.fmod: np.fmod,
}
_OF_PYTHON: dict[Any, Rule] = {
    bool: lambda x: terms.truth_of(x).retyped(Value(BOOL, x.type.is_weak)),
    int: terms.as_integer,
    float: lambda x: weakened(cast(x, FLOAT64)),
    complex: _complex,
    round: _pythons_round,
    min: functools.partial(_extreme, operator.lt),
    max: functools.partial(_extreme, operator.gt),
    sum: _sum,
    math.floor: functools.partial(_to_whole, np.floor),
    math.ceil: functools.partial(_to_whole, np.ceil),
    math.trunc: functools.partial(_to_whole, np.trunc),
    math.pow: _math_power,
    math.ldexp: lambda x, i: _math(np.ldexp, x, terms.as_integer(i)),
    **{function: functools.partial(_math, ufunc) for function, ufunc in _MATH.items()},
}
_OF_NUMPY: dict[Any, Rule] = {
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.real: functools.partial(_part, "real"),
    np.imag: functools.partial(_part, "imag"),
    np.nan_to_num: _nan_to_num,
}
TAKING_TUPLES = (min, max, sum)
ATTRIBUTES = {"real": np.real, "imag": np.imag}
METHODS: dict[str, tuple[Rule, Any]] = {  # with the function for arrays
    "clip": (_clip, np.clip),
    "round": (_round, np.round),
    **dict.fromkeys(("conj", "conjugate"), (_conjugate, np.conjugate)),
}


def _folding(function: Any, rule: Rule, *operands: Any, **keywords: Any) -> Any:
    is_plain = not keywords and all(isinstance(x, Term) for x in operands)
    return (is_plain and ufuncs.folded(function, operands)) or rule(*operands, **keywords)


def _ufunc(ufunc: np.ufunc, *operands: Term) -> Any:
    if len(operands) != ufunc.nin:
        raise refuse(f"{ufunc.__name__} takes {ufunc.nin} operands here, and no out")
    return apply(ufunc, *operands)


def rule_for(function: Any) -> Rule | None:
    """Give the rule for calls of that function on numbers. None leaves them to Numba."""
    if (
        isinstance(ufunc := getattr(np, getattr(function, "__name__", ""), None), np.ufunc)
        and ufunc is function
    ):
        return functools.partial(_ufunc, ufunc)
    if function in ufuncs.OF_OPERATORS:
        return functools.partial(operate, function)
    if function in _OF_PYTHON:
        return functools.partial(_folding, function, _OF_PYTHON[function])
    is_scalar_type = hasattr(function, "cast_python_value") or np.generic in getattr(function, "__mro__", ())
    if is_scalar_type and (dtype := dtype_named_by(function)):
        return lambda x: cast(x, dtype)
    return _OF_NUMPY.get(function)
