"""From an argument to a `Buffer`, in compiled code. Each argument is checked here, once."""

import sys
from typing import Any, NoReturn

import numpy as np

from ..jit import cpython as py
from ..jit.cpython import NULL
from ..jit.functions import callback, compiled, constant, early, inline, text
from ..jit.intrinsics import call_c, on_stack
from ..jit.structs import Int32, PyObject, Words
from ..numerics import dtypes
from . import dlpack, intake, kinds, views
from .arena import Arena, adopt, allocate
from .buffers import Buffer, Element, element_named, element_of, lay_out
from .device import CPU, CUDA, DeviceArray, number_of
from .views import Label

NDARRAY = constant("ndarray", np.ndarray)
X, OUT = text("x"), text("out")
_NP_ARRAY = constant("np.array", np.array)
_MASK, _IS_NEG, _IS_CONJ = text("mask"), text("is_neg"), text("is_conj")
_DATA, _PTR, _DEVICE_ID = text("data"), text("ptr"), text("device_id")
_SHAPE, _STRIDES, _DTYPE = text("shape"), text("strides"), text("dtype")
_WRITEABLE = 0x400
_DLPACK_CPU, _DLPACK_COMPLEX = 1, 5
_CUDA = number_of(CUDA)

_by_dtype: dict[Any, int] = {}
_by_dlpack: dict[int, int] = {}
_BY_DTYPE, _BY_DLPACK = constant("elements by dtype", _by_dtype), constant("elements by DLPack", _by_dlpack)


class _NdArray(py.Header):
    """NumPy's stable ABI."""

    data: int
    ndim: Int32
    shape: Words
    strides: Words
    base: PyObject
    dtype: PyObject
    flags: Int32


def _check_offsets() -> None:
    array = np.broadcast_to(np.zeros(6, np.int16)[::2], (5, 3))
    seen = _NdArray(id(array))
    found = seen.data, seen.ndim, seen.dtype.address, seen.flags
    if found != (array.ctypes.data, 2, id(array.dtype), array.flags.num) or (
        seen.shape.first(2) + seen.strides.first(2) != [5, 3, 0, 4]
    ):
        raise ImportError(f"numbacoll does not know how NumPy {np.__version__} lays out its arrays")


_check_offsets()


@callback
def _learn_dtype(buffer: Buffer, dtype: Any) -> Element:
    dtypes.check(dtype, Label(buffer))
    _by_dtype[dtype] = element_of(dtype).address
    return element_of(dtype)


@inline
def _set_element(buffer: Buffer, dtype: PyObject) -> None:
    element = Element(py.recall(_BY_DTYPE, dtype))
    buffer.element = element if element else _learn_dtype(buffer, dtype)


@early
@compiled
def _read_ndarray(arena: Arena, buffer: Buffer, x: PyObject) -> None:
    array = _NdArray(x.address)
    _set_element(buffer, array.dtype)
    buffer.array, buffer.data, buffer.writeable = x, array.data, array.flags & _WRITEABLE != 0
    lay_out(arena, buffer, array.ndim, array.shape, array.strides, 1)


@callback
def _learn_dlpack_dtype(key: int) -> Element:
    """Null for one that we do not take."""
    if (name := dtypes.BY_DLPACK.get(divmod(key, 256))) is None:
        return Element(0)
    _by_dlpack[key] = element_named(name).address
    return element_named(name)


@compiled
def _read_tensor(arena: Arena, buffer: Buffer, export: int) -> bool:
    """False unless it is an ordinary tensor on the CPU. Python then deals with it, or says what is wrong."""
    x, tensor = buffer.given, on_stack(dlpack.Tensor)
    if call_c(export, x, tensor):
        py.clear_exception()
        return False
    if tensor.device_type != _DLPACK_CPU or tensor.lanes != 1:
        return False
    key = 256 * tensor.code + tensor.bits
    element = Element(py.recall_by_number(_BY_DLPACK, key))
    buffer.element = element if element else _learn_dlpack_dtype(key)
    if not buffer.element:
        return False
    buffer.array, buffer.data, buffer.writeable = x, tensor.data + tensor.byte_offset, True
    buffer.is_tensor = True
    lay_out(arena, buffer, tensor.ndim, tensor.shape, tensor.strides, buffer.element.size)
    if buffer.is_new:
        return True
    if py.method_says(x, _IS_NEG) or (tensor.code == _DLPACK_COMPLEX and py.method_says(x, _IS_CONJ)):
        return False
    return tensor.data != 0 or buffer.size == 0


@inline
def _integer_attribute(thing: PyObject, name: PyObject) -> int:
    value = py.get_attribute(thing, name)
    word = py.as_word(value)
    py.decref(value)
    return word


@compiled
def _read_device_layout(arena: Arena, buffer: Buffer, array: PyObject) -> None:
    buffer.array = array
    _set_element(buffer, adopt(arena, py.get_attribute(array, _DTYPE)))
    shape, strides = (
        adopt(arena, py.get_attribute(array, _SHAPE)),
        adopt(arena, py.get_attribute(array, _STRIDES)),
    )
    ndim = py.tuple_size(shape)
    words = Words(allocate(arena, 16 * ndim))
    for axis in range(ndim):
        words[axis], words[ndim + axis] = (
            py.as_word(py.tuple_item(shape, axis)),
            py.as_word(py.tuple_item(strides, axis)),
        )
    lay_out(arena, buffer, ndim, words, Words(words.address + 8 * ndim), 1)


@compiled
def _read_cupy(arena: Arena, buffer: Buffer) -> None:
    memory = adopt(arena, py.get_attribute(buffer.given, _DATA))
    buffer.data, buffer.writeable = _integer_attribute(memory, _PTR), True
    buffer.device, buffer.device_index = _CUDA, _integer_attribute(memory, _DEVICE_ID)
    _read_device_layout(arena, buffer, buffer.given)


@callback
def _view(buffer: Buffer) -> Any:
    """An `ndarray`; or a `DeviceArray`, and then the buffer has all but its dtype and layout."""
    x, torch = buffer.given.value, sys.modules.get("torch")
    array = intake.view(x, Label(buffer))
    buffer.is_tensor = torch is not None and isinstance(x, torch.Tensor)
    if isinstance(array, DeviceArray):
        buffer.data, buffer.writeable = array.pointer, array.writeable
        buffer.device, buffer.device_index = number_of(array.device[0]), array.device[1]
    return array


@compiled
def _read_other(arena: Arena, buffer: Buffer) -> None:
    x, kind = buffer.given, kinds.kind_of(buffer.given)
    if kind.reader == kinds.NDARRAY and not py.has_attribute(x, _MASK):
        _read_ndarray(arena, buffer, x)
    elif kind.reader == kinds.SCALAR:
        _read_ndarray(arena, buffer, adopt(arena, py.call_with(_NP_ARRAY, x)))
        buffer.is_scalar = True
    elif kind.reader == kinds.CUPY:
        _read_cupy(arena, buffer)
    elif kind.reader != kinds.TENSOR or not _read_tensor(arena, buffer, kind.export):
        array = adopt(arena, _view(buffer))
        if buffer.device:
            _read_device_layout(arena, buffer, array)
        else:
            _read_ndarray(arena, buffer, array)


@inline
def describe(
    arena: Arena, x: PyObject, label: PyObject, nest: PyObject = NULL, is_new: bool = False
) -> Buffer:
    """`x`'s own memory. A scalar becomes an array of no dimensions."""
    buffer = Buffer(allocate(arena, Buffer.BYTES))
    buffer.given, buffer.label, buffer.nest, buffer.is_new = x, label, nest, is_new
    if py.type_of(x) == NDARRAY:
        _read_ndarray(arena, buffer, x)
    else:
        _read_other(arena, buffer)
    return buffer


@callback
def _not_writeable(buffer: Buffer) -> NoReturn:
    label = Label(buffer)
    if buffer.is_scalar:
        kind = type(buffer.given.value).__name__
        raise TypeError(f"{label} is written in place, so it must be an array, not {kind}")
    if not buffer.writeable:
        raise ValueError(f"{label} is read-only, and this call writes to it")
    raise ValueError(f"{label} is a broadcast view whose elements share memory, so it cannot be written")


@inline
def writeable(buffer: Buffer) -> Buffer:
    if buffer.is_scalar or buffer.aliased or not buffer.writeable:
        _not_writeable(buffer)
    return buffer


@callback
def _on_two_devices(first: Buffer, second: Buffer) -> NoReturn:
    places = []
    for buffer in (first, second):
        kind, index = views.device_of(buffer)
        places.append(f"{Label(buffer)} is on {'the host' if kind == CPU else f'{kind}:{index}'}")
    raise ValueError(f"{' and '.join(places)}; the arrays of one call must be on one device")


@inline
def require_one_device(first: Buffer, second: Buffer) -> None:
    if first.device != second.device or first.device_index != second.device_index:
        _on_two_devices(first, second)
