"""The rules of NumPy's ufuncs and of Python's operators in a user's function. NumPy chooses the dtypes."""

import contextlib
import operator
from typing import Any

import numpy as np

from . import dtypes, elementary, intrinsics, operators, scalar, terms, value_types
from .dtypes import FLOAT16, FLOAT64, INT64, UINT64, DType
from .terms import TRUTH, Term, chosen, computed, constant, converted, literal
from .value_types import Value, refuse

MOST_FACTORS = 8  # a whole power up to this one is multiplied out, as `pow` is 20 times slower
_LONGEST_FOLD = 1 << 12  # of an exponent or a shift, past which Python's own result could fill the memory

COMPARISONS: dict[Any, Any] = {
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
OF_OPERATORS: dict[Any, Any] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    operator.not_: np.logical_not,
    operator.abs: np.absolute,
    abs: np.absolute,
    pow: np.power,
    divmod: np.divmod,
    **{op: ufunc for ufunc, op in COMPARISONS.items()},
}
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_ON_INTEGERS = (*_BITWISE, np.left_shift, np.right_shift, np.invert, np.gcd, np.lcm)
_KEEPING_WHOLE = (
    *(np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.power),
    *(np.negative, np.positive, np.absolute, np.minimum, np.maximum),
)
_SELECTING = (np.minimum, np.maximum, np.fmin, np.fmax)

# For each kind of dtype, or each dtype, as it is held: what replaces Numba's code for a ufunc. A string
# names LLVM's instruction, and a tuple has one function for each result.
_FLOOR_DIVIDE = {
    "i": scalar.floor_divide_int64,
    "u": scalar.floor_divide_uint64,
    "float32": scalar.floor_divide_float32,
    "float64": scalar.floor_divide_float64,
}
_REMAINDER = {
    "i": operators.signed_remainder,
    "u": operators.unsigned_remainder,
    "f": operators.float_remainder,
}
_OWN: dict[Any, dict[str, Any]] = {
    np.add: {"b": "or_", "i": "add", "u": "add", "f": "fadd", "c": operator.add},
    np.subtract: {"i": "sub", "u": "sub", "f": "fsub", "c": operator.sub},
    np.multiply: {"b": "and_", "i": "mul", "u": "mul", "f": "fmul", "c": operator.mul},
    np.divide: {"f": "fdiv", "c": operators.complex_quotient},
    np.floor_divide: _FLOOR_DIVIDE,
    np.remainder: _REMAINDER,
    np.divmod: {kind: (function, _REMAINDER[kind[0]]) for kind, function in _FLOOR_DIVIDE.items()},
    np.fmod: {"i": operators.signed_fmod, "u": operators.unsigned_remainder, "f": intrinsics.fmod},
    np.power: {
        **dict.fromkeys("iu", operators.whole_power),
        **{"f": intrinsics.power, "c": operators.complex_power},
    },
    np.float_power: {"f": intrinsics.power, "c": operators.complex_power},
    np.reciprocal: dict.fromkeys("iu", operators.whole_reciprocal),
    np.left_shift: dict.fromkeys("iu", operators.shift_left),
    np.right_shift: {"i": operators.signed_shift_right, "u": operators.unsigned_shift_right},
    np.bitwise_and: dict.fromkeys("biu", "and_"),
    np.bitwise_or: dict.fromkeys("biu", "or_"),
    np.bitwise_xor: dict.fromkeys("biu", "xor"),
    np.bitwise_count: dict.fromkeys("iu", operators.bit_count),
    np.gcd: dict.fromkeys("iu", operators.gcd),
    np.lcm: dict.fromkeys("iu", operators.lcm),
    np.ldexp: {"f": operators.ldexp},
    np.invert: dict.fromkeys("biu", "not_"),
    np.negative: {"i": "neg", "u": "neg", "f": operator.neg},
    np.positive: dict.fromkeys("iufc", scalar.identity),
    np.absolute: {"b": scalar.identity, "u": scalar.identity, "i": abs, "f": abs, "c": abs},
    np.sign: {"u": bool},
    np.signbit: {"f": intrinsics.is_negative},
    np.heaviside: {"f": operators.heaviside},
    np.modf: {"f": (operators.fraction, intrinsics.trunc)},
    np.exp: {"float32": elementary.exp},
    np.tanh: {"float32": elementary.tanh},
    **{ufunc: dict.fromkeys("biu", scalar.identity) for ufunc in (np.floor, np.ceil, np.trunc)},
    **{ufunc: dict.fromkeys("iuf", op) for ufunc, op in COMPARISONS.items()},
}


def _loop_for(ufunc: np.ufunc, values: list[Value]) -> list[DType]:
    """Give the dtypes of the operands and results. bfloat16 takes the place of float16."""
    is_alone = all(value.is_weak for value in values)
    given = [v.python_type if v.is_weak and v.kind != "b" else dtypes.ranked(v.dtype) for v in values]
    if is_alone:
        shared = value_types.common(values)
        given = [shared.dtype if v.kind in "iu" and shared.kind in "iu" else v.dtype for v in values]
    try:
        loop = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
    except TypeError:
        loop = ()
    if not loop or not all(map(dtypes.is_numeric, loop)):
        raise refuse(f"NumPy has no {ufunc.__name__} of {' and '.join(map(str, values))}")
    half = dtypes.promote([value.dtype for value in values if dtypes.is_half(value.dtype)] or [FLOAT16])
    return [half if dtype == FLOAT16 else dtype for dtype in loop]


def _integers_compared(ufunc: np.ufunc, a: Term, b: Term) -> Term:
    """Compare two integers exactly, whatever their ranges."""
    op, numbers = COMPARISONS[ufunc], [x.type.literal or 0 for x in (a, b)]
    if not all(-(2**63) <= number < 2**64 for number in numbers):
        return constant(op(*numbers), TRUTH)
    a, b = (converted(x, Value(INT64)) if x.type.kind == "b" else x for x in (a, b))
    if a.type.held == b.type.held:
        return computed(TRUTH, op, a, b)
    signed, if_negative = (a, op(-1, 0)) if a.type.held == INT64 else (b, op(0, -1))
    unsigned = computed(TRUTH, op, a.retyped(Value(UINT64)), b.retyped(Value(UINT64)))
    return chosen(computed(TRUTH, operator.lt, signed, literal(0)), constant(if_negative, TRUTH), unsigned)


def _float_power(kind: Value, base: Term, exponent: Term, given: Value, general: Term) -> Term:
    """Take NumPy's short cuts for an exponent that is a Python number, and multiply small ones out."""
    if given.literal in range(MOST_FACTORS + 1):
        return computed(kind, operators.multiplied_out(int(given.literal.real)), base, exponent)
    if given.literal == 0.5:
        return computed(kind, np.sqrt, base)
    if given.is_weak and given.literal is None and kind.kind == "f":
        return computed(kind, operators.power_of_number, base, exponent)
    return general


def apply(ufunc: np.ufunc, *operands: Term) -> Any:
    """Give a ufunc's result, or the tuple of its results."""
    if ufunc in _ON_INTEGERS:
        operands = tuple(terms.as_integer(x) if x.type.is_whole else x for x in operands)
    values = [x.type for x in operands]
    if ufunc in COMPARISONS and all(value.kind in "biu" for value in values):
        return _integers_compared(ufunc, *operands)
    loop = _loop_for(ufunc, values)
    is_whole = ufunc in _KEEPING_WHOLE and value_types.stay_whole(values)
    kinds = [Value(dtype, is_whole=is_whole) for dtype in loop]
    if dtypes.is_half(loop[0]) and ufunc in (np.nextafter, np.spacing):
        raise refuse(f"{ufunc.__name__} takes no {loop[0]}, which is computed in float32")
    if ufunc is np.bitwise_and and loop[0] == UINT64:  # a negative mask is exact
        operands = tuple(x.retyped(kinds[0]) if x.type.kind == "i" else x for x in operands)
    inputs = list(map(terms.stored if ufunc in (*COMPARISONS, *_SELECTING) else converted, operands, kinds))
    if ufunc in COMPARISONS and dtypes.is_half(loop[0]) and any(value.is_weak for value in values):
        inputs = [terms.narrowed(x, loop[0]) for x in inputs]
    own, held = _OWN.get(ufunc, {}), kinds[0].held
    function = own.get(held.name) or own.get(held.kind) or ufunc
    if isinstance(function, tuple):
        return tuple(computed(kind, part, *inputs) for kind, part in zip(kinds[ufunc.nin :], function))
    if ufunc.nout > 1:
        raise refuse(f"there is no {ufunc.__name__}; use math.{ufunc.__name__}")
    result = computed(kinds[-1], function, *inputs)
    if ufunc is np.power and held.kind in "fc":
        return _float_power(kinds[-1], inputs[0], inputs[1], values[1], result)
    return terms.narrowed(result, loop[-1]) if ufunc is np.invert and loop[-1].kind == "u" else result


def folded(function: Any, operands: tuple[Term, ...]) -> Term | None:
    """Give what Python makes of literals, if that is a number."""
    numbers = [x.type.literal for x in operands]
    if None in numbers or (
        function in (operator.pow, pow, operator.lshift) and abs(numbers[1]) > _LONGEST_FOLD
    ):
        return None
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        if type(result := function(*numbers)) in (bool, int, float, complex):
            return literal(result)
    return None


def weakened(result: Any) -> Any:
    """Give a result as a Python number."""
    if isinstance(result, tuple):
        return tuple(map(weakened, result))
    dtype = dtypes.promote([result.type.held, FLOAT64]) if result.type.kind in "fc" else result.type.held
    return converted(result, Value(dtype)).retyped(Value(dtype, is_weak=True))


def _without_overflow(ufunc: np.ufunc, operands: tuple[Term, ...], result: Term) -> Term:
    """Raise where Python's own integer would need more than 64 bits, which the result in floats shows."""
    floats = [terms.cast(x, FLOAT64) for x in operands]
    if ufunc is np.left_shift:
        ufunc, floats[1] = np.multiply, apply(np.exp2, floats[1])
    error = apply(np.absolute, apply(np.subtract, apply(ufunc, *floats), terms.cast(result, FLOAT64)))
    return terms.unless(
        apply(np.greater, error, literal(2.0**62)), result, "a Python integer is out of bounds for 64 bits"
    )


def operate(op: Any, *operands: Term) -> Any:
    """Give the result of one of Python's operators. That of Python numbers is one too."""
    ufunc, values = OF_OPERATORS[op], [x.type for x in operands]
    if not all(value.is_weak for value in values):
        is_square = ufunc is np.power and values[0].kind == "b" and repr(values[1].literal) == "2"
        return apply(np.square, operands[0]) if is_square else apply(ufunc, *operands)
    if known := folded(op, operands):
        return known
    if ufunc not in _BITWISE:
        operands = tuple(terms.as_integer(x) if x.type.kind == "b" else x for x in operands)
    result = apply(ufunc, *operands)
    grows = (np.multiply, np.power, np.left_shift)
    if ufunc in (*grows, np.add, np.subtract, np.negative) and result.type.kind in "iu":
        result = (
            _without_overflow(ufunc, operands, result)
            if ufunc in grows or result.type.kind == "u"
            else result
        )
    return weakened(result)


def negative_power(base: Term, exponent: Term) -> Any:
    """Give `base ** -n`, which in Python is a float."""
    if base.type.is_weak and exponent.type.is_weak and exponent.type.literal is None:
        base = converted(base, Value(dtypes.promote([base.type.dtype, FLOAT64]), is_weak=True))
    return operate(operator.pow, base, exponent)
