"""Random expressions of Python's operators, and what NumPy gives for them under the manual's rules."""

import contextlib
import operator
import random
from typing import NamedTuple

import numpy as np

import numbacoll as nc
from numbacoll.numerics import dtypes

_SUMS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"}
ARITHMETIC = _SUMS | {"<<": "lshift", ">>": "rshift", "&": "and_", "|": "or_", "^": "xor"}
COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
BINARY = {sign: getattr(operator, name) for sign, name in (ARITHMETIC | COMPARISONS).items()}
UNARY = {"-": operator.neg, "+": operator.pos, "~": operator.invert, "abs": abs, "not ": np.logical_not}
INTEGERS = [0, 1, 2, 3, 10, -1, -7, 63, 64, 255, 100_001, 2**40 + 1, 2**63 + 1]
LITERALS = [*INTEGERS, True, 0.1, -2.5, 0.0, 1e30, 2j]
COUNT = 200


def values(rng, name):
    """Small ones and extremes alike."""
    dtype = dtypes.named(name)
    if dtype.kind == "b":
        return np.array([rng.random() < 0.5 for _ in range(COUNT)])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = [low, high, high - 1, *range(max(low, -3), 9), 63, 64, 65]
        return np.array([rng.choice([*pool, rng.randint(low, high)]) for _ in range(COUNT)], dtype)
    pool = [0.0, -0.0, 1.0, -1.0, 2.0, 0.1, *([] if dtype.kind == "c" else [np.inf, -np.inf, np.nan, 6e4])]
    parts = [
        [rng.choice(pool) if rng.random() < 0.4 else rng.gauss(0, 9) for _ in range(COUNT)] for _ in "ri"
    ]
    return (np.array(parts[0]) + 1j * np.array(parts[1]) if dtype.kind == "c" else np.array(parts[0])).astype(
        dtype
    )


class Unspecified(Exception):
    """NumPy raises, or the manual allows last places to differ where more would depend on them."""


class Term(NamedTuple):
    text: str
    value: object  # an array, or a Python number
    is_exact: bool = True


def _widened(x):
    if not isinstance(x, np.ndarray) or x.dtype == np.uint64:
        return x
    return x.astype(np.int64 if x.dtype.kind in "iu" else dtypes.widened(x.dtype))


def _kind(x):
    return np.asarray(x).dtype.kind


class Builder:
    def __init__(self, rng, operands):
        self.rng, self.operands, self.names = rng, operands, {}
        self.promoted = dtypes.promote(x.dtype for x in operands.values())
        self.single = dtypes.widened(self.promoted) in (np.float32, np.complex64)
        self.has_signed = any(x.dtype.kind == "i" for x in operands.values())

    def leaf(self):
        if self.rng.random() < 0.6:
            name = self.rng.choice(list(self.operands))
            return Term(name, _widened(self.operands[name]))
        value, name = self.rng.choice(LITERALS), f"K{len(self.names)}"
        self.names[name] = (None, value) if (in_tuple := self.rng.random() < 0.3) else value
        return Term(self.rng.choice([f"({value!r})", f"{name}[1]" if in_tuple else name]), value)

    def _beside(self, x, other):
        """An operand as the manual's rules have it."""
        if type(x) is int and abs(x) >= 2**15 and _kind(other) in "fc":
            return np.float64(x)
        if type(x) in (float, complex) and self.single and _kind(other) == "b":
            return np.result_type(np.float32, x).type(x)
        if [getattr(v, "dtype", bool) for v in (x, other)] == [np.int64, np.uint64] and not self.has_signed:
            if (x < 0).any():
                raise Unspecified
            return x.astype(np.uint64)
        return x

    def _binary(self, sign, a, b):
        if sign in ("<", "<=", ">", ">=") and "c" in (_kind(a.value), _kind(b.value)):
            raise Unspecified  # refused, as in Python
        if not isinstance(a.value, np.ndarray) and not isinstance(b.value, np.ndarray):
            if bool in (type(a.value), type(b.value)) or (sign in ("**", "<<") and abs(b.value) > 99):
                raise Unspecified
            value = BINARY[sign](a.value, b.value)
            if type(value) is int and not -(2**63) <= value < 2**64:
                raise Unspecified
        else:
            value = BINARY[sign](self._beside(a.value, b.value), self._beside(b.value, a.value))
        rounds = (sign == "**" and _kind(value) in "fc") or (sign in "*/" and _kind(value) == "c")
        return Term(f"({a.text} {sign} {b.text})", _widened(value), not rounds)

    def _choice(self, a, b):
        """`if`, `and` and `or`, between values of one dtype."""
        if not all(isinstance(x.value, np.ndarray) for x in (a, b)) or a.value.dtype != b.value.dtype:
            raise Unspecified
        form, first, second = self.rng.choice(
            [("{0} or {1}", a, b), ("{0} and {1}", b, a), ("{1} if {0} else {0}", b, a)]
        )
        return Term(
            f"({form.format(a.text, b.text)})", np.where(a.value.astype(bool), first.value, second.value)
        )

    def term(self, depth):
        if not depth:
            return self.leaf()
        a, b, chance = self.term(self.rng.randrange(depth)), self.term(depth - 1), self.rng.random()
        if not (a.is_exact and b.is_exact):
            raise Unspecified
        try:
            if chance < 0.8:
                return self._binary(self.rng.choice([*BINARY, *ARITHMETIC]), a, b)
            if chance < 0.87 or not isinstance(b.value, np.ndarray):
                return self._choice(a, b)
            sign = self.rng.choice(list(UNARY))
            return Term(f"({sign}({b.text}))", UNARY[sign](b.value), sign != "abs" or _kind(b.value) != "c")
        except (ArithmeticError, TypeError, ValueError):
            raise Unspecified from None

    def stored(self, value):
        kind, promoted = value.dtype.kind, dtypes.kind(self.promoted)
        if kind == "b" or (kind in "iu" and promoted == "b") or (kind == "f" and promoted in "biu"):
            return value.astype({"b": bool, "f": np.float64}.get(kind, np.int64))
        if kind == "c":
            return value.astype(dtypes.promote([self.promoted], [complex]))
        return value.astype(
            np.finfo(self.promoted).dtype if (kind, promoted) == ("f", "c") else self.promoted
        )


def _case(rng, operands):
    while True:
        builder = Builder(rng, operands)
        with contextlib.suppress(Unspecified), np.errstate(all="ignore"):
            term = builder.term(rng.randint(1, 3))
            if isinstance(term.value, np.ndarray):
                return term, builder.names, builder.stored(term.value)


def check(seed):
    rng = random.Random(seed)
    names = rng.choices([*dtypes.NAMES, "uint64", "int64", "float32"], k=2)
    x, y = values(rng, names[0]), values(rng, rng.choice(names))
    term, constants, expected = _case(rng, {"x": x, "y": y})
    text = f"seed {seed}: {term.text} of {x.dtype} and {y.dtype}, with {constants}"
    result = nc.elementwise(eval(f"lambda x, y: {term.text}", constants))(x, y)
    assert result.dtype == expected.dtype, text
    tolerance = 0 if term.is_exact else 1e-2 if result.itemsize == 2 else 1e-4
    result, expected = _widened(result), _widened(expected)
    with np.errstate(all="ignore"):
        right = (result == expected) | (np.isnan(result) & np.isnan(expected))
        if tolerance:
            right |= np.isclose(result, expected, tolerance) | ~(np.isfinite(result) | np.isfinite(expected))
    assert right.all(), f"{text}: {[(a[~right][0]) for a in (x, y, result, expected)]}"
