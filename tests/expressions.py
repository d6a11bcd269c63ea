"""Random functions of operators, calls, casts, indexing and captured values, beside NumPy on the same text.

Intermediate values may be wider than NumPy's. So an element is compared unless one of NumPy's own
intermediate values has wrapped, or has been rounded to a half.
"""

import math
import random
import types
from typing import NamedTuple

import numpy as np

import numbacoll as nc
from numbacoll.numerics import dtypes

NAMES = [name for name in dtypes.NAMES if name != "bfloat16"]  # for which NumPy has no rules
COUNT = 120
INTEGERS = [0, 1, 2, 3, 10, -1, -7, 63, 64, 255, 1000, 100_001, 2**40 + 1, 2**63 + 1]
NUMBERS = [*INTEGERS, True, 0.1, 0.5, -2.5, 0.0, 1e30, 2j]
SCALARS = [np.float32(0.1), np.float16(3), np.float64(-0.7), np.int8(-5), np.uint8(200), np.int64(7)]

UFUNCS = sorted({f.__name__ for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature})
_EXACT = """absolute add bitwise_and bitwise_count bitwise_or bitwise_xor ceil conjugate copysign divide equal
fabs floor floor_divide fmax fmin fmod gcd greater greater_equal heaviside invert isfinite isinf isnan lcm
ldexp left_shift less less_equal logical_and logical_not logical_or logical_xor maximum minimum multiply
negative nextafter not_equal positive remainder right_shift rint sign signbit sqrt square subtract trunc
divmod modf"""
EXACT = _EXACT.split()
REFUSED = ["isnat", "frexp"]


def _call_of(name):
    ufunc = getattr(np, name)
    return f"np.{name}({', '.join(['{0}', '{1}'][: ufunc.nin])})" + "[1]" * (ufunc.nout == 2)


class Form(NamedTuple):
    text: str
    on_arrays: str = ""  # if NumPy cannot run the text itself
    is_arithmetic: bool = True  # so that it may be computed in a wider type
    is_exact: bool = True


OPERATORS = [
    *(Form(f"({{0}} {sign} {{1}})") for sign in ("+", "-", "*", "/", "//", "%", "<<", ">>", "&", "|", "^")),
    *(Form(f"({{0}} {sign} {{1}})", is_arithmetic=False) for sign in ("==", "!=", "<", "<=", ">", ">=")),
    *(Form(text) for text in ("(-{0})", "(+{0})", "(~{0})", "abs({0})", "divmod({0}, {1})[0]")),
    Form("({0} ** {1})", is_exact=False),
    Form("(not {0})", "np.logical_not({0})", False),
]
CALLS = [
    Form("np.where({0}, {1}, {2})", is_arithmetic=False),
    Form("({1} if {0} else {2})", "choose({0}, {1}, {2})", False),
    Form("({0} or {1})", "choose({0}, {0}, {1})", False),
    Form("max({0}, {1})", "choose({1} > {0}, {1}, {0})", False),
    Form("min({0}, {1})", "choose({1} < {0}, {1}, {0})", False),
    Form("np.clip({0}, {1}, {2})", is_arithmetic=False),
    Form("np.clip({0}, None, {1})", is_arithmetic=False),
    Form("np.round({0})"),
    Form("np.round({0}, decimals=1)"),
    Form("round({0}, -1)", "np.round({0}, -1)"),
    Form("round({0})", "whole(np.round, {0})"),
    Form("math.floor({0})", "whole(np.floor, {0})"),
    Form("math.ceil({0})", "whole(np.ceil, {0})"),
    Form("({0}).real"),
    Form("np.imag({0})"),
    Form("helper({0}, by={1})", "{0} * {1}"),
]
OF_UFUNCS = [
    Form(
        _call_of(name),
        is_arithmetic=not name.startswith(("less", "greater", "equal", "not_e")),
        is_exact=name in EXACT,
    )
    for name in UFUNCS
    if name not in REFUSED
]
CASTS = [
    *(Form(f"np.{name}({{0}})", f"cast({{0}}, np.{name})", False) for name in NAMES),
    *(
        Form(f"np.add({{0}}, 0).astype('{name}')", f"cast(np.add({{0}}, 0), np.{name})")
        for name in NAMES[1::4]
    ),
]
INDEXING = [
    Form(text, is_arithmetic=False)
    for text in (
        "TABLE[np.uint8({0} > 0)]",
        "TABLE[{0} % 5]",
        "GRID[{0} & 1, -np.int64({1} % 3)]",
        "TABLE[{0}]",
    )
]
KINDS = [OPERATORS, OPERATORS, CALLS, CALLS, OF_UFUNCS, OF_UFUNCS, CASTS, INDEXING]


class Unspecified(Exception):
    """NumPy's own result is undefined, or the manual lets ours differ."""


def _choose(condition, a, b):
    if not (isinstance(a, np.ndarray) or isinstance(b, np.ndarray)) or not isinstance(condition, np.ndarray):
        raise Unspecified
    return _where(condition, a, b)


def _where(condition, a, b):
    """NumPy's own wraps a Python integer that does not fit."""
    for number in (a, b):
        np.array(number, np.result_type(a, b))
    return np.where(condition, a, b)


def _whole(function, x):
    if not isinstance(x, np.ndarray) or x.dtype.kind in "bc":
        raise Unspecified
    return function(x)


def _cast(x, dtype):
    if np.iscomplexobj(x) and np.dtype(dtype).kind not in "bc":
        raise Unspecified
    if np.asarray(x).dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        x = np.ma.masked_where(~((np.float64(x) >= limits.min) & (np.float64(x) < limits.max)), x)
        return x.astype(dtype)
    return dtype(x)


ON_ARRAYS = {
    "np": types.SimpleNamespace(**vars(np) | {"where": _where}),
    **{"choose": _choose, "whole": _whole, "cast": _cast},
}


@nc.elementwise
def helper(x, by=2):
    return x * by


def values(rng, name, count=COUNT):
    """Small ones and extremes alike."""
    dtype = dtypes.named(name)
    if dtype.kind == "b":
        return np.array([rng.random() < 0.5 for _ in range(count)])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = [low, high, high - 1, *range(max(low, -3), 9), 63, 64, 65]
        return np.array([rng.choice([*pool, rng.randint(low, high)]) for _ in range(count)], dtype)
    pool = [0.0, -0.0, 1.0, -1.0, 2.5, 0.1, *([] if dtype.kind == "c" else [np.inf, -np.inf, np.nan, 6e4])]
    real, imaginary = (
        np.array([rng.choice(pool) if rng.random() < 0.4 else rng.gauss(0, 9) for _ in range(count)])
        for _ in "ri"
    )
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


class Node(NamedTuple):
    form: Form
    children: list

    def __str__(self):
        return self.form.text.format(*self.children)


class Value(NamedTuple):
    value: object
    is_known: object  # for each element, whether ours must be the same once it is stored
    is_narrow: object  # and whether it also is before that
    is_exact: bool = True


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


def _widened(x, dtype):
    is_numpys = isinstance(x, np.ndarray | np.generic)
    return x.astype(np.int64 if dtype.kind in "iu" else np.float32) if is_numpys else x


def evaluate(node, names):
    """It raises what NumPy does."""
    if isinstance(node, str):
        return Value(eval(node, names), True, True)
    form, children = node.form, [evaluate(child, names) for child in node.children]
    if not all(child.is_exact for child in children) or not any(np.ndim(c.value) for c in children):
        raise Unspecified
    text = (form.on_arrays or form.text).format(*"abc")

    def run(inputs):
        return eval(text, names | ON_ARRAYS | dict(zip("abc", inputs)))

    inputs = [child.value for child in children]
    value = run(inputs)
    if not isinstance(value, np.ndarray) or not dtypes.is_numeric(value.dtype):
        raise Unspecified
    known, value = ~np.ma.getmaskarray(value), np.ma.getdata(value)
    for child in children:
        known = known & child.is_known & child.is_narrow
    is_complex = any(map(np.iscomplexobj, inputs))
    narrow, is_exact = True, form.is_exact or value.dtype.kind in "biu"
    if form.is_arithmetic and (
        value.dtype == np.float16 or (value.dtype.kind in "iu" and value.itemsize < 8)
    ):
        changed = {"np.bitwise_count": 0, "np.ldexp": 1}.get(text.partition("(")[0], len(inputs))
        wide = np.ma.getdata(run([_widened(x, value.dtype) for x in inputs[:changed]] + inputs[changed:]))
        known, narrow = known & _same(wide.astype(value.dtype), value), _same(wide, value)
    return Value(value, known, narrow, is_exact and not (is_complex and form.is_arithmetic))


class Builder:
    def __init__(self, rng):
        self.rng, self.names = (
            rng,
            {"np": np, "math": math, "helper": helper, "settings": types.ModuleType("mine")},
        )
        self._changing = []
        self.names["TABLE"] = values(rng, rng.choice([n for n in NAMES if n != "float16"]), 5)
        self.names["GRID"] = values(rng, rng.choice(["int64", "float32", "uint8"]), 6).reshape(3, 2).T

    def leaf(self):
        if self.rng.random() < 0.6:
            return self.rng.choice("xy")
        number, name = self.rng.choice([*NUMBERS, *NUMBERS, *SCALARS]), f"K{len(self.names)}"
        text = self.rng.choice([f"({number!r})", f"{name}[1]", name, name, f"settings.{name}"])
        self.names[name] = (None, number) if "[" in text else number
        setattr(self.names["settings"], name, number)
        self._changing.append(name)
        return text

    def node(self, depth, form=None):
        if not depth:
            return self.leaf()
        form = form or self.rng.choice(self.rng.choice(KINDS))
        count = sum(f"{{{i}}}" in form.text for i in range(3))
        depths = [depth - 1, *(self.rng.randrange(depth) for _ in range(count - 1))]
        self.rng.shuffle(depths)
        return Node(form, [self.node(below) for below in depths])

    def change(self):
        """Give the captured numbers and arrays other values of the same types."""
        self.names["TABLE"] = self.names["TABLE"][::-1].copy()
        self.names["GRID"][...] = self.names["GRID"][::-1].copy()
        for name in self._changing:
            if type(number := self.names[name]) not in (tuple, bool):
                self.names[name] = number + 2
                setattr(self.names["settings"], name, number + 2)


def _is_off_limits(text, node, names):
    """Tell whether it has what the manual sets apart, or what NumPy leaves to the platform."""
    inputs = [evaluate(child, names).value for child in node.children]
    kinds = {np.asarray(x).dtype.kind for x in inputs}
    is_half = np.result_type(*inputs, np.float16) == np.float16
    return (
        (is_half and text.startswith(("np.nextafter", "np.spacing")))
        or (text.startswith("np.reciprocal") and kinds <= set("biu"))
        or (text.startswith(("np.round({0}, ", "round({0}, ")) and not kinds <= set("fiu"))
        or (text.startswith(("TABLE", "GRID")) and "b" in kinds)
        or (text.startswith(("np.clip", "np.sign(")) and kinds & set("bc"))
    )


def _check_limits(node, names):
    if isinstance(node, Node):
        for child in node.children:
            _check_limits(child, names)
        if _is_off_limits(node.form.text, node, names):
            raise Unspecified


def _expected(node, names):
    """Give NumPy's `Value`, or None if NumPy refuses the operands themselves."""
    try:
        _check_limits(node, names)
        return evaluate(node, names)
    except (TypeError, IndexError, ValueError, OverflowError) as error:
        is_first = all(isinstance(child, str) for child in node.children)
        if not is_first or isinstance(error, OverflowError) or node.form.on_arrays:
            raise Unspecified from None
        return None


def case(seed, form=None, names=None):
    """Give a function's text, what it captures, its operands, and the builder that can change the second."""
    rng = random.Random(seed)
    for _ in range(200):
        choices = names or rng.choices([*NAMES, "int64", "float32", "float32", "uint8", "float16"], k=2)
        x, y = values(rng, choices[0]), values(rng, rng.choice(choices))
        builder = Builder(rng)
        node = builder.node(1 if form else rng.randint(1, 3), form)
        try:
            with np.errstate(all="ignore"):
                expected = _expected(node, builder.names | {"x": x, "y": y})
        except Unspecified:
            continue
        if np.mean(expected.is_known) > 0.1 if expected else form or rng.random() < 0.2:
            return node, builder, x, y
    return None


def _compare(result, expected, text, x, y):
    value = expected.value
    assert result.dtype == value.dtype, f"{text}: {result.dtype}, not {value.dtype}"
    right = _same(result, value) | ~expected.is_known
    if not expected.is_exact:
        tolerance = 1e-2 if result.itemsize == 2 else 2e-4
        right |= np.isclose(result, value, tolerance, 1e-6) | ~(np.isfinite(result) | np.isfinite(value))
        if value.dtype.kind == "c":  # at the poles, and on the branch cuts
            right |= ~np.isfinite(value) | ~np.isfinite(result) | (x.imag == 0) | (x.real == 0)
    assert right.all(), f"{text}: {[(a[~right][0]) for a in (x, y, result, value)]}"


def check(seed, run=lambda function, x, y: function(x, y), form=None, names=None):
    if (found := case(seed, form, names)) is None:
        return
    node, builder, x, y = found
    function = nc.elementwise(eval(f"lambda x, y: {node}", builder.names))
    for _ in range(2):
        captured = {
            name: value for name, value in builder.names.items() if name.isupper() and name in str(node)
        }
        text = f"seed {seed}: {node} of {x.dtype} and {y.dtype}, with {captured}"
        with np.errstate(all="ignore"):
            try:
                expected = _expected(node, builder.names | {"x": x, "y": y})
            except Unspecified:
                return
            try:
                result = run(function, x, y)
            except (TypeError, RuntimeError) as error:
                may_raise = isinstance(error, RuntimeError) and not np.all(expected and expected.is_known)
                assert expected is None or may_raise, f"{text}: {error}"
            else:
                assert expected, f"{text}: NumPy refuses that"
                _compare(result, expected, text, x, y)
        builder.change()
