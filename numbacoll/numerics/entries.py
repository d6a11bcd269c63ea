"""From a user's function to one that a kernel calls with plain numbers. Importing this imports Numba."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
from numba.core import ir, rewrites

from ..jit.compiler import KERNEL_OPTIONS, compiling
from . import dtypes, rewriting, terms
from .captures import SIGNATURE, Function, Survey
from .dtypes import DType
from .elements import inlined, value_type
from .formulas import explain
from .value_types import Value, is_number, value_of


class Entry(NamedTuple):
    """A user's function, typed for some operands."""

    values: tuple[DType, ...]  # as a kernel passes the operands
    returned: Value
    for_output: Callable[[DType, bool], Callable[..., Any]]  # given its dtype, and whether integers must fit


def _prepare(function: Function) -> None:
    """Let kernels call a survey's copy. Its callers pass every argument, and Numba takes no keyword-only."""
    if SIGNATURE not in vars(function):
        vars(function)[SIGNATURE], code = inspect.signature(function), function.__code__
        function.__code__ = code.replace(
            co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0
        )
        function.__defaults__ = function.__kwdefaults__ = None
        inlined(function)


def _returned(function: Function, arguments: Any, operands: Sequence[DType]) -> Value:
    try:
        with compiling(), warnings.catch_warnings(action="ignore"):
            compiled = numba.njit([tuple(arguments())], **KERNEL_OPTIONS)(function)
    except Exception as error:
        raise TypeError(explain(function, operands, error)) from None
    returned = numba.types.unliteral(compiled.nopython_signatures[0].return_type)
    if not is_number(returned):
        code = function.__code__
        raise TypeError(
            f"{function.__name__} at {code.co_filename}, line {code.co_firstlineno} "
            f"must return one number, not {returned}"
        )
    return value_of(returned)


def entry_for(survey: Survey, operands: Sequence[DType], are_weak: Sequence[bool]) -> Entry:
    """Type a function for operands of these dtypes, of which some may be Python numbers."""
    rewriting.register(rewrites, ir)
    for copy in survey.functions:
        _prepare(copy)
    function, kinds = survey.copy, list(map(Value, operands, are_weak))
    values = tuple(kind.held for kind in kinds)

    def arguments(typing: Any, *given: Any) -> Any:
        numbers = [term.retyped(kind) for term, kind in zip(given, kinds)]
        named = dict(zip(vars(function)[SIGNATURE].parameters.values(), numbers))
        positional = [x for parameter, x in named.items() if parameter.kind != parameter.KEYWORD_ONLY]
        keywords = {p.name: x for p, x in named.items() if p.kind == p.KEYWORD_ONLY}
        words = terms.plain(given[-1]) if survey.word_count else ()
        return rewriting.arguments_for(typing, function, words, *positional, **keywords)

    def argument_types() -> Any:
        passed = [
            *map(value_type, values),
            *[numba.types.UniTuple(numba.int64, survey.word_count)] * bool(survey.word_count),
        ]
        typing = numba.core.registry.cpu_target.typing_context
        return terms.type_of(arguments(typing, *terms.unpacked(numba.types.Tuple(passed), lambda e: e.given)))

    enter = terms.as_intrinsic(arguments)

    def for_output(dtype: DType, is_strict: bool) -> Callable[..., Any]:
        def deliver(typing: Any, result: terms.Term) -> Any:
            result = terms.delivered(result, dtype, is_strict)
            return terms.Other(result.type.plain, lambda e: e[result])

        leave = terms.as_intrinsic(deliver)

        def entry(*given: Any) -> Any:
            return leave((function(*enter(given)),))

        entry.__name__, vars(entry)["users"] = function.__name__, function
        return inlined(entry)

    return Entry(values, _returned(function, argument_types, operands), functools.cache(for_output))


def result_dtype(returned: Value, operands: DType) -> DType:
    """Give NumPy's dtype. But literals, such as a threshold's 255 and 0, keep the operands' if they fit."""
    if not returned.literals or returned.kind == "b":
        return returned.dtype
    is_alike = dtypes.promote([operands], [returned.python_type]) == operands
    return (
        operands if is_alike and all(dtypes.holds(operands, n) for n in returned.literals) else returned.dtype
    )
