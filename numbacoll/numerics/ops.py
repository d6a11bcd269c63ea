"""Reduction ops: which dtypes each takes, and the formula that combines two values."""

import hashlib
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from . import captures, dtypes, formulas
from .dtypes import DType
from .fingerprints import fingerprint
from .formulas import Fold, Formula, Tree
from .user_functions import UserFunction, Version, parameters_of

Name = Literal["sum", "prod", "min", "max", "avg", "band", "bor", "bxor"]


def _least(a: Any, b: Any) -> Any:
    return a if a < b or a != a or (a == b and math.copysign(1, a) <= math.copysign(1, b)) else b


def _greatest(a: Any, b: Any) -> Any:
    return a if a > b or a != a or (a == b and math.copysign(1, a) >= math.copysign(1, b)) else b


class OpRow(NamedTuple):
    kernels: dict[str, str]  # for each kind of dtype that it takes, a function in `scalar`
    on_numbers: Callable[[Any, Any], Any]
    needs: str = "integers or bools"


TABLE: dict[Name, OpRow] = {
    "sum": OpRow({"b": "bit_or", **dict.fromkeys("iufc", "add")}, operator.add),
    "prod": OpRow({"b": "bit_and", **dict.fromkeys("iufc", "multiply")}, operator.mul),
    "min": OpRow({"b": "bit_and", "i": "least", "u": "least", "f": "float_least"}, _least, "real numbers"),
    "max": OpRow(
        {"b": "bit_or", "i": "greatest", "u": "greatest", "f": "float_greatest"}, _greatest, "real numbers"
    ),
    "avg": OpRow(dict.fromkeys("fc", "add"), operator.add, "floats or complex numbers"),
    "band": OpRow(dict.fromkeys("biu", "bit_and"), operator.and_),
    "bor": OpRow(dict.fromkeys("biu", "bit_or"), operator.or_),
    "bxor": OpRow(dict.fromkeys("biu", "bit_xor"), operator.xor),
}
_OTHER_NAMES = {"add": "sum", "product": "prod", "mean": "avg", "average": "avg"}


def signature(text: str) -> int:
    """Hash a name, for ranks to compare."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest(), "little")


class BoundReducer:
    """A reducer with the values that it captured at one call."""

    def __init__(self, reducer: "Reducer", version: Version, values: tuple[Any, ...]) -> None:
        self.reducer, self.version, self.frozen = reducer, version, captures.freeze(reducer.function)
        self._numbers, self._arrays = b"".join(values[:1]), [x.copy() for x in values[1:]]
        self._label = f"{version.name} {fingerprint(self.frozen)}"
        self._words: dict[object, list[np.generic]] = {}
        self.kept: dict[object, Any] = {}  # what must live as long as it does

    def captured(
        self, place: object = None, copy: Callable[[np.ndarray], tuple[Any, int]] | None = None
    ) -> list[np.generic]:
        """Give its kernels' last input, if they have one.

        For a `place` on a GPU, `copy` gives an array's copy there, and its address.
        """
        if place not in self._words:
            twins = [copy(x) if copy else (x, x.ctypes.data) for x in self._arrays]
            words = [
                word for x, (_, start) in zip(self._arrays, twins) for word in (start, *x.shape, *x.strides)
            ]
            data = self._numbers + np.array(words, np.int64).tobytes()
            self.kept["arrays", place], self._words[place] = twins, [np.void(data)] * bool(data)
        return self._words[place]

    def __str__(self) -> str:
        return self._label


class Reducer(UserFunction[Version]):
    """A function of two scalars that serves as an `op`."""

    arity = 2

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        constants = list(parameters_of(self.function).values())[2:]
        if self.function.__code__.co_argcount < 2 or any(c is inspect.Parameter.empty for c in constants):
            raise TypeError(
                f"{self.function.__name__} must take 2 positional arguments; others need defaults"
            )
        self._bound: tuple[object, Any] = None, None

    def _new_version(self, survey: captures.Survey) -> Version:
        return Version(survey)

    def bound(self) -> BoundReducer:
        """Give it with what it captures now."""
        then, bound = self._bound
        if (state := self.state(True)) != then:
            bound = BoundReducer(self, *self.now())
            self._bound = state, bound
        return bound

    def __call__(self, a: Any, b: Any) -> Any:
        return self.function(a, b)


def reducer(function: Callable[[Any, Any], Any]) -> Reducer:
    """Make a function into an `op`, compiled into the same path as the built-in ones.

    Args:
        function: It takes two scalars. The first always stands for the lower ranks, so it need not commute.

    Returns:
        What to pass as a reduction's `op`.

    Example:
        comm.allreduce(x, nc.reducer(lambda a, b: a if abs(a) >= abs(b) else b))
    """
    return Reducer(function)


Op = Name | Reducer
BoundOp = Name | BoundReducer


def check_name(op: Any) -> None:
    if not isinstance(op, Reducer) and not (isinstance(op, str) and op in TABLE):
        meant = _OTHER_NAMES.get(word := str(op).rpartition(".")[2].lower(), word)
        raise (ValueError if isinstance(op, str) else TypeError)(
            f"op must be one of {', '.join(TABLE)}, or a function decorated with @reducer; not {op!r}"
            + f"; write {meant!r}" * (meant in TABLE)
        )


def check(op: BoundOp, dtype: DType) -> None:
    if isinstance(op, BoundReducer):
        combine(op, dtype, dtype, dtype, dtype)
    elif dtypes.kind(dtype) not in TABLE[op].kernels:
        raise TypeError(f"op {op!r} needs {TABLE[op].needs}, not {dtype}")


def _by_reducer(version: Version, dtype: DType, left: DType, right: DType, out: DType) -> Formula:
    entry = version.entry([dtype] * 2, [False] * 2)
    returned, work = entry.returned, dtypes.widened(dtype)
    kind = "i" if returned.is_whole else returned.kind
    if "bufc".index(kind.replace("i", "u")) > "bufc".index(work.kind.replace("i", "u")) > 0:
        raise TypeError(f"reducer {version.name} returns {returned.dtype} for {dtype} operands")
    function = entry.for_output(
        work, returned.is_weak or not np.can_cast(dtypes.ranked(returned.dtype), work)
    )
    return Formula(function, (left, right, *version.captured), entry.values + version.captured, out)


def combine(
    op: BoundOp, dtype: DType, left: DType, right: DType, out: DType, divide: bool = False
) -> Formula:
    """Describe `left op right` for arrays of that dtype. With `divide`, a third operand holds the divisor."""
    if isinstance(op, BoundReducer):
        return _by_reducer(op.version, dtype, left, right, out)
    work = dtypes.widened(dtype)
    if divide:
        count = divisor_dtype(left)
        return Formula(
            "complex_mean" if work.kind == "c" else "mean", (left, right, count), (work, work, count), out
        )
    return Formula(TABLE[op].kernels[dtypes.kind(work)], (left, right), (work, work), out)


def fold(
    op: BoundOp,
    dtype: DType,
    tree: Tree,
    leaves: Sequence[DType],
    out: DType,
    divide: bool,
    scales: Sequence[DType] = (),
) -> Formula:
    """Describe a whole tree of `op` in one pass. With `divide`, the divisor follows the leaves.

    With `scales`, which are the dtypes of a and b, the result updates x. Those three then come next.
    """
    wide = dtypes.widened(dtype)
    pair, divisor = combine(op, dtype, wide, wide, wide), [divisor_dtype(wide)] * divide
    update = formulas.scaled("scaled_add", out, wide, scales[0], scales[1], out).values[:3] if scales else ()
    inputs = (*leaves, *divisor, *([out, *scales] if scales else []), *pair.values[2:])
    values = (*[pair.values[0]] * len(leaves), *divisor, *update, *pair.values[2:])
    return Formula(pair.function, inputs, values, out, fold=Fold(tree, wide, divide, bool(scales)))


def identity(op: BoundOp, dtype: DType) -> Any:
    """Give the NumPy scalar that changes no other, or None if there is none."""
    if not isinstance(op, str) or op == "avg":
        return None
    if op not in ("min", "max"):
        return np.array({"prod": 1, "band": -1}.get(op, 0)).astype(dtype)[()]
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min)
    return dtype.type(op == "min" if dtype.kind == "b" else math.inf if op == "min" else -math.inf)


def divisor_dtype(dtype: DType) -> DType:
    return dtypes.FLOAT64 if dtype in (dtypes.FLOAT64, dtypes.COMPLEX128) else dtypes.FLOAT32


def on_numbers(op: BoundOp) -> Callable[[Any, Any], Any]:
    return op.frozen if isinstance(op, BoundReducer) else TABLE[op].on_numbers
