"""The plain data that compiled code leaves to Python: arrays, NumPy scalars, and unusual numbers and text."""

import ctypes
import math
import struct
from typing import Any

import numpy as np

from ..numerics import dtypes

MAX_BYTES = 1 << 30

_COMPLEX = struct.Struct("<dd")
_ARRAY = struct.Struct("<32pB")  # the dtype's name and the number of axes; then their lengths, and the bytes
_ARRAY_KINDS = "biufcSUmM"


def too_large() -> ValueError:
    return ValueError(f"the object is past the limit of {MAX_BYTES} bytes; send large arrays as arrays")


def encode(item: Any, room: int) -> bytes:
    kind = type(item)
    if kind is int:
        return b"i" + item.to_bytes(item.bit_length() // 8 + 1, "little", signed=True)
    if kind is complex:
        return b"c" + _COMPLEX.pack(item.real, item.imag)
    if kind is str:
        return b"s" + item.encode(errors="surrogatepass")
    if kind is not bytearray and kind is not np.ndarray and not isinstance(item, np.generic):
        raise TypeError(
            f"an object of type {kind.__name__} is not plain data; use None, numbers, text, bytes, "
            "NumPy arrays, and lists, tuples and dicts of them"
        )
    array = np.asarray(item)
    if dtypes.kind(array.dtype) not in _ARRAY_KINDS:
        raise TypeError(f"an array of dtype {array.dtype} is not plain data")
    if array.nbytes > room:
        raise too_large()
    if kind is bytearray:
        return b"B" + item
    name = "bfloat16" if dtypes.is_bfloat16(array.dtype) else array.dtype.str
    head = _ARRAY.pack(name.encode(), array.ndim) + struct.pack(f"<{array.ndim}Q", *array.shape)
    return b"".join((b"a" if kind is np.ndarray else b"g", head, array.tobytes()))


def _array(data: memoryview) -> np.ndarray:
    encoded, ndim = _ARRAY.unpack_from(data)
    name, shape = encoded.decode("ascii"), struct.unpack_from(f"<{ndim}Q", data, _ARRAY.size)
    if name != "bfloat16" and not (
        name[1:2] in _ARRAY_KINDS and name[2:].partition("[")[0].isdigit() and "," not in name
    ):
        raise ValueError("an array's dtype is not plain")
    dtype, body = dtypes.named(name) if name == "bfloat16" else np.dtype(name), data[_ARRAY.size + 8 * ndim :]
    if len(body) != math.prod(shape) * dtype.itemsize:
        raise ValueError("an array's size and shape differ")
    return np.frombuffer(body, dtype).reshape(shape).copy()


def _value(tag: bytes, data: memoryview) -> Any:
    match tag:
        case b"i":
            return int.from_bytes(data, "little", signed=True)
        case b"c":
            return complex(*_COMPLEX.unpack(data))
        case b"s":
            return str(data, "utf-8", "surrogatepass")
        case b"B":
            return bytearray(data)
        case b"a":
            return _array(data)
        case b"g":
            return _array(data)[()]
    raise ValueError("it holds an unknown type")


_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


def decode(start: int, size: int) -> Any:
    data = _memory(start, size, _READ_ONLY)
    try:
        return _value(bytes(data[:1]), data[1:])
    except (ValueError, TypeError, OverflowError, SystemError, struct.error) as error:
        raise ValueError(f"malformed object: {error}") from None
