"""The rules for what holds numbers in a user's function: captured values, tuples and arrays."""

from typing import Any

from llvmlite import ir
from numba import from_dtype, types

from . import dtypes, terms, value_types
from .captures import CapturedArray, CapturedNumber
from .dtypes import FLOAT64, INT64
from .elements import F64, inlined
from .terms import Emitter, Other, Term, computed
from .value_types import Value, refuse

Words = tuple[Term, ...]  # of the captured numbers and arrays
_INDEX = Value(INT64, is_weak=True)


def _captured_number(captured: CapturedNumber, words: Words) -> Term:
    def float_at(index: int) -> Term:
        return Term(Value(FLOAT64), lambda e: e.builder.bitcast(e[words[index]], F64))

    kind = Value(captured.dtype, captured.is_weak)
    if kind.kind == "c":
        parts = float_at(captured.start), float_at(captured.start + 1)
        return computed(kind, complex, *parts)
    return (
        terms.converted(float_at(captured.start), kind)
        if kind.kind == "f"
        else words[captured.start].retyped(kind)
    )


def _captured_array(captured: CapturedArray, words: Words) -> Any:
    ndim, dtype = captured.ndim, captured.dtype
    if dtypes.is_half(dtype) or not dtype.isnative or dtype.hasobject:
        raise refuse(f"a captured array cannot have the dtype {dtype}; convert it with astype")
    order = "C" if captured.is_contiguous else "A"
    kind = types.Array(from_dtype(dtype), ndim, order, readonly=True, aligned=captured.is_aligned)

    def emit(e: Emitter) -> ir.Value:
        data, *lengths = (e[word] for word in words[captured.start : captured.start + 1 + 2 * ndim])
        array = e.context.make_array(kind)(e.context, e.builder)
        start = e.builder.inttoptr(data, array.data.type)
        layout = {"shape": lengths[:ndim], "strides": lengths[ndim:], "itemsize": dtype.itemsize}
        e.context.populate_array(array, data=start, meminfo=None, **layout)
        return array._getvalue()

    if ndim or not dtypes.is_numeric(dtype):
        return Other(kind, emit)
    return terms.unpacked(kind.dtype, lambda e: e.call(_only_element, [kind], [emit(e)], kind.dtype), True)


@inlined
def _only_element(array: Any) -> Any:
    return array[()]


def holds_numbers(value: Any) -> bool:
    """Tell whether a Python object needs `loaded`."""
    if isinstance(value, tuple):
        return any(map(holds_numbers, value))
    return isinstance(value, CapturedNumber | CapturedArray) or dtypes.is_number(value)


def loaded(typing: Any, value: Any, words: Words) -> Any:
    """Give a Python object that the function names."""
    if isinstance(value, tuple):
        return terms.rebuilt(value, (loaded(typing, item, words) for item in value))
    if isinstance(value, CapturedNumber):
        return _captured_number(value, words)
    if isinstance(value, CapturedArray):
        return _captured_array(value, words)
    if dtypes.is_number(value):
        return terms.literal(value)
    kind = typing.resolve_value_type(value)
    return Other(kind, lambda e: e.context.get_constant_generic(e.builder, kind, value))


def alike(items: Any) -> Any:
    """Give all of a tuple's items one type, as a loop or a changing index needs."""
    if not isinstance(items, tuple) or not items:
        return items
    if all(isinstance(item, Term) for item in items):
        kind = value_types.common([item.type for item in items])
        return tuple(terms.stored(item, kind) for item in items)
    if all(isinstance(item, tuple) and len(item) == len(items[0]) > 0 for item in items):
        return tuple(map(terms.rebuilt, items, zip(*map(alike, zip(*items)))))
    return items


@inlined
def _in_bounds(index: Any, length: Any) -> Any:
    if not -length <= index < length:
        raise IndexError("an index is out of bounds")
    return index


def _checked(array: Other, axis: int, index: Any) -> Any:
    if isinstance(index, Other) and isinstance(index.type, types.Array | types.List):
        raise refuse("an array cannot be indexed by an array here")
    if not isinstance(index, Term):
        return index
    if (index.type.kind not in "iu" and not index.type.is_whole) or not 0 <= axis < array.type.ndim:
        raise refuse(f"an array of {array.type.ndim} dimensions cannot take that index of {index.type}")

    def length(e: Emitter) -> ir.Value:
        shape = e.context.make_array(array.type)(e.context, e.builder, array.emit(e)).shape
        return e.builder.extract_value(shape, axis)

    return computed(
        _INDEX, _in_bounds, terms.converted(terms.as_integer(index), _INDEX), Term(_INDEX, length)
    )


def checked_index(container: Any, index: Any) -> Any:
    """Give an index for Numba, which does not check the bounds of arrays."""
    kind = container.type if isinstance(container, Other) else None
    if isinstance(kind, types.NumpyFlatType):
        raise refuse("flat cannot be indexed here; use ravel()")
    if not isinstance(kind, types.Array):
        return terms.plain(index)
    items, axis, checked = index if isinstance(index, tuple) else (index,), 0, []
    for i, item in enumerate(items):
        checked.append(_checked(container, axis, item))
        if terms.type_of(item) == types.ellipsis:
            axis = kind.ndim - sum(terms.type_of(later) != types.none for later in items[i + 1 :])
        elif terms.type_of(item) != types.none:
            axis += 1
    return terms.plain(tuple(checked) if isinstance(index, tuple) else checked[0])


def item_of(item: Any, container: Any) -> Any:
    """Give what was read from a container. An array's or a record's elements are no Python numbers."""
    return terms.result_of(item, (container,)) if isinstance(container, Other) else item


def field_of(field: Any, owner: Any) -> Any:
    return item_of(field, owner) if isinstance(terms.type_of(owner), types.Record) else field


def next_item(item: Any, iterator: Any) -> Any:
    """Give what an iterator of that type has yielded."""
    if isinstance(iterator, types.EnumerateType):
        return item[0], next_item(item[1], iterator.source_type)
    if isinstance(iterator, types.ZipType):
        return tuple(map(next_item, item, iterator.source_types))
    return terms.result_of(item, (), isinstance(iterator, types.ArrayIterator | types.NumpyFlatType))
