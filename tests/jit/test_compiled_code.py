"""Structs and declared functions mean the same to Python and to compiled code."""

import ctypes
import sys

import pytest

from numbacoll.jit.functions import callback, compiled, constant, external, inline
from numbacoll.jit.intrinsics import address_of, call_at, fails, on_stack, unwind
from numbacoll.jit.structs import (
    Array,
    Float32,
    Inline,
    Int32,
    OnNewLine,
    PyObject,
    Struct,
    UInt8,
    Words,
    layout_of,
)


class Point(Struct):
    tag: UInt8
    x: Int32
    weight: Float32
    next: "Point"


class Path(Struct):
    start: Inline[Point]
    length: OnNewLine[int]
    points: Array[Inline[Point]]


def test_a_struct_is_laid_out_as_in_c():
    kinds = [ctypes.c_uint8, ctypes.c_int32, ctypes.c_float, ctypes.c_void_p]
    names = list(layout_of(Point).fields)
    twin = type("Twin", (ctypes.Structure,), {"_fields_": list(zip(names, kinds))})
    assert [at for at, _ in layout_of(Point).fields.values()] == [getattr(twin, n).offset for n in names]
    assert (Point.BYTES, layout_of(Path).fields["length"][0], Path.BYTES) == (ctypes.sizeof(twin), 128, 256)


@inline
def scaled(value: int, by: int = 2) -> int:
    return value * by


@compiled
def total(path: Path) -> int:
    sums = on_stack(Words, 2)
    sums[0] = sums[1] = 0
    for i in range(path.length):
        point = path.points[i]
        sums[point.tag & 1] += scaled(point.x) + scaled(min(point.x, 0), by=10)
        point.weight += 0.5
        point.next = path.start if i else Point(0)
    return sums[0] - sums[1] + Point.BYTES


def test_both_sides_see_the_same_fields():
    path, points = Path.new(), Array[Inline[Point]].of_length(2)
    path.length, path.points = 2, points
    points[0].x, points[1].x, points[1].tag = -3, 4, 255
    assert total(path) == -36 - 8 + 24
    assert [(p.weight, p.next) for p in points.first(2)] == [(0.5, Point(0)), (0.5, path.start)]


MARK = constant("test mark", object())
seen = []


@callback
def report(point: Point, thing: object, count: int) -> int:
    seen.append((point.x, thing))
    return 12 // count


@external("PyEval_SaveThread")
def release_gil() -> int: ...


@external("PyEval_RestoreThread")
def take_gil(thread: int) -> None: ...


@compiled
def descend(point: Point, depth: int, count: int) -> int:
    if depth:
        return descend(point, depth - 1, count) + 1
    return report(point, MARK, count)


@compiled
def without_gil(point: Point, count: int) -> int:
    function, thread = address_of(descend), release_gil()
    raised = fails(function, point, 3, count)
    take_gil(thread)
    if raised:
        point.tag = 7
        unwind()
    return call_at(function, point, 3, count)


def test_a_callbacks_exception_passes_through_compiled_code():
    point = Point.new()
    point.x = 5
    assert without_gil(point, 4) == 6 and seen[-1] == (5, MARK.value) and point.tag == 0
    with pytest.raises(ZeroDivisionError):
        without_gil(point, 0)
    assert point.tag == 7


@external("PyObject_GetItem", failure=0)
def item_of(container: PyObject, key: PyObject) -> PyObject: ...


@compiled
def look_up(owner: PyObject, args: Array[PyObject], count: int) -> PyObject:
    return item_of(owner, args[count - 1])


def test_a_builtin_returns_and_raises_as_pythons_own_do():
    value = object()
    find = look_up.builtin({"key": value})
    before = sys.getrefcount(value)
    found = find(1, "key")
    assert sys.getrefcount(value) == before + 1 and found is value
    with pytest.raises(KeyError):
        find("other")


def test_every_function_of_the_package_compiles(compiled_functions):
    assert len(compiled_functions) > 150 and all(compiled_functions.values())
