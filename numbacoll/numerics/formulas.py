"""`Formula`: what one kernel computes for one element. Describing one needs no compiler."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import dtypes
from .dtypes import FLOAT32, FLOAT64, INT64, UINT64, DType

Tree = int | tuple["Tree", "Tree"]  # the index of an input, or two trees to combine


class Fold(NamedTuple):
    """How a function of two values combines many inputs. Any other inputs follow the tree's leaves."""

    tree: Tree
    partial: DType  # what each step's result is rounded to, as if it were stored
    divides: bool  # by the next input
    updates: bool  # the next three inputs are x, a and b, and the result is `a*x + b*total`


class Formula(NamedTuple):
    function: str | Callable[..., Any]  # a name in `scalar`, or a user's prepared function
    inputs: tuple[DType | None, ...]  # as stored; None is the element's C-order index
    values: tuple[DType, ...]  # as the function receives them
    output: DType
    via: DType | None = None  # the result is rounded to this before it is cast to `output`
    fold: Fold | None = None

    @property
    def captured_words(self) -> int:
        """Count the words of its last input, if that holds what a user's function captures."""
        last = self.values[-1]
        return last.itemsize // 8 if last.type is np.void else 0


def identity(dtype: DType) -> Formula:
    """Give the formula of a copy, bit for bit."""
    bits = dtype if dtype.itemsize > 8 else dtypes.named(f"uint{8 * dtype.itemsize}")
    return Formula("identity", (bits,), (bits,), bits)


def cast(source: DType, target: DType) -> Formula:
    return (
        identity(source)
        if source == target
        else Formula("identity", (source,), (dtypes.widened(source),), target)
    )


def scale_dtype(x: DType, y: DType) -> DType:
    """Give the dtype that a scaled form computes in."""
    if "c" in (x.kind, y.kind) or x.kind == "b":
        raise TypeError(f"the scaled forms take integers and real floats, not {x} with {y}")
    if x.kind in "iu":
        if dtypes.kind(y) == "f":
            raise TypeError(f"x is {x} and y is {y}: the result keeps x's dtype, so y must be an integer too")
        return INT64
    return FLOAT64 if FLOAT64 in (x, y) else FLOAT32


def scaled(form: str, x: DType, y: DType, a: DType, b: DType, out: DType) -> Formula:
    work = scale_dtype(x, y)
    return Formula(form, (x, y, a, b), (work,) * 4, out)


def stochastic(formula: Formula, seed: DType) -> Formula:
    """Make a scaled form that also takes a seed and the index, and rounds to its half output by chance."""
    return Formula(
        f"{formula.function}:{formula.output.name}",
        (*formula.inputs, seed, None),
        (*formula.values, UINT64, UINT64),
        formula.output,
    )


def floor_divide(x: DType, y: DType, result: DType, out: DType) -> Formula:
    work = dtypes.widened(result)
    name = "floor_divide_" + ("half" if work != result else "short" if work.itemsize < 4 else work.name)
    return Formula(name, (x, y), (work, work), out, None if out == result else result)


def explain(function: Any, values: Sequence[DType], error: Exception) -> str:
    """Cut Numba's page of diagnostics to the cause and the user's line."""
    function = vars(function).get("users", function)
    code = function.__code__
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    cause = lines[0] if lines else type(error).__name__
    if own := re.search(r"numbacoll: (.*)", text):
        cause = own[1]
    elif call := re.search(r">>> (.*)", text):
        cause = f"no implementation of {call[1]}"
    line = getattr(getattr(error, "loc", None), "line", None) or code.co_firstlineno
    return (
        f"cannot compile {function.__name__}({', '.join(d.name for d in values if d.type is not np.void)}) "
        f"at {code.co_filename}, line {line}: {cause[:200]}"
    )
