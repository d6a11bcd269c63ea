"""`Buffer`: an array's memory as compiled code sees it."""

import ctypes

from ..arrays import dtype_text
from ..jit import linker
from ..jit.functions import inline
from ..jit.intrinsics import mix
from ..jit.structs import Array, PyObject, Struct, Words
from ..numerics import dtypes
from ..numerics.dtypes import DType

MAX_DIMENSIONS = 64
OPAQUE = len(dtypes.NAMES)


class ElementType(Struct):
    """A dtype."""

    index: int  # its row in the table of dtypes, or OPAQUE
    signature: int
    size: int
    wide_size: int  # of the dtype that its arithmetic is done in
    has_gaps: bool
    has_fields: bool  # whose names can be changed in place, so no array may share this `dtype` object
    dtype: PyObject
    text: int  # for an opaque one: the address of what `dtype_text` makes of it
    text_bytes: int


_elements: dict[DType, ElementType] = {}


def element_of(dtype: DType) -> ElementType:
    """Give a dtype's `ElementType`. There is one for each dtype, so they compare by address."""
    if (dtype := dtype_text.private(dtype)) not in _elements:
        element = ElementType.new()
        linker.keep_for_ever(element)
        element.dtype, element.size = PyObject(linker.keep_for_ever(dtype)), dtype.itemsize
        element.signature = dtype_text.signature_of(dtype)
        if dtypes.is_numeric(dtype):
            element.index = element.signature
            element.wide_size = dtypes.widened(dtype).itemsize
        else:
            element.index, element.has_gaps = OPAQUE, dtype_text.has_gaps(dtype)
            element.has_fields = dtype.names is not None
            text = str(dtype_text.encode(dtype))
            linker.keep_for_ever(encoded := ctypes.create_string_buffer(text.encode()))
            element.text, element.text_bytes = ctypes.addressof(encoded), len(encoded.value)
        _elements.setdefault(dtype, element)
    return _elements[dtype]


def element_named(name: str) -> ElementType:
    return element_of(dtypes.named(name))


class Runs(Struct):
    """A pattern of runs of bytes, which repeats for as long as its buffer lasts."""

    count: int
    starts: Words  # from the pattern's origin
    ends: Words  # for each run, the bytes of all up to and including it
    period: int  # from one origin to the next


class Buffer(Struct):
    """To the engine it is `size` bytes in C order. An offset into a null buffer is an address."""

    data: int
    size: int
    contiguous: bool
    element: ElementType
    ndim: int
    shape: Words
    strides: Words
    # A joined buffer has no memory of its own: it is these, one after the other.
    part_count: int
    parts: "Array[Buffer]"
    part_ends: Words
    runs: Runs  # if it has these, they take the place of its strides
    is_untouched: bool  # it is large and new, and Linux has yet to give it pages

    # The rest is for the callers of the engine.
    is_new: bool  # this call has made it
    low: int  # its lowest address
    high: int  # and the one after its highest
    only_moves: bool  # the call does no arithmetic on it, so any fixed-size dtype will do
    writeable: bool
    is_immutable: bool  # it is not writeable, and not NumPy's
    aliased: bool  # several of its elements lie on each other
    device: int
    device_index: int
    stream: int  # that its owner works on; 0 for CuPy's current one
    slot: int  # its number, from 1, among the buffers that a back end is given
    is_tensor: bool
    next_tensor: int  # in its arena's list
    is_written: bool
    needs_grad: bool
    origin: "Buffer"  # for a leaf of a pytree that is written: the only one that it depends on
    is_scalar: bool
    given: PyObject  # the argument
    array: PyObject  # the object that owns the memory; null if an arena does
    label: PyObject  # the name of the argument, or of the `pytree` that it is in
    pytree: PyObject


Buffers = Array[Buffer]
NO_BUFFER = Buffer(0)


@inline
def takes(buffer: Buffer, element: ElementType) -> bool:
    return element.index != OPAQUE or buffer.only_moves


@inline
def count_parts(buffer: Buffer) -> int:
    """Count the parts of a buffer that may be null, or may not be a joined one."""
    return max(buffer.part_count, 1) if buffer else 0


@inline
def part_of(buffer: Buffer, index: int) -> Buffer:
    return buffer.parts[index] if buffer.part_count else buffer


@inline
def signature_of(buffer: Buffer, first_axis: int = 0) -> int:
    """Hash what ranks must agree on about an array."""
    signature = mix(buffer.element.signature, buffer.device << 8 | buffer.ndim)
    for axis in range(first_axis, buffer.ndim):
        signature = mix(signature, buffer.shape[axis])
    return signature


@inline
def has_shape(buffer: Buffer, ndim: int, shape: Words) -> bool:
    same = buffer.ndim == ndim
    for axis in range(ndim if same else 0):
        same = same and buffer.shape[axis] == shape[axis]
    return same


@inline
def row_bytes(buffer: Buffer) -> int:
    """Give the bytes of one entry of the first axis."""
    size = buffer.element.size
    for axis in range(1, buffer.ndim):
        size *= buffer.shape[axis]
    return size
