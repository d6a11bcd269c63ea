"""Plain data to bytes and back. Decoding builds only these types, and never more than the bytes hold."""

import math
import struct
from typing import Any

import numpy as np

from ..numerics import dtypes

MAX_DEPTH = 64
MAX_BYTES = 1 << 30

_COUNT, _FLOAT, _COMPLEX = struct.Struct("<Q"), struct.Struct("<d"), struct.Struct("<dd")
_CONSTANTS = {b"N": None, b"T": True, b"F": False}
_ARRAY_KINDS = "biufcSUmM"


def encode(value: Any) -> bytes:
    parts: list[bytes] = []
    size = 0

    def put(tag: bytes, count: int, data: Any = b"") -> None:
        nonlocal size
        size += 9 + (data.nbytes if isinstance(data, np.ndarray) else len(data))
        if size > MAX_BYTES:
            raise ValueError(
                f"the object is past the limit of {MAX_BYTES} bytes; send large arrays as arrays"
            )
        parts.extend((tag, _COUNT.pack(count), data.tobytes() if isinstance(data, np.ndarray) else data))

    def visit(item: Any, depth: int) -> None:
        kind = type(item)
        if item is None or kind is bool:
            put(b"N" if item is None else b"T" if item else b"F", 0)
        elif kind is int:
            length = item.bit_length() // 8 + 1
            put(b"i", length, item.to_bytes(length, "little", signed=True))
        elif kind is float:
            put(b"f", 8, _FLOAT.pack(item))
        elif kind is complex:
            put(b"c", 16, _COMPLEX.pack(item.real, item.imag))
        elif kind in (str, bytes, bytearray):
            data = item.encode(errors="surrogatepass") if kind is str else item
            put(b"s" if kind is str else b"b" if kind is bytes else b"B", len(data), data)
        elif kind is np.ndarray or isinstance(item, np.generic):
            array = np.asarray(item)
            if dtypes.kind(array.dtype) not in _ARRAY_KINDS:
                raise TypeError(f"an array of dtype {array.dtype} is not plain data")
            put(b"a" if kind is np.ndarray else b"g", array.ndim)
            visit("bfloat16" if dtypes.is_bfloat16(array.dtype) else array.dtype.str, depth)
            for length in array.shape:
                put(b"n", length)
            put(b"b", array.nbytes, array)
        elif isinstance(item, dict | list | tuple):
            if depth == MAX_DEPTH:
                raise ValueError(
                    f"the object is nested past the limit of {MAX_DEPTH} levels, or contains itself"
                )
            put(b"d" if isinstance(item, dict) else b"l" if isinstance(item, list) else b"t", len(item))
            for child in (part for pair in item.items() for part in pair) if isinstance(item, dict) else item:
                visit(child, depth + 1)
        else:
            raise TypeError(
                f"an object of type {kind.__name__} is not plain data; use None, numbers, text, bytes, "
                "NumPy arrays, and lists, tuples and dicts of them"
            )

    visit(value, 0)
    return b"".join(parts)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = memoryview(data), 0

    def take(self, size: int) -> memoryview:
        self.position += size
        if self.position > len(self.data):
            raise ValueError("it ends early")
        return self.data[self.position - size : self.position]

    def head(self) -> tuple[bytes, int]:
        head = self.take(9)
        return bytes(head[:1]), _COUNT.unpack(head[1:])[0]

    def array(self, ndim: int) -> np.ndarray:
        name = str(self.take(self.head()[1]), "ascii")
        if name != "bfloat16" and not (
            name[1:2] in _ARRAY_KINDS and name[2:].partition("[")[0].isdigit() and "," not in name
        ):
            raise ValueError("an array's dtype is not plain")
        dtype = dtypes.named(name) if name == "bfloat16" else np.dtype(name)
        shape = [self.head()[1] for _ in range(min(ndim, 65))]
        data = self.take(self.head()[1])
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise ValueError("an array's size and shape differ")
        return np.frombuffer(data, dtype).reshape(shape).copy()

    def value(self, depth: int) -> Any:
        tag, count = self.head()
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in b"ltd":
            if depth == MAX_DEPTH:
                raise ValueError("it is nested too deeply")
            items = [self.value(depth + 1) for _ in range(2 * count if tag == b"d" else count)]
            return (
                items if tag == b"l" else tuple(items) if tag == b"t" else dict(zip(items[::2], items[1::2]))
            )
        if tag in b"ag":
            return self.array(count) if tag == b"a" else self.array(0)[()]
        data = self.take(count)
        match tag:
            case b"i":
                return int.from_bytes(data, "little", signed=True)
            case b"f":
                return _FLOAT.unpack(data)[0]
            case b"c":
                return complex(*_COMPLEX.unpack(data))
            case b"s":
                return str(data, "utf-8", "surrogatepass")
            case b"b" | b"B":
                return bytes(data) if tag == b"b" else bytearray(data)
        raise ValueError("it holds an unknown type")


def decode(data: bytes) -> Any:
    reader = _Reader(data)
    try:
        value = reader.value(0)
        if reader.position != len(data):
            raise ValueError("bytes follow its end")
    except (ValueError, TypeError, OverflowError, SystemError, struct.error) as error:
        raise ValueError(f"malformed object: {error}") from error
    return value
