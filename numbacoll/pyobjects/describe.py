"""From an argument to a `Buffer`, in compiled code. Each argument is checked here, once."""

from array import array as ArrayOfPython
from typing import Any, NoReturn

import numpy as np

from ..arrays import gpu
from ..arrays.device import CPU, CUDA, DeviceArray, number_of
from ..arrays.dtype_text import check_movable
from ..buffers import views
from ..buffers.buffer import MAX_DIMENSIONS, Buffer, ElementType, element_of, takes
from ..buffers.views import Label
from ..jit.functions import callback, compiled, constant, inline, preloaded, text
from ..jit.intrinsics import on_stack
from ..jit.structs import Int32, PyObject, Words
from ..numerics import dtypes
from . import capi as py
from . import kinds, tensors
from .arena import Arena, adopt, allocate, lay_out, release
from .capi import NULL

NDARRAY = constant("ndarray", np.ndarray)
X, OUT = text("x"), text("out")
_NP_ARRAY = constant("np.array", np.array)
_MASK = text("mask")
_DATA, _PTR, _DEVICE_ID = text("data"), text("ptr"), text("device_id")
_SHAPE, _STRIDES, _DTYPE = text("shape"), text("strides"), text("dtype")
WRITEABLE = 0x400
_CUDA = number_of(CUDA)

_by_dtype: dict[Any, int] = {}
_BY_DTYPE = constant("elements by dtype", _by_dtype)


class _NdArray(py.ObjectHeader):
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
def _learn_dtype(buffer: Buffer, dtype: Any) -> ElementType:
    if buffer.only_moves:
        check_movable(dtype, Label(buffer))
    else:
        dtypes.check(dtype, Label(buffer))
    element = element_of(dtype)
    _by_dtype[element.dtype.value] = element.address
    return element


@inline
def _set_element(buffer: Buffer, dtype: PyObject) -> None:
    element = ElementType(py.recall(_BY_DTYPE, dtype))
    buffer.element = element if element and takes(buffer, element) else _learn_dtype(buffer, dtype)


@preloaded
@compiled
def _read_ndarray(arena: Arena, buffer: Buffer, x: PyObject) -> None:
    array = _NdArray(x.address)
    _set_element(buffer, array.dtype)
    buffer.array, buffer.data, buffer.writeable = x, array.data, array.flags & WRITEABLE != 0
    lay_out(arena, buffer, array.ndim, array.shape, array.strides, 1)


@inline
def integer_attribute(thing: PyObject, name: PyObject) -> int:
    value = py.get_attribute(thing, name)
    word = py.as_word(value)
    py.decref(value)
    return word


@inline
def _read_lengths(array: PyObject, name: PyObject, words: Words) -> int:
    """Copy the integers of an attribute that is a tuple, and give their count."""
    lengths = py.get_attribute(array, name)
    count = py.tuple_size(lengths)
    for axis in range(min(count, MAX_DIMENSIONS)):
        words[axis] = py.as_word(py.tuple_item(lengths, axis))
    py.decref(lengths)
    if not 0 <= count <= MAX_DIMENSIONS:
        py.clear_exception()
        _bad_lengths(name)
    return count


@callback
def _bad_lengths(name: Any) -> NoReturn:
    raise ValueError(f"an array's {name} must be a tuple of at most {MAX_DIMENSIONS} integers")


@compiled
def _read_device_layout(arena: Arena, buffer: Buffer, array: PyObject) -> None:
    shape, strides = on_stack(Words, MAX_DIMENSIONS), on_stack(Words, MAX_DIMENSIONS)
    dtype, buffer.array = py.get_attribute(array, _DTYPE), array
    _set_element(buffer, adopt(arena, dtype))
    ndim = _read_lengths(array, _SHAPE, shape)
    _read_lengths(array, _STRIDES, strides)
    lay_out(arena, buffer, ndim, shape, strides, 1)


@compiled
def _read_cupy(arena: Arena, buffer: Buffer) -> None:
    memory = py.get_attribute(buffer.given, _DATA)
    buffer.data, buffer.writeable = integer_attribute(memory, _PTR), True
    buffer.device, buffer.device_index = _CUDA, integer_attribute(memory, _DEVICE_ID)
    py.decref(memory)
    _read_device_layout(arena, buffer, buffer.given)


def _remedy(thing: Any) -> str:
    if hasattr(thing, "to_numpy"):
        return "; pass its .to_numpy(copy=True), and use the result"
    if isinstance(thing, bytes | bytearray | memoryview | ArrayOfPython):
        return "; for arithmetic, pass np.frombuffer() of it"
    return "; broadcast_object and allgather_object take text" if isinstance(thing, str) else ""


@callback
def _through_buffer_protocol(buffer: Buffer) -> Any:
    """View an object as a NumPy array. Its memory cannot be resized or closed while that lives."""
    try:
        return np.asarray(memoryview(buffer.given.value))
    except (BufferError, NotImplementedError, ValueError) as error:
        raise TypeError(f"{Label(buffer)} cannot be used as an array: {error}") from error


@callback
def _by_interface(buffer: Buffer) -> Any:
    """Describe an array as a `DeviceArray`. The buffer then has all but its dtype and layout."""
    array = buffer.given.value
    if isinstance(array, np.ndarray):
        raise TypeError(f"{Label(buffer)} is a masked array; pass its .data or .filled()")
    if hasattr(array, "__cuda_array_interface__"):
        array, buffer.stream = gpu.from_interface(array, Label(buffer))
    if not isinstance(array, DeviceArray):
        kind = type(array).__name__
        raise TypeError(f"{Label(buffer)} must be an array or a number, not {kind}{_remedy(array)}")
    buffer.data, buffer.writeable, buffer.is_immutable = array.pointer, array.writeable, not array.writeable
    buffer.device, buffer.device_index = number_of(array.device[0]), array.device[1]
    return array


@compiled
def _read_other(arena: Arena, buffer: Buffer) -> None:
    x, kind = buffer.given, kinds.kind_of(buffer.given)
    if kind.is_tensor:
        buffer.is_tensor, buffer.is_written = True, buffer.is_new
        buffer.next_tensor, arena.tensors = arena.tensors, buffer.address
    if kind.reader == kinds.NDARRAY and (kind.is_record_array or not py.has_attribute(x, _MASK)):
        _read_ndarray(arena, buffer, x)
    elif kind.reader == kinds.SCALAR:
        _read_ndarray(arena, buffer, adopt(arena, py.call_with(_NP_ARRAY, x)))
        buffer.is_scalar = True
    elif kind.reader == kinds.CUPY:
        _read_cupy(arena, buffer)
    elif kind.reader == kinds.DLPACK or (
        kind.reader != kinds.NDARRAY and py.has_attribute(x, tensors.EXPORT)
    ):
        if not (kind.table and tensors.read_tensor(arena, buffer, kind)):
            tensors.read_capsule(arena, buffer, kind)
    elif buffer.only_moves and kind.reader != kinds.NDARRAY and py.has_buffer(x):
        _read_ndarray(arena, buffer, adopt(arena, _through_buffer_protocol(buffer)))
        buffer.is_immutable = not buffer.writeable
    else:
        _read_device_layout(arena, buffer, adopt(arena, _by_interface(buffer)))


@inline
def describe(
    arena: Arena,
    x: PyObject,
    label: PyObject,
    pytree: PyObject = NULL,
    is_new: bool = False,
    only_moves: bool = False,
) -> Buffer:
    """Describe `x`'s own memory. A scalar becomes an array of no dimensions."""
    buffer = Buffer(allocate(arena, Buffer.BYTES))
    buffer.given, buffer.label, buffer.pytree, buffer.is_new = x, label, pytree, is_new
    buffer.only_moves = only_moves
    if py.type_of(x) == NDARRAY:
        _read_ndarray(arena, buffer, x)
    else:
        _read_other(arena, buffer)
    return buffer


@compiled
def stream_of(x: PyObject) -> int:
    """Give a GPU array's `stream`, as it is now."""
    arena = on_stack(Arena)
    stream = describe(arena, x, X, only_moves=True).stream
    release(arena)
    return stream


@callback
def raise_not_writeable(buffer: Buffer) -> NoReturn:
    label = Label(buffer)
    if buffer.is_scalar:
        kind = type(buffer.given.value).__name__
        raise TypeError(f"{label} is written in place, so it must be an array, not {kind}")
    if buffer.is_immutable:
        raise ValueError(
            f"{label} is read-only, as a {type(buffer.given.value).__name__} that cannot be written in "
            "place; pass a NumPy copy, or out= if the call has it"
        )
    if not buffer.writeable:
        raise ValueError(
            f"{label} is read-only, and this call writes to it; pass a copy, or out= if the call has it"
        )
    raise ValueError(
        f"{label} is a broadcast view or a window whose elements share memory, so it cannot be written"
    )


@callback
def _check_gaps(buffer: Buffer) -> None:
    """Elements are written whole, and in `records[["a", "c"]]` the gaps are the other fields."""
    names, array = buffer.element.dtype.value.names, buffer.array.value
    while isinstance(array := getattr(array, "base", None), np.ndarray):
        if array.dtype.names not in (None, names) and array.itemsize == buffer.element.size:
            raise ValueError(
                f"{Label(buffer)} is a view of some fields, and writing it would change the rest; pass a copy"
            )


@inline
def writeable(buffer: Buffer) -> Buffer:
    """Check a buffer that the call will write, and note that it does."""
    if buffer.is_scalar or buffer.aliased or not buffer.writeable:
        raise_not_writeable(buffer)
    if buffer.element.has_gaps:
        _check_gaps(buffer)
    buffer.is_written = True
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
