"""Reads what a function captures, at each call. In Python, that would take longer than a small call does."""

from collections.abc import Callable, Sequence
from typing import Any

from ..jit.functions import compiled, inline
from ..jit.intrinsics import address_of, fails, on_stack, unwind
from ..jit.structs import Array, PyObject, Words
from . import capi as py

Read = Callable[[], Any]
FLOAT, SIGNED, UNSIGNED = range(3)  # how a number becomes a word
_Doubles = Array[float]


@inline
def _present(entry: PyObject) -> PyObject:
    """Give a new reference to what an entry's `Read` gives."""
    return py.call_object(py.tuple_item(entry, 0), py.Objects(0), 0)


@compiled
def _store_numbers(numbers: PyObject, words: Words, fits: Words) -> None:
    overflow, fits[0] = on_stack(py.Int32s, 1), True
    for i in range(py.tuple_size(numbers)):
        entry, overflow[0] = py.tuple_item(numbers, i), 0
        number, way = _present(entry), py.as_word(py.tuple_item(entry, 2))
        if py.type_of(number) != py.tuple_item(entry, 1):
            overflow[0] = 1
        elif way == FLOAT:
            _Doubles(words.address)[i] = py.as_float(number)
        else:
            words[i] = py.as_checked_word(number, overflow) if way == SIGNED else py.as_word(number)
        py.decref(number)
        fits[0] &= overflow[0] == 0


@compiled
def _read(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    fixed, numbers, fits = py.tuple_item(owner, 0), py.tuple_item(owner, 1), on_stack(Words, 1)
    for i in range(py.tuple_size(fixed)):
        thing = _present(py.tuple_item(fixed, i))
        py.decref(thing)
        if thing != py.tuple_item(py.tuple_item(fixed, i), 1):
            return py.new_reference(py.NONE)
    if not py.tuple_size(numbers):
        return py.new_tuple(0)
    store, data = address_of(_store_numbers), py.new_bytes(0, 8 * py.tuple_size(numbers))
    result = py.new_tuple(1)
    py.fill_tuple(result, 0, data)
    has_raised = fails(store, numbers, py.bytes_start(data), fits)
    if has_raised or not fits[0]:
        py.decref(result)
        if has_raised:
            unwind()
        return py.new_reference(py.NONE)
    return result


def reader(fixed: Sequence[tuple[Read, Any]], numbers: Sequence[tuple[Read, type, int]]) -> Callable[[], Any]:
    """Make the function that gives a tuple of the numbers' words as bytes, which is empty if there are none.

    That gives None instead if a `fixed` thing is another one now, or a number has left its type or range.
    """
    return _read.builtin((tuple(fixed), tuple(numbers)))
