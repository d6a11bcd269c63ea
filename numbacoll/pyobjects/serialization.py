"""Converts plain data to msgpack and back. Decoding builds only these types, and never runs a peer's code.

What msgpack lacks is an extension type. A tuple or set is a list whose first item is an empty one of those.
"""

import math
import struct
import sys
from typing import Any, NoReturn

import msgpack
import numpy as np

from ..arrays import dtype_text
from ..buffers.buffer import Buffer
from ..jit.functions import callback, compiled, constant, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import PyObject, Struct
from ..numerics import dtypes
from ..numerics.dtypes import DType
from . import capi as py
from .arena import Arena, adopt, raw_bytes

MAX_BYTES = 1 << 30
MAX_DEPTH = 64

_CONTAINERS = (tuple, set, frozenset)  # their codes are their indices
_INTEGER, _COMPLEX, _BYTEARRAY, _ARRAY, _SCALAR, _DTYPE, _SCALAR_TYPE, _TENSOR, _TORCH_DTYPE = range(3, 12)
_MARKS = [(kind, msgpack.ExtType(code, b"")) for code, kind in enumerate(_CONTAINERS)]
_TWO_DOUBLES = struct.Struct("<dd")
_ARRAY_HEAD = struct.Struct("<IB")  # the length of the dtype's text, and the number of axes
_ARRAY_TYPES = (np.ndarray, np.memmap, np.recarray)  # other subclasses hold more than their elements
_BYTEARRAY_TYPE, _MEMORYVIEW_TYPE = constant("bytearray", bytearray), constant("memoryview", memoryview)


# Limits. msgpack has none of its own, so a walk in compiled code comes first.


class _Measure(Struct):
    size: int  # at least
    has_buffers: bool  # which msgpack would take for bytes


def _too_large() -> ValueError:
    return ValueError(f"the object is past the limit of {MAX_BYTES} bytes; send large arrays as arrays")


@callback
def _refuse(size: int) -> NoReturn:
    if size > MAX_BYTES:
        raise _too_large()
    raise ValueError(f"the object is nested past the limit of {MAX_DEPTH} levels, or contains itself")


@inline
def _measure_item(measure: _Measure, item: PyObject, depth: int) -> None:
    kind = py.type_of(item)
    if kind == py.STR or kind == py.BYTES:
        measure.size += py.length_of(item)
    elif kind != py.FLOAT and kind != py.INT:
        measure.has_buffers |= kind == _BYTEARRAY_TYPE or kind == _MEMORYVIEW_TYPE
        _measure(measure, item, depth)


@compiled
def _measure(measure: _Measure, node: PyObject, depth: int) -> None:
    """Add a container's items to the measure, and raise once that is past a limit. It needs the GIL."""
    kind, cursor = py.type_of(node), on_stack(py.DictCursor)
    is_list, is_dict = py.is_subtype(kind, py.LIST) != 0, py.is_subtype(kind, py.DICT) != 0
    if not (is_list or is_dict or py.is_subtype(kind, py.TUPLE)):
        return
    count = py.dict_size(node) if is_dict else py.list_size(node) if is_list else py.tuple_size(node)
    measure.size += 8 * count
    if depth == MAX_DEPTH or measure.size > MAX_BYTES:
        _refuse(measure.size)
    while is_dict and py.advance_cursor(node, cursor):
        _measure_item(measure, cursor.key, depth + 1)
        _measure_item(measure, cursor.item, depth + 1)
    for i in range(0 if is_dict else count):
        _measure_item(measure, py.list_item(node, i) if is_list else py.tuple_item(node, i), depth + 1)


# Encoding


def _not_plain(what: str, remedy: str = "") -> TypeError:
    remedy = remedy or "use None, numbers, text, bytes, arrays, dtypes, and containers of them"
    return TypeError(f"{what} is not plain data; {remedy}, or pass pickle=True on every rank")


def _dtype_bytes(dtype: DType) -> bytes:
    if not (text := dtype_text.encode(dtype)):
        raise _not_plain(f"the dtype {dtype}")
    return text.encode()


def _array_bytes(array: np.ndarray, room: int) -> bytes:
    if array.dtype.hasobject or not array.itemsize:
        raise _not_plain(f"an array of dtype {array.dtype}", "use its .tolist()")
    if array.nbytes > room:
        raise _too_large()
    text, shape = _dtype_bytes(array.dtype), struct.pack(f"<{array.ndim}Q", *array.shape)
    return b"".join((_ARRAY_HEAD.pack(len(text), array.ndim), text, shape, array.tobytes()))


def _tensor_bytes(torch: Any, tensor: Any, room: int) -> bytes:
    name = str(tensor.dtype).removeprefix("torch.")
    is_known = name in dtypes.TABLE or name in dtypes.FLOAT8_BY_DLPACK.values()
    if not (is_known and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested):
        raise _not_plain(
            f"a {name} tensor on {tensor.device}, in {tensor.layout},", "use a dense one's .cpu()"
        )
    if tensor.nbytes > room:
        raise _too_large()
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    if (
        tensor.numel()
        and (tensor.storage_offset() + reach) * tensor.itemsize >= tensor.untyped_storage().nbytes()
    ):
        raise TypeError("a tensor has no memory of its own, or too little")
    values = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    values.view(tensor.shape).copy_(tensor.detach())  # which resolves lazy views
    array = values.view(torch.uint8).numpy().view(dtypes.named(name))
    return _array_bytes(array.reshape(tensor.shape), room)


def _extension(item: Any, room: int) -> tuple[int, bytes]:
    """Give the code and bytes of what is no container, and no type of msgpack's own."""
    kind, torch = type(item), sys.modules.get("torch")
    if kind is int:
        return _INTEGER, item.to_bytes(item.bit_length() // 8 + 1, "little", signed=True)
    if kind is complex:
        return _COMPLEX, _TWO_DOUBLES.pack(item.real, item.imag)
    if kind is bytearray:
        if len(item) > room:
            raise _too_large()
        return _BYTEARRAY, bytes(item)
    if kind in _ARRAY_TYPES or isinstance(item, np.generic):
        return _ARRAY if kind in _ARRAY_TYPES else _SCALAR, _array_bytes(np.asarray(item), room)
    if isinstance(item, np.dtype):
        return _DTYPE, _dtype_bytes(item)
    if kind is type and issubclass(item, np.generic):
        return _SCALAR_TYPE, _dtype_bytes(np.dtype(item))
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return _TENSOR, _tensor_bytes(torch, item, room)
    if torch and kind is torch.dtype:
        return _TORCH_DTYPE, str(item).removeprefix("torch.").encode()
    raise _not_plain(f"an object of type {kind.__name__}")


class _Encoder:
    def __init__(self) -> None:
        self.room = 0  # the bytes that arrays and the like may still take
        self.pack = msgpack.Packer(
            default=self.convert, strict_types=True, unicode_errors="surrogatepass"
        ).pack

    def convert(self, item: Any) -> Any:
        for kind, mark in _MARKS:
            if isinstance(item, kind):
                return [mark, *item]
        if isinstance(item, dict | list):
            return dict(item.items()) if isinstance(item, dict) else list(item)
        code, data = _extension(item, self.room)
        self.room -= len(data)
        return msgpack.ExtType(code, data)

    def without_buffers(self, item: Any) -> Any:
        if isinstance(item, dict):
            return {key: self.without_buffers(own) for key, own in item.items()}
        if isinstance(item, list | tuple) and not isinstance(item, msgpack.ExtType):
            return list(map(self.without_buffers, self.convert(item)))
        return self.convert(item) if isinstance(item, bytearray | memoryview) else item


_idle: list[_Encoder] = []  # making one takes longer than encoding a small object
_KEPT_BYTES = 1 << 20  # an encoder keeps the memory of its largest object


@callback
def _pack(value: Any, room: int, has_buffers: int) -> Any:
    try:
        encoder = _idle.pop()
    except IndexError:
        encoder = _Encoder()
    encoder.room = room
    data = encoder.pack(encoder.without_buffers(value) if has_buffers else value)
    if len(data) <= _KEPT_BYTES:
        _idle.append(encoder)
    else:
        del encoder.pack  # which ends their cycle, so that the memory goes at once
    return data


def pack(value: Any) -> bytes:
    """Encode plain data that numbacoll has put together itself, so that it needs no limit."""
    return _pack.function(value, sys.maxsize, False)


def is_dtype(value: Any) -> bool:
    is_scalar_type = type(value) is type and issubclass(value, np.generic)
    return (
        is_scalar_type
        or isinstance(value, np.dtype)
        or type(value) is getattr(sys.modules.get("torch"), "dtype", None)
    )


@compiled
def encode(arena: Arena, value: PyObject) -> Buffer:
    """Give a value's bytes, which the arena keeps. It needs the GIL."""
    measure = on_stack(_Measure)
    _measure_item(measure, value, 0)
    if measure.size > MAX_BYTES:
        _refuse(measure.size)
    data = adopt(arena, _pack(value, MAX_BYTES - measure.size, measure.has_buffers))
    return raw_bytes(arena, py.bytes_start(data), py.bytes_size(data))


# Decoding


def _array(data: memoryview) -> np.ndarray:
    length, ndim = _ARRAY_HEAD.unpack_from(data)
    dtype, rest = (
        dtype_text.decode(str(data[_ARRAY_HEAD.size :][:length], "ascii")),
        data[_ARRAY_HEAD.size + length :],
    )
    shape, body = struct.unpack_from(f"<{ndim}Q", rest), rest[8 * ndim :]
    if len(body) != math.prod(shape) * dtype.itemsize:
        raise ValueError("an array's size and shape differ")
    return np.frombuffer(body, dtype).reshape(shape).copy()


def _torch_dtype(name: str) -> Any:
    import torch

    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"PyTorch has no dtype {name[:40]!r}")
    return dtype


def _tensor(array: np.ndarray) -> Any:
    import torch

    tensor = torch.empty(array.shape, dtype=_torch_dtype(array.dtype.name), device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = array.reshape(-1).view(np.uint8)
    return tensor


_DECODERS: dict[int, Any] = {
    _INTEGER: lambda data: int.from_bytes(data, "little", signed=True),
    _COMPLEX: lambda data: complex(*_TWO_DOUBLES.unpack(data)),
    _BYTEARRAY: bytearray,
    _ARRAY: _array,
    _SCALAR: lambda data: _array(data)[()],
    _DTYPE: lambda data: dtype_text.decode(str(data, "ascii")),
    _SCALAR_TYPE: lambda data: dtype_text.decode(str(data, "ascii")).type,
    _TENSOR: lambda data: _tensor(_array(data)),
    _TORCH_DTYPE: lambda data: _torch_dtype(str(data, "ascii")),
}


def _from_extension(code: int, data: bytes) -> Any:
    return _CONTAINERS[code] if 0 <= code < _INTEGER else _DECODERS[code](memoryview(data))


def _from_list(items: list[Any]) -> Any:
    return items[0](items[1:]) if items and type(items[0]) is type and items[0] in _CONTAINERS else items


_READ_ONLY = 0x100


@callback
def _unpack(data: Any) -> Any:
    try:
        return msgpack.unpackb(
            data,
            ext_hook=_from_extension,
            list_hook=_from_list,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except (ValueError, TypeError, KeyError, OverflowError, SystemError, struct.error) as error:
        raise ValueError(f"malformed object: {error}") from None


unpack = _unpack.function


@compiled
def decode(arena: Arena, start: int, size: int) -> PyObject:
    """Give the value in those bytes, which the arena keeps. It needs the GIL."""
    return adopt(arena, _unpack(adopt(arena, py.new_memoryview(start, size, _READ_ONLY))))
