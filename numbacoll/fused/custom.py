"""`@elementwise`: a user's scalar function, run over arrays in one pass."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from ..numerics import dtypes
from ..numerics.captures import Survey
from ..numerics.dtypes import DType
from ..numerics.formulas import Formula
from ..numerics.user_functions import UserFunction, Version, parameters_of
from . import recording
from .operation import FusedCall
from .recording import RECORDERS
from .typed import Input, Typed, strong, weak_type

Out = TypeVar("Out")

MAX_OPERANDS = 8


def _number(x: Any, label: str, promoted: DType) -> Any:
    """Give a Python number in 64 bits. Only beside floats may an integer be larger."""
    if not isinstance(x, int) or isinstance(x, bool) or -(2**63) <= x < 2**64:
        return np.asarray(x)[()]
    if dtypes.kind(promoted) in "fc":
        return np.float64(x)
    raise ValueError(f"{label}={x} is out of range for 64 bits")


class _Version(Version):
    def __init__(self, survey: Survey, labels: list[str]) -> None:
        super().__init__(survey)
        self._labels, self.operation = labels, FusedCall(labels, self._typed_call)

    def _typed_call(self, *operands: Any) -> Typed:
        from ..numerics.entries import result_dtype

        weak = list(map(weak_type, operands))
        given = {i: strong(x, self._labels[i]) for i, x in enumerate(operands) if weak[i] is None}
        promoted = dtypes.promote((x.dtype for x in given.values()), filter(None, weak))
        inputs = []
        for i, x in enumerate(operands):
            convert = functools.partial(_number, label=self._labels[i], promoted=promoted)
            inputs.append(given[i] if i in given else Input(convert(x).dtype, convert))
        stored = tuple(x.dtype for x in inputs)
        entry = self.entry(stored, list(map(bool, weak)))

        def formula(out: DType) -> Formula:
            function = entry.for_output(out, entry.returned.is_weak)
            return Formula(function, stored + self.captured, entry.values + self.captured, out)

        captured = self.captured[0] if self.captured else None
        return Typed(inputs, len(inputs), result_dtype(entry.returned, promoted), formula, captured=captured)


class Elementwise(UserFunction[_Version]):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        parameters = list(parameters_of(self.function).items())
        while parameters and isinstance(parameters[-1][1], tuple):
            parameters.pop()
        self._labels, self.arity = [name for name, _ in parameters], len(parameters)
        if not 1 <= self.arity <= MAX_OPERANDS:
            raise TypeError(f"{self.function.__name__} must take 1 to {MAX_OPERANDS} operands")

    def _new_version(self, survey: Survey) -> _Version:
        return _Version(survey, self._labels)

    def _defaults(self) -> dict[str, Any]:
        function, code = self.function, self.function.__code__
        positional = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())
        )
        return dict(positional) | (function.__kwdefaults__ or {})

    @overload
    def __call__(self, *operands: Any, out: None = None, **named: Any) -> Any: ...
    @overload
    def __call__(self, *operands: Any, out: Out, **named: Any) -> Out: ...
    def __call__(self, *operands: Any, out: Any = None, **named: Any) -> Any:
        if named or len(operands) != self.arity:
            operands = self._completed(operands, named)
        read, version = self._latest  # the start of `now`, whose call would add a tenth
        if (captured := read()) is None:
            version, captured = self.now()
        if RECORDERS and (recorder := recording.current()):
            recorder.functions.add(self)
        return version.operation.run(out, *operands + captured)

    def _completed(self, operands: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest, given = self._labels[len(operands) :], self._defaults() | named
        for name in named:
            if name not in rest:
                problem = "was given twice" if name in self._labels else "is not one of them"
                raise TypeError(f"the function's operands are {', '.join(self._labels)}; {name} {problem}")
        operands += tuple(given[name] for name in rest if name in given)
        if len(operands) != self.arity:
            raise TypeError(f"the function takes {self.arity} operands, not {len(operands)}")
        return operands


def elementwise(function: Callable[..., Any]) -> Elementwise:
    """Compile a function of scalars into one pass over broadcast arrays.

    Args:
        function: It takes one to eight scalars, and Numba must be able to compile it.

    Returns:
        A function `f(*operands, out=None)`, which compiles for each set of dtypes on first use.

    Raises:
        TypeError: If the function's parameters cannot be operands.

    Example:
        relu = nc.elementwise(lambda x: max(x, 0))
    """
    return Elementwise(function)
