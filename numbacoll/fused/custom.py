"""`@elementwise`: a user's scalar function, run over arrays in one pass."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from ..numerics import dtypes
from ..numerics.dtypes import SHORT, DType
from ..numerics.formulas import Formula
from ..numerics.user_functions import UserFunction, parameters_of, value_dtypes
from .operation import Operation
from .typed import Input, Typed, strong, weak_type

Out = TypeVar("Out")

MAX_OPERANDS = 8


def _number(x: Any, label: str, promoted: DType) -> np.generic:
    """A Python number, in a type that leaves the arrays' precision as it is."""
    work = dtypes.widened(promoted)
    single = work in (dtypes.FLOAT32, dtypes.COMPLEX64)
    with np.errstate(over="ignore"):
        if isinstance(x, bool):
            return np.bool_(x)
        if isinstance(x, complex):
            return work.type(x)
        if isinstance(x, int) and single and -SHORT <= x < SHORT:
            return np.int16(x)
        if isinstance(x, float) or single or (work.kind in "fc" and not -(2**63) <= x < 2**63):
            return np.float32(x) if single else np.float64(x)
    try:
        return np.uint64(x) if work == dtypes.UINT64 else np.int64(x)
    except OverflowError:
        raise ValueError(
            f"{label}={x} is out of range for {'uint64' if work == dtypes.UINT64 else 'int64'}"
        ) from None


def _result_dtype(promoted: DType, returned: DType) -> DType:
    if returned.kind == "b":
        return returned
    if returned.kind == "c":
        return dtypes.promote([promoted], [complex])
    if returned.kind == "f" and promoted.kind == "c":
        return np.finfo(promoted).dtype
    if returned.kind in "iu" and promoted.kind == "b":
        return dtypes.INT64
    return dtypes.FLOAT64 if returned.kind == "f" and promoted.kind in "biu" else promoted


class Elementwise(UserFunction):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        parameters = list(parameters_of(self.function).items())
        while parameters and isinstance(parameters[-1][1], tuple):
            parameters.pop()
        self._labels, self.arity = [name for name, _ in parameters], len(parameters)
        if not 1 <= self.arity <= MAX_OPERANDS:
            raise TypeError(f"{self.function.__name__} must take 1 to {MAX_OPERANDS} operands")
        self._operation = Operation(self._labels, self._typed_call)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        found = parameters_of(self.frozen).items()
        return {name: default for name, default in found if default is not inspect.Parameter.empty}

    @overload
    def __call__(self, *operands: Any, out: None = None, **named: Any) -> Any: ...
    @overload
    def __call__(self, *operands: Any, out: Out, **named: Any) -> Out: ...
    def __call__(self, *operands: Any, out: Any = None, **named: Any) -> Any:
        if named or len(operands) != self.arity:
            operands = self._completed(operands, named)
        return self._operation.run(out, *operands)

    def _completed(self, operands: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest, given = self._labels[len(operands) :], self._defaults | named
        for name in named:
            if name not in rest:
                problem = "was given twice" if name in self._labels else "is not one of them"
                raise TypeError(f"the function's operands are {', '.join(self._labels)}; {name} {problem}")
        operands += tuple(given[name] for name in rest if name in given)
        if len(operands) != self.arity:
            raise TypeError(f"the function takes {self.arity} operands, not {len(operands)}")
        return operands

    def _typed_call(self, *operands: Any) -> Typed:
        weak = list(map(weak_type, operands))
        given = {i: strong(x, self._labels[i]) for i, x in enumerate(operands) if weak[i] is None}
        promoted = dtypes.promote((x.dtype for x in given.values()), filter(None, weak))
        inputs = []
        for i, x in enumerate(operands):
            convert = functools.partial(_number, label=self._labels[i], promoted=promoted)
            inputs.append(given[i] if i in given else Input(convert(x).dtype, convert))
        seen = value_dtypes([x.dtype for x in inputs])
        values = tuple(seen[i] if i in given else x.dtype for i, x in enumerate(inputs))
        function, returned = self.specialise(values, [x.dtype for x in given.values()], promoted)
        formula = functools.partial(Formula, function, tuple(x.dtype for x in inputs), values)
        return Typed(inputs, len(inputs), _result_dtype(promoted, returned), formula)


def elementwise(function: Callable[..., Any]) -> Elementwise:
    """Compile a function of one to eight scalars into `f(*operands, out=None)` over broadcast arrays."""
    return Elementwise(function)
