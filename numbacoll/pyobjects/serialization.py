"""Plain data to bytes and back. Decoding builds only these types, and never more than the bytes hold.

Each value is a tag, a word, and for some, bytes or values behind them. Compiled code walks the common
types, and `rare_objects` has the rest.
"""

from typing import Any, NoReturn

from ..buffers.buffer import Buffer
from ..jit.functions import callback, compiled, constant, inline
from ..jit.intrinsics import copy_bytes, on_stack
from ..jit.structs import Array, PyObject, Struct, UInt8, Words
from . import capi as py
from . import rare_objects
from .arena import Arena, adopt, allocate, keep, raw_bytes
from .rare_objects import MAX_BYTES

MAX_DEPTH = 64
_NONE, _BOOL, _INT, _FLOAT, _TEXT, _BYTES, _RARE, _LIST, _TUPLE, _SET, _FROZEN_SET, _DICT = range(12)
_HEAD = 9  # the bytes of a tag and its word
_FIRST_BYTES = 512
_SET_TYPE, _FROZEN_SET_TYPE = constant("set", set), constant("frozenset", frozenset)
_Tags, _Floats = Array[UInt8], Array[float]


class _Cursor(Struct):
    arena: Arena
    start: int
    position: int
    end: int
    storage: PyObject  # a bytearray, once the first bytes are too few


# Encoding


@callback
def _too_large() -> NoReturn:
    raise rare_objects.too_large()


@callback
def _too_deep() -> NoReturn:
    raise ValueError(f"the object is nested past the limit of {MAX_DEPTH} levels, or contains itself")


@compiled
def _grow(out: _Cursor, more: int) -> None:
    used = out.position - out.start
    if used + more > MAX_BYTES:
        _too_large()
    size = min(used + more + (used + more) // 2, MAX_BYTES)
    if out.storage:
        py.resize_bytearray(out.storage, size)
    else:
        out.storage = adopt(out.arena, py.new_bytearray(0, size))
        copy_bytes(py.bytearray_start(out.storage), out.start, used)
    out.start = py.bytearray_start(out.storage)
    out.position, out.end = out.start + used, out.start + size


@inline
def _put(out: _Cursor, tag: int, word: int, room: int = 0) -> None:
    """`room` is for what will follow."""
    if out.position + _HEAD + room > out.end:
        _grow(out, _HEAD + room)
    _Tags(out.position)[0], Words(out.position + 1)[0] = tag, word
    out.position += _HEAD


@inline
def _put_bytes(out: _Cursor, tag: int, start: int, size: int) -> None:
    _put(out, tag, size, size)
    copy_bytes(out.position, start, size)
    out.position += size


@callback
def _simplify(item: Any, room: int) -> Any:
    """A dict, list or tuple for one of their subclasses, and a tuple for a set; otherwise its bytes."""
    if isinstance(item, dict):
        return dict(item.items())
    if isinstance(item, list | tuple | set | frozenset):
        return list(item) if isinstance(item, list) else tuple(item)
    return rare_objects.encode(item, room)


@compiled
def _encode_container(out: _Cursor, node: PyObject, depth: int) -> None:
    if depth == MAX_DEPTH:
        _too_deep()
    keep(out.arena, node)  # another thread may take it out of its own container meanwhile
    if py.type_of(node) == py.DICT:
        cursor, count, head = on_stack(py.DictCursor), 0, out.position - out.start
        _put(out, _DICT, 0)
        while py.advance_cursor(node, cursor):
            item = keep(out.arena, cursor.item)
            _encode(out, cursor.key, depth + 1)
            _encode(out, item, depth + 1)
            count += 1
        Words(out.start + head + 1)[0] = count
        return
    is_list = py.type_of(node) == py.LIST
    count = py.list_size(node) if is_list else py.tuple_size(node)
    _put(out, _LIST if is_list else _TUPLE, count, count * _HEAD)
    for i in range(count):
        _encode(out, py.list_item(node, i) if is_list else py.tuple_item(node, i), depth + 1)


@compiled
def _encode(out: _Cursor, item: PyObject, depth: int) -> None:
    kind, size, overflow = py.type_of(item), on_stack(Words, 1), on_stack(py.Int32s, 1)
    if kind == py.FLOAT:
        _put(out, _FLOAT, 0)
        _Floats(out.position - 8)[0] = py.as_float(item)
        return
    if kind == py.INT:
        word = py.as_checked_word(item, overflow)
        if not overflow[0]:
            return _put(out, _INT, word)
    elif kind == py.STR:
        start = py.as_utf8(item, size)
        if start:
            return _put_bytes(out, _TEXT, start, size[0])
        py.clear_exception()
    elif kind == py.BYTES:
        return _put_bytes(out, _BYTES, py.bytes_start(item), py.bytes_size(item))
    elif kind == py.BOOL or item == py.NONE:
        return _put(out, _BOOL if kind == py.BOOL else _NONE, item == py.TRUE)
    elif kind == py.DICT or kind == py.LIST or kind == py.TUPLE:
        return _encode_container(out, item, depth)
    simple = adopt(out.arena, _simplify(item, MAX_BYTES - (out.position - out.start)))
    if py.type_of(simple) == py.BYTES:
        return _put_bytes(out, _RARE, py.bytes_start(simple), py.bytes_size(simple))
    head = out.position - out.start
    _encode_container(out, simple, depth)
    if py.is_subtype(kind, _SET_TYPE) or py.is_subtype(kind, _FROZEN_SET_TYPE):
        _Tags(out.start + head)[0] = _SET if py.is_subtype(kind, _SET_TYPE) else _FROZEN_SET
    return None


@compiled
def encode(arena: Arena, value: PyObject) -> Buffer:
    out = on_stack(_Cursor)
    out.arena, out.start = arena, allocate(arena, _FIRST_BYTES)
    out.position, out.end = out.start, out.start + _FIRST_BYTES
    _encode(out, value, 0)
    return raw_bytes(arena, out.start, out.position - out.start)


# Decoding


@callback
def _malformed() -> NoReturn:
    raise ValueError("malformed object")


@callback
def _decode_rare(start: int, size: int) -> Any:
    return rare_objects.decode(start, size)


@callback
def _as_set(kind: Any, items: Any) -> Any:
    try:
        return kind(items)
    except TypeError:
        _malformed()


@compiled
def _decode_container(data: _Cursor, tag: int, count: int, depth: int) -> PyObject:
    if depth == MAX_DEPTH or not 0 <= count <= (data.end - data.position) // _HEAD:
        _malformed()
    if tag != _DICT:
        node = adopt(data.arena, py.new_list(count))
        for i in range(count):
            py.fill_list(node, i, _decode(data, depth + 1))
        if tag == _SET or tag == _FROZEN_SET:
            return _as_set(_SET_TYPE if tag == _SET else _FROZEN_SET_TYPE, node)
        return py.new_reference(node) if tag == _LIST else py.as_tuple(node)
    node = adopt(data.arena, py.new_dict())
    for _ in range(count):
        key = adopt(data.arena, _decode(data, depth + 1))
        item = _decode(data, depth + 1)
        unhashable = py.set_dict_item(node, key, item)
        py.decref(item)
        if unhashable:
            py.clear_exception()
            _malformed()
    return py.new_reference(node)


@compiled
def _decode(data: _Cursor, depth: int) -> PyObject:
    """A new reference."""
    start = data.position + _HEAD
    if start > data.end:
        _malformed()
    tag, word = _Tags(data.position)[0], Words(start - 8)[0]
    data.position = start
    if tag == _FLOAT:
        return py.new_float(_Floats(start - 8)[0])
    if tag == _INT:
        return py.new_int(word)
    if tag <= _BOOL:
        return py.new_reference(py.NONE if tag == _NONE else py.TRUE if word else py.FALSE)
    if _LIST <= tag <= _DICT:
        return _decode_container(data, tag, word, depth)
    if tag > _DICT or not 0 <= word <= data.end - start:
        _malformed()
    data.position += word
    if tag == _TEXT:
        return py.new_string(start, word)
    return py.new_bytes(start, word) if tag == _BYTES else _decode_rare(start, word)


@compiled
def decode(arena: Arena, start: int, size: int) -> PyObject:
    """The arena owns the result."""
    data = on_stack(_Cursor)
    data.arena, data.position, data.end = arena, start, start + size
    value = adopt(arena, _decode(data, 0))
    if data.position != data.end:
        _malformed()
    return value
