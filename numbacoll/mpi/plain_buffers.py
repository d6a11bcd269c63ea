"""Reads the commonest forms of a buffer in compiled code, with the GIL. It leaves all others to `spans`."""

from ..buffers.buffer import NO_BUFFER, OPAQUE, Buffer
from ..collectives.vector import Blocks
from ..jit.functions import compiled, constant, inline, text
from ..jit.structs import PyObject
from ..pyobjects import capi as py
from ..pyobjects.arena import Arena, adopt, keep, raw_bytes
from ..pyobjects.describe import NDARRAY, X, describe, integer_attribute
from .datatypes import BYTE, Datatype
from .spans import Span, as_vector, buffer_of_span
from .typemaps import TypeRecord

_SPAN, _DATATYPE, _RECORD = constant("MPI span", Span), constant("MPI datatype", Datatype), text("_record")
_BYTEARRAY, _TOLIST = constant("bytearray", bytearray), text("tolist")
_BYTE = constant("MPI byte", BYTE)
BYTE._committed()


@inline
def _item(items: PyObject, index: int) -> PyObject:
    return py.list_item(items, index) if py.type_of(items) == py.LIST else py.tuple_item(items, index)


@inline
def _record_of(datatype: PyObject) -> TypeRecord:
    return TypeRecord(integer_attribute(datatype, _RECORD) if py.type_of(datatype) == _DATATYPE else 0)


@inline
def _memory(arena: Arena, x: PyObject, writes: bool) -> Buffer:
    if py.type_of(x) == NDARRAY:
        buffer = describe(arena, x, X, only_moves=True)
        return buffer if buffer.contiguous and (buffer.writeable or not writes) else NO_BUFFER
    if py.type_of(x) == py.BYTES and not writes:
        return raw_bytes(arena, py.bytes_start(x), py.bytes_size(x))
    if py.type_of(x) == _BYTEARRAY:
        adopt(arena, py.memoryview_of(x))  # which keeps it from being resized
        return raw_bytes(arena, py.bytearray_start(x), py.bytearray_size(x))
    return NO_BUFFER


@inline
def _typed_memory(arena: Arena, x: PyObject, record: TypeRecord, writes: bool) -> Buffer:
    """Describe all of an object, with the elements of any datatype. That must be one number."""
    buffer = _memory(arena, x, writes)
    if buffer and not record and not buffer.element:
        record = _record_of(_BYTE)
    if not buffer or (record and (record.runs or record.low or record.size != record.element.size)):
        return NO_BUFFER
    if not record and buffer.element.index == OPAQUE:
        return NO_BUFFER
    buffer.low, buffer.high = buffer.data, buffer.data + buffer.size
    return as_vector(arena, buffer, record.element if record else buffer.element, buffer.size)


@inline
def _is_sequence(thing: PyObject) -> bool:
    return py.type_of(thing) == py.LIST or py.type_of(thing) == py.TUPLE


@compiled
def plain_buffer(arena: Arena, spec: PyObject, writes: bool, blocks: int) -> Buffer:
    """Describe a `Span`, or one of the commonest forms of a buffer. For any other, give null."""
    x, count, record = spec, -1, TypeRecord(0)
    if py.type_of(spec) == _SPAN:
        return buffer_of_span(arena, spec)
    if _is_sequence(spec):
        length = py.length_of(spec)
        record = _record_of(_item(spec, length - 1)) if 2 <= length <= 3 else TypeRecord(0)
        count = py.as_natural(_item(spec, 1)) if length == 3 else -1
        if not record or (length == 3 and count < 0):
            return NO_BUFFER
        x = keep(arena, _item(spec, 0))  # the list may change while a call is pending
    buffer = _typed_memory(arena, x, record, writes)
    if not buffer:
        return NO_BUFFER
    unit = blocks * buffer.element.size
    if count < 0:
        return NO_BUFFER if buffer.size % unit else buffer
    if count > buffer.size // unit:
        return NO_BUFFER
    buffer.size, buffer.high, buffer.shape[0] = count * unit, buffer.data + count * unit, count * blocks
    return buffer


@inline
def _listed(arena: Arena, given: PyObject, length: int) -> PyObject:
    """Give a list or tuple of that length for one of those or an array, or else null."""
    items = adopt(arena, py.call_method(given, _TOLIST)) if py.type_of(given) == NDARRAY else given
    return items if _is_sequence(items) and py.length_of(items) == length else py.NULL


@compiled
def plain_blocks(arena: Arena, spec: PyObject, writes: bool, blocks: Blocks, count: int) -> Buffer:
    """Fill the blocks from the commonest forms of a buffer with counts, and give all of it; or else null."""
    length = py.length_of(spec) if _is_sequence(spec) else 0
    record = _record_of(_item(spec, length - 1)) if 3 <= length <= 4 else TypeRecord(0)
    if length != 2 and not record:
        return NO_BUFFER
    counts, places = _item(spec, 1), _item(spec, 2) if length == 4 else py.NONE
    if length < 4 and py.type_of(counts) == py.TUPLE and py.tuple_size(counts) == 2:
        counts, places = py.tuple_item(counts, 0), py.tuple_item(counts, 1)
    counts, places = (
        _listed(arena, counts, count),
        places if places == py.NONE else _listed(arena, places, count),
    )
    buffer = (
        _typed_memory(arena, keep(arena, _item(spec, 0)), record, writes) if counts and places else NO_BUFFER
    )
    end = 0
    for rank in range(count if buffer else 0):
        items, start = (
            py.as_natural(_item(counts, rank)),
            end if places == py.NONE else py.as_natural(_item(places, rank)),
        )
        if not (0 <= start <= buffer.shape[0] and 0 <= items <= buffer.shape[0] - start):
            return NO_BUFFER
        block, end = blocks[rank], start + items
        block.buffer, block.offset, block.rows = (
            buffer,
            start * buffer.element.size,
            items * buffer.element.size,
        )
    return buffer
