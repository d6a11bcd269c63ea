"""The plain data that compiled code leaves to Python: arrays, tensors, dtypes, unusual numbers and text."""

import ctypes
import math
import struct
import sys
from typing import Any

import numpy as np

from ..arrays import dtype_text
from ..numerics import dtypes
from ..numerics.dtypes import DType

MAX_BYTES = 1 << 30

_COMPLEX = struct.Struct("<dd")
_ARRAY = struct.Struct("<IB")  # the length of the dtype's text, and the number of axes
_ARRAY_TYPES = (np.ndarray, np.memmap, np.recarray)  # other subclasses hold more than their elements


def too_large() -> ValueError:
    return ValueError(f"the object is past the limit of {MAX_BYTES} bytes; send large arrays as arrays")


def _not_plain(what: str, remedy: str = "") -> TypeError:
    remedy = remedy or "use None, numbers, text, bytes, arrays, dtypes, and containers of them"
    return TypeError(f"{what} is not plain data; {remedy}, or pass pickle=True on every rank")


def _dtype_bytes(dtype: DType) -> bytes:
    if not (text := dtype_text.encode(dtype)):
        raise _not_plain(f"the dtype {dtype}")
    return text.encode()


def _array_bytes(tag: bytes, array: np.ndarray, room: int) -> bytes:
    if array.dtype.hasobject or not array.itemsize:
        raise _not_plain(f"an array of dtype {array.dtype}", "use its .tolist()")
    if array.nbytes > room:
        raise too_large()
    text, shape = _dtype_bytes(array.dtype), struct.pack(f"<{array.ndim}Q", *array.shape)
    return b"".join((tag, _ARRAY.pack(len(text), array.ndim), text, shape, array.tobytes()))


def _tensor_bytes(torch: Any, tensor: Any, room: int) -> bytes:
    name = str(tensor.dtype).removeprefix("torch.")
    is_known = name in dtypes.TABLE or name in dtypes.FLOAT8_BY_DLPACK.values()
    if not (is_known and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested):
        raise _not_plain(
            f"a {name} tensor on {tensor.device}, in {tensor.layout},", "use a dense one's .cpu()"
        )
    if tensor.nbytes > room:
        raise too_large()
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    if (
        tensor.numel()
        and (tensor.storage_offset() + reach) * tensor.itemsize >= tensor.untyped_storage().nbytes()
    ):
        raise TypeError("a tensor has no memory of its own, or too little")
    values = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    values.view(tensor.shape).copy_(tensor.detach())  # which resolves lazy views
    array = values.view(torch.uint8).numpy().view(dtypes.named(name))
    return _array_bytes(b"t", array.reshape(tensor.shape), room)


def encode(item: Any, room: int) -> bytes:
    kind, torch = type(item), sys.modules.get("torch")
    if kind is int:
        return b"i" + item.to_bytes(item.bit_length() // 8 + 1, "little", signed=True)
    if kind is complex:
        return b"c" + _COMPLEX.pack(item.real, item.imag)
    if kind is str:
        return b"s" + item.encode(errors="surrogatepass")
    if kind is bytearray:
        if len(item) > room:
            raise too_large()
        return b"B" + item
    if kind in _ARRAY_TYPES or isinstance(item, np.generic):
        return _array_bytes(b"a" if kind in _ARRAY_TYPES else b"g", np.asarray(item), room)
    if isinstance(item, np.dtype):
        return b"d" + _dtype_bytes(item)
    if kind is type and issubclass(item, np.generic):
        return b"k" + _dtype_bytes(np.dtype(item))
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return _tensor_bytes(torch, item, room)
    if torch and kind is torch.dtype:
        return b"D" + str(item).removeprefix("torch.").encode()
    raise _not_plain(f"an object of type {kind.__name__}")


def _array(data: memoryview) -> np.ndarray:
    length, ndim = _ARRAY.unpack_from(data)
    dtype, rest = dtype_text.decode(str(data[_ARRAY.size :][:length], "ascii")), data[_ARRAY.size + length :]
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
        case b"d":
            return dtype_text.decode(str(data, "ascii"))
        case b"k":
            return dtype_text.decode(str(data, "ascii")).type
        case b"t":
            return _tensor(_array(data))
        case b"D":
            return _torch_dtype(str(data, "ascii"))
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
