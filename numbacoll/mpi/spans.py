"""From mpi4py's forms of a buffer, such as `[x, count, MPI.DOUBLE]`, to `Span`s, and those to `Buffer`s."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..buffers import copies
from ..buffers.buffer import Buffer, ElementType
from ..jit.functions import compiled, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import PyObject, Words
from ..pyobjects import capi as py
from ..pyobjects.arena import Arena, allocate_unset, keep, raw_bytes, release
from .constants import ERR_TRUNCATE
from .datatypes import BY_CODE, BYTE, Datatype, integers
from .exceptions import MPIError
from .memory import BOTTOM, IN_PLACE, Memory, memory_of
from .typemaps import TypeMap, TypeRecord


class Span(NamedTuple):
    """Items of a datatype in memory. Compiled code reads the first three fields."""

    address: int
    items: int
    record: int  # the address of the type's
    typemap: TypeMap
    owner: Any

    @classmethod
    def new(cls, items: int, typemap: TypeMap) -> "Span":
        low, high = (span := cls(0, items, typemap.record.address, typemap, None)).bounds()
        room = np.zeros(max(high, items * typemap.extent) - min(low, 0), np.uint8)
        return span._replace(address=room.ctypes.data - min(low, 0), owner=room)

    @property
    def size(self) -> int:
        return self.items * self.typemap.size

    def bounds(self) -> tuple[int, int]:
        typemap, last = self.typemap, (self.items - 1) * self.typemap.extent
        if not self.size:
            return self.address, self.address
        return self.address + min(last, 0) + typemap.true_lb, self.address + max(last, 0) + typemap.true_ub

    def part(self, first: int, items: int) -> "Span":
        return Span(self.address + first * self.typemap.extent, items, *self[2:])

    def packed(self) -> "Span":
        """Copy its bytes together. The copy's `owner` is an array of them."""
        basic, room = self.typemap.basic, np.empty(self.size, np.uint8)
        copy(made := Span(room.ctypes.data, self.size // basic.size, basic.record.address, basic, room), self)
        return made

    def fill(self, values: np.ndarray) -> None:
        """Take the bytes of an array that has as many."""
        copy(self, span_of([np.ascontiguousarray(values).view(np.uint8), BYTE], False))


def is_in_place(spec: Any) -> bool:
    return (
        spec is None or spec is IN_PLACE or (type(spec) in (list, tuple) and spec[:1] and spec[0] is IN_PLACE)
    )


def _typemap(given: Any, memory: Memory) -> TypeMap:
    if isinstance(given, Datatype):
        if not given:
            raise ValueError("the buffer's datatype is DATATYPE_NULL, or has been freed")
        return given._committed()
    if isinstance(given, str):
        return BY_CODE[given]._committed()
    if given is not None:
        raise TypeError(f"a buffer's datatype must be an MPI.Datatype or a code, not {type(given).__name__}")
    if memory.code not in BY_CODE:
        raise BufferError(f"MPI has no datatype for elements of format {memory.code!r}; give one with them")
    return BY_CODE[memory.code]._committed()


def _fields(spec: Any) -> tuple[Any, Any, Any, Any]:
    """Give a buffer's object, counts, displacements and datatype. Those that it leaves out are None."""
    if not isinstance(spec, list | tuple):
        return spec, None, None, None
    if not 2 <= len(spec) <= 4:
        raise ValueError(f"a buffer as a list has 2 to 4 entries, not {len(spec)}")
    if len(spec) == 4:
        return tuple(spec)
    thing, counts, datatype = (*spec, None) if len(spec) == 2 else spec
    if len(spec) == 2 and isinstance(counts, Datatype | str):
        counts, datatype = None, counts
    counts, places = counts if isinstance(counts, tuple) and len(counts) == 2 else (counts, None)
    return thing, counts, places, datatype


def _items_in(size: int, typemap: TypeMap) -> int:
    if size and (typemap.extent <= 0 or size % typemap.extent):
        raise ValueError(f"a buffer of {size} bytes is no whole number of items of extent {typemap.extent}")
    return size and size // typemap.extent


def _checked(memory: Memory, offset: int, items: int, typemap: TypeMap) -> Span:
    """Make a span, unless it would reach outside the object."""
    if items < 0:
        raise ValueError(f"a buffer's count is {items}, which is negative")
    span = Span(memory.address + offset, items, typemap.record.address, typemap, memory.owner)
    low, high = span.bounds()
    if low < high and not max(memory.limits[0], 1) <= low < high <= memory.limits[1]:
        where = f"bytes {low - memory.address} to {high - memory.address} of a buffer that has {memory.size}"
        raise ValueError(f"{items} items of the datatype would take {where}")
    return span


def span_of(spec: Any, writes: bool, blocks: int = 1) -> Span:
    """Describe a buffer with one count. If it has several `blocks`, that count is of each."""
    if type(spec) is Span:
        return spec
    thing, count, place, datatype = _fields(spec)
    typemap = _typemap(datatype, memory := memory_of(thing, writes))
    offset = operator.index(place or 0) * typemap.extent
    if place and not 0 <= offset <= memory.size and thing is not BOTTOM:
        raise ValueError(f"the displacement {place} lies outside a buffer of {memory.size} bytes")
    if count is not None:
        return _checked(memory, offset, operator.index(count) * blocks, typemap)
    items = _items_in(memory.size - offset, typemap)
    if items % (blocks or 1):
        raise ValueError(f"a buffer of {items} items cannot be split evenly among {blocks} ranks")
    return _checked(memory, offset, items, typemap)


def equal_spans(spec: Any, writes: bool, blocks: int) -> list[Span]:
    whole = span_of(spec, writes, blocks)
    return [whole.part(i * whole.items // blocks, whole.items // blocks) for i in range(blocks)]


def vector_spans(spec: Any, writes: bool, blocks: int) -> list[Span]:
    """Describe a buffer with a count and a displacement for each block."""
    thing, counts, places, datatype = _fields(spec)
    typemap = _typemap(datatype, memory := memory_of(thing, writes))
    if counts is None:
        share, rest = divmod(_items_in(memory.size, typemap), blocks or 1)
        counts = [share + (i < rest) for i in range(blocks)]
    counts = integers(counts, blocks)
    if places is None:
        places = itertools.accumulate(counts, initial=0)
    else:
        places = (
            integers(places, blocks) if np.iterable(places) else itertools.count(0, operator.index(places))
        )
    return [_checked(memory, at * typemap.extent, count, typemap) for count, at in zip(counts, places)]


def typed_spans(spec: Sequence[Any], writes: bool, blocks: int) -> list[Span]:
    """Describe a buffer with a count, a displacement in bytes and a datatype for each block."""
    if not isinstance(spec, list | tuple):
        raise TypeError(f"expected a list of a buffer, counts, displacements and datatypes, not {spec!r:.40}")
    thing, counts, places, datatypes = _fields([spec[0], None, spec[1]] if len(spec) == 2 else spec)
    memory = memory_of(thing, writes)
    if thing is BOTTOM and (counts is None or places is None):
        raise ValueError("with BOTTOM, a buffer needs its counts and displacements")
    if len(datatypes) != blocks:
        raise ValueError(f"expected {blocks} datatypes, and got {len(datatypes)}")
    counts, places = (
        integers(1 if counts is None else counts, blocks),
        integers(0 if places is None else places, blocks),
    )
    return [
        _checked(memory, at, count, _typemap(datatype if count else BYTE, memory))
        for count, at, datatype in zip(counts, places, datatypes)
    ]


# Compiled code, which needs the GIL


@inline
def as_vector(arena: Arena, buffer: Buffer, element: ElementType, size: int) -> Buffer:
    buffer.element, buffer.size, buffer.ndim = element, size, 1
    buffer.shape = Words(allocate_unset(arena, 16))
    buffer.shape[0], buffer.shape[1] = size // element.size, element.size
    buffer.strides = Words(buffer.shape.address + 8)
    return buffer


@compiled
def buffer_of_span(arena: Arena, span: PyObject) -> Buffer:
    start, items = py.as_word(py.tuple_item(keep(arena, span), 0)), py.as_word(py.tuple_item(span, 1))
    record = TypeRecord(py.as_word(py.tuple_item(span, 2)))
    buffer, last = raw_bytes(arena, start, 0), (items - 1) * record.extent
    if items and record.size:
        buffer.low, buffer.high = start + min(last, 0) + record.low, start + max(last, 0) + record.high
        buffer.runs, buffer.contiguous = record.runs, not record.runs
        buffer.data = start if record.runs else buffer.low
    return as_vector(arena, buffer, record.element, items * record.size)


@compiled
def _copy(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    arena = on_stack(Arena)
    target, source = buffer_of_span(arena, args[0]), buffer_of_span(arena, args[1])
    copies.copy(target, 0, source, 0, min(target.size, source.size), False)
    release(arena)
    return py.new_reference(py.NONE)


def copy(target: Span, source: Span) -> None:
    """Copy as many bytes as the shorter has."""
    _copy.builtin(None)(target, source)


# Packing


def _packing(datatype: Datatype, typed: Any, packed: Any, position: int, packs: bool) -> int:
    items, room = span_of([typed, datatype], not packs), span_of([packed, BYTE], packs)
    if not 0 <= position <= room.size - items.size:
        raise MPIError(
            ERR_TRUNCATE, f"{items.size} bytes at {position} do not lie in a buffer of {room.size}"
        )
    part = room.part(position, items.size)
    copy(part, items) if packs else copy(items, part)
    return position + items.size


def _pack(self: Datatype, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
    return _packing(self, inbuf, outbuf, position, True)


def _unpack(self: Datatype, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
    return _packing(self, outbuf, inbuf, position, False)


Datatype.Pack, Datatype.Unpack = _pack, _unpack  # type: ignore[attr-defined]
