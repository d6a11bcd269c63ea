"""`Term`: a number in a user's function, with the means to compute it, and its conversions.

A **rule** is a plain function from terms to terms, which runs when Numba types a call. Its result then
emits the code, for either device.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_cast

from . import dtypes, elements, value_types
from .dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from .elements import I64, inlined
from .value_types import Value, is_number, refuse, value_of

TRUTH = Value(BOOL)


class Emitter:
    """Emits each term of one call once."""

    def __init__(self, context: Any, builder: ir.IRBuilder, given: ir.Value) -> None:
        self.context, self.builder, self.given = context, builder, given
        self._done: dict[Term, ir.Value] = {}

    def __getitem__(self, term: "Term") -> ir.Value:
        if term not in self._done:
            self._done[term] = term.emit(self)
        return self._done[term]

    def call(self, function: Any, kinds: Sequence[Any], args: Sequence[ir.Value], result: Any) -> ir.Value:
        """Call what Numba can compile, and cast its result."""
        context, b = self.context, self.builder
        kind = context.typing_context.resolve_value_type(function)
        signature = context.typing_context.resolve_function_type(kind, tuple(kinds), {})
        args = [context.cast(b, *conversion) for conversion in zip(args, kinds, signature.args)]
        return context.cast(b, context.get_function(kind, signature)(b, args), signature.return_type, result)

    def packed(self, result: Any) -> ir.Value:
        """Give a term, a tuple of them, or an `Other`, as a variable of the function holds it."""
        if isinstance(result, tuple):
            return self.context.make_tuple(self.builder, type_of(result), list(map(self.packed, result)))
        if isinstance(result, Other):
            return result.emit(self)
        value = self.context.make_helper(self.builder, result.type)
        if result.type.literal is None:  # which may not fit, and is never read
            value.number = self[result]
        value.is_strict = self.any_of(result.strict)
        return value._getvalue()

    def any_of(self, truths: Sequence["Term"]) -> ir.Value:
        return functools.reduce(self.builder.or_, [self[truth] for truth in truths], cgutils.false_bit)


Emit = Callable[[Emitter], ir.Value]


class Term:
    def __init__(self, kind: Value, emit: Emit, strict: Sequence["Term"] = ()) -> None:
        """Make a term.

        If any of the `strict` is true, the result that this integer leads to must not wrap.
        """
        self.type, self.emit = kind, emit
        self.strict = tuple(strict) if kind.kind in "iu" and kind.dtype.itemsize < 8 else ()

    def retyped(self, kind: Value) -> "Term":
        """Give the same number in a type that is held alike."""
        return Term(kind, lambda e: e[self], self.strict)


class Other:
    """An argument that is no number, such as an array."""

    def __init__(self, kind: types.Type, emit: Emit) -> None:
        self.type, self.emit = kind, emit


def type_of(result: Any) -> types.Type:
    if isinstance(result, tuple):
        return types.BaseTuple.from_types(list(map(type_of, result)), type(result))
    return result.type


def rebuilt(model: Any, items: Any) -> tuple[Any, ...]:
    """Give those items as a tuple, or as a named one if the `model` is."""
    return getattr(model, "_make", tuple)(items)


def unpacked(kind: types.Type, emit: Emit, is_strong: bool = False) -> Any:
    """Give a variable's value as a term, a tuple of such values, or an `Other`."""
    if isinstance(kind, types.BaseTuple):
        items = (unpacked(item, _item_of(emit, i), is_strong) for i, item in enumerate(kind))
        return rebuilt(getattr(kind, "instance_class", ()), items)
    if not is_number(kind):
        return Other(kind, emit)
    if not isinstance(kind, Value):
        value = value_of(kind, is_strong)
        return Term(value, lambda e: e.context.cast(e.builder, emit(e), kind, value.plain))
    if kind.literal is not None:
        return literal(kind.literal)

    def field(name: str) -> Emit:
        return lambda e: getattr(e.context.make_helper(e.builder, kind, emit(e)), name)

    return Term(kind, field("number"), [Term(TRUTH, field("is_strict"))])


def _item_of(emit: Emit, index: int) -> Emit:
    return lambda e: e.builder.extract_value(emit(e), index)


def as_intrinsic(rule: Callable[..., Any], name: str = "operation") -> Any:
    """Make a rule into what compiled code can call, with a tuple of its arguments."""

    def typed(typing: Any, arguments: Any) -> Any:
        result = rule(typing, *unpacked(arguments, lambda e: e.given))

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
            value = Emitter(context, builder, args[0]).packed(result)
            if context.enable_nrt and not isinstance(result, Fresh):
                context.nrt.incref(builder, signature.return_type, value)
            return value

        return type_of(result)(arguments), emit

    typed.__name__ = name
    return intrinsic(typed)


class Fresh(Other):
    """What a call has returned, so that it comes with its own reference."""


# Making terms


def constant(number: Any, kind: Value) -> Term:
    return Term(kind, lambda e: e.context.get_constant_generic(e.builder, kind.plain, number))


def literal(number: Any) -> Term:
    """Give a Python number, or a NumPy scalar."""
    if isinstance(number, np.generic):
        kind = Value(number.dtype)
        return constant(number.astype(kind.held).item(), kind)
    kind = value_types.literal(number)
    if kind.kind in "iu" and not -(2**63) <= number < 2**64:

        def too_large(e: Emitter) -> ir.Value:
            raise refuse(f"the integer {number} does not fit in 64 bits")

        return Term(kind, too_large)
    return constant(number, kind)


def computed(kind: Value, function: Any, *terms: Term) -> Term:
    """Apply what Numba can compile, or LLVM's instruction of that name, to terms as they are held."""

    def emit(e: Emitter) -> ir.Value:
        values = [e[term] for term in terms]
        if isinstance(function, str):
            return getattr(e.builder, function)(*values)
        return e.call(function, [term.type.plain for term in terms], values, kind.plain)

    return Term(kind, emit, [truth for term in terms for truth in term.strict])


def chosen(condition: Term, first: Term, second: Term) -> Term:
    """Choose between two terms, in the type that NumPy has for both."""
    kind = value_types.common([first.type, second.type])
    if kind.literal is not None:
        return first
    return computed(kind, "select", truth_of(condition), *(stored(x, kind) for x in (first, second)))


# Conversions


def truth_of(term: Term) -> Term:
    if term.type.literal is not None:
        return constant(bool(term.type.literal), TRUTH)
    return term.retyped(TRUTH) if term.type.kind == "b" else computed(TRUTH, bool, term)


def _is_outside(term: Term, dtype: DType) -> Term:
    """Tell whether an integer lies outside that dtype's range."""
    low, high = (
        np.iinfo(dtype).min,
        min(np.iinfo(dtype).max, 2**64 if term.type.held == UINT64 else 2**63 - 1),
    )
    is_above = computed(TRUTH, operator.gt, term, constant(high, Value(term.type.held)))
    if term.type.held == UINT64:
        return is_above
    return computed(TRUTH, "or_", is_above, computed(TRUTH, operator.lt, term, constant(low, Value(INT64))))


@functools.cache
def _raiser(text: str) -> Any:
    @inlined
    def checked(is_outside: Any, number: Any) -> Any:
        if is_outside:
            raise OverflowError(text)
        return number

    return checked


def unless(is_outside: Term, term: Term, text: str) -> Term:
    """Give the term, or raise `OverflowError` with that text."""
    return computed(term.type, _raiser(text), is_outside, term)


def within(term: Term, dtype: DType) -> Term:
    """Give an integer that must lie in that dtype's range."""
    if (number := term.type.literal) is not None and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise refuse(f"the Python integer {number} is out of bounds for {dtype}")
    return unless(_is_outside(term, dtype), term, f"an integer is out of bounds for {dtype}")


def converted(term: Term, kind: Value) -> Term:
    """Promote a term. Like any result within a function, it is not yet rounded or wrapped."""
    own, strict = term.type, term.strict
    if kind.kind == "b":
        return truth_of(term).retyped(kind)
    if own.literal is not None and kind.kind in "fc":
        with np.errstate(over="ignore"):
            return constant(kind.held.type(own.literal).item(), kind)
    if own.is_weak and own.kind in "iu" and kind.kind in "iu":
        if own.held != kind.held:
            term = within(term, kind.dtype)
        elif kind.dtype.itemsize < 8:
            strict = (_is_outside(term, kind.dtype),)
    return Term(kind, lambda e: e.context.cast(e.builder, e[term], own.plain, kind.plain), strict)


def narrowed(term: Term, dtype: DType) -> Term:
    """Round or wrap a term to a dtype, and widen it again."""
    kind = Value(dtype)

    def emit(e: Emitter) -> ir.Value:
        bits = elements.encode(e.context, e.builder, dtype, e[term], term.type.plain)
        return elements.decode(e.context, e.builder, dtype, bits, kind.plain)

    return Term(kind, emit)


def stored(term: Term, kind: Value) -> Term:
    """Promote a term that takes the place of an array's element, so that a Python number is rounded."""
    if term.type.is_weak and dtypes.is_half(kind.dtype) and not kind.is_whole:
        term = narrowed(converted(term, Value(FLOAT64)), kind.dtype)
    return converted(term, kind)


def _truncated(term: Term, dtype: DType) -> Term:
    """Cast a float to a signed integer. Where NumPy's result is undefined, it is the least, as on x86."""
    limit = constant(2.0 ** (8 * dtype.itemsize - 1), Value(term.type.held))
    fits = computed(TRUTH, operator.lt, computed(limit.type, abs, term), limit)
    least = np.iinfo(dtype).min

    def emit(e: Emitter) -> ir.Value:
        word = ir.IntType(8 * dtype.itemsize)
        return e.builder.sext(e.builder.select(e[fits], e.builder.fptosi(e[term], word), word(least)), I64)

    return Term(Value(dtype), emit)


def cast(term: Term, dtype: DType) -> Term:
    """Convert a term as `astype` does."""
    own, kind = term.type, Value(dtype)
    if kind.kind == "b" or (own.literal is not None and kind.kind in "fc" and own.kind != "c"):
        return stored(term, kind)
    if own.kind == "c" and kind.kind != "c":
        raise refuse(f"a complex number cannot be cast to {dtype}; take its .real")
    if own.kind == "f" and dtype == UINT64:
        half = constant(2.0**63, Value(own.held))
        is_large = computed(TRUTH, operator.ge, term, half)
        low = _truncated(computed(own, "select", is_large, computed(own, "fsub", term, half), term), INT64)
        top = computed(kind, "select", is_large, constant(2**63, kind), constant(0, kind))
        return computed(kind, "xor", low, top)
    if own.kind == "f" and kind.kind in "iu":
        term = _truncated(term, dtypes.promote([dtype, dtypes.named("int32")]))
    elif own.is_weak and own.kind in "iu" and kind.kind in "iu":
        term = within(term, dtype)
    return narrowed(term, dtype)


def as_integer(term: Term) -> Term:
    """Truncate a float as Python's `int` does, which raises for a NaN or an infinity."""
    if term.type.kind == "c":
        raise refuse("a complex number cannot be made an integer")
    if type(term.type.literal) is int:
        return term
    kind = Value(UINT64 if term.type.held == UINT64 else INT64, is_weak=True)
    if term.type.kind != "f":
        return Term(kind, converted(term, Value(kind.dtype)).emit)
    whole = _truncated(term, INT64).retyped(kind)
    return unless(
        computed(TRUTH, operator.eq, whole, literal(-(2**63))),
        whole,
        "a float is NaN, or out of bounds for int64",
    )


def delivered(term: Term, dtype: DType, is_strict: bool) -> Term:
    """Give a function's result, to be stored in that dtype. A strict integer must fit there."""
    if dtypes.kind(dtype) in "iu" and term.type.is_whole:
        term, is_strict = as_integer(term), True
    if dtypes.kind(dtype) not in "iu" or term.type.kind not in "iu":
        return term
    if is_strict:
        return within(term, dtype)
    strict = Term(TRUTH, lambda e: e.any_of(term.strict))
    return unless(
        computed(TRUTH, "and_", strict, _is_outside(term, dtype)),
        term,
        f"a Python integer has taken the result out of bounds for {dtype}",
    )


@lower_cast(Value, Value)
@lower_cast(types.Number, Value)
@lower_cast(types.Boolean, Value)
def _unify(context: Any, builder: ir.IRBuilder, given: Any, wanted: Value, value: ir.Value) -> ir.Value:
    """Convert a variable where two paths of a function meet."""
    return Emitter(context, builder, value).packed(stored(unpacked(given, lambda e: value), wanted))


# Numba's own functions


def plain(given: Any) -> Any:
    """Give an argument as Numba's own functions take it."""
    if isinstance(given, tuple):
        return rebuilt(given, map(plain, given))
    if isinstance(given, Other):
        return given
    term = as_integer(given) if given.type.is_whole else given
    return Other(term.type.plain, lambda e: e[term])


def leaves_of(given: Any) -> list[Any]:
    return [leaf for item in given for leaf in leaves_of(item)] if isinstance(given, tuple) else [given]


def result_of(result: Any, arguments: tuple[Any, ...], is_numpys: bool = False) -> Any:
    """Give the result of one of Numba's own functions its dtype.

    It is a Python number if all the arguments are. It is a half again if it is held as they are.
    """
    if isinstance(result, tuple):
        return rebuilt(result, (result_of(item, arguments, is_numpys) for item in result))
    leaves = [leaf.type for leaf in leaves_of(arguments)]
    strong = [kind for kind in leaves if isinstance(kind, Value) and not kind.is_weak]
    has_arrays = any(isinstance(kind, types.Array | types.Record) for kind in leaves)
    if isinstance(result, Other) or not (strong or has_arrays or is_numpys):
        return result
    kind = Value(result.type.dtype)
    if strong and kind.kind == "f" and (shared := value_types.common(strong)).held == kind.held:
        kind = Value(shared.dtype) if not shared.is_whole else kind
    return result.retyped(kind)


def delegated(typing: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    """Leave an operation to Numba, since some of its arguments are no numbers."""
    given = plain(arguments)
    kinds = tuple(map(type_of, given))
    found = typing.resolve_function_type(typing.resolve_value_type(function), kinds, {})
    if found is None:
        raise refuse(f"no implementation of {function.__name__}({', '.join(map(str, kinds))})")

    def emit(e: Emitter) -> ir.Value:
        return e.call(function, kinds, list(map(e.packed, given)), found.return_type)

    if not is_number(found.return_type):
        return Fresh(found.return_type, emit)
    return result_of(unpacked(found.return_type, emit), arguments)
