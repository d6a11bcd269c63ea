"""The arrays that a call writes its result to: the caller's `out`, or a new one of the caller's kind."""

from collections.abc import Callable
from typing import Any, NoReturn

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from ..arrays import dtype_text
from ..arrays.intake import Family
from ..buffers import views
from ..buffers.buffer import Buffer, ElementType, has_shape
from ..jit import linker
from ..jit.functions import callback, compiled, constant, external, inline
from ..jit.intrinsics import mix, on_stack
from ..jit.structs import Int32, PyObject, Words
from ..system.linux import is_resident
from . import capi as py
from .arena import Arena, adopt
from .capi import NULL
from .describe import NDARRAY, OUT, WRITEABLE, describe, require_one_device, writeable

# Their places in NumPy's table are part of its stable ABI.
_TABLE = Words(py.pointer_in(_multiarray_umath._ARRAY_API, None))
linker.define("PyArray_NewFromDescr", _TABLE[94])
linker.define("PyArray_SetBaseObject", _TABLE[282])


@external("PyArray_NewFromDescr", failure=0)
def _new_from_dtype(
    kind: PyObject,
    dtype: PyObject,
    ndim: Int32,
    shape: Words,
    strides: int,
    data: int,
    flags: Int32,
    like: int,
) -> PyObject:
    """Make a NumPy array. It takes over a reference to the dtype.

    With no `data`, any flag asks for Fortran's order.
    """


@external("PyArray_SetBaseObject", failure=-1)
def _set_base(array: PyObject, base: PyObject) -> Int32:
    """Give an array its base. It takes over a reference to the base."""


@callback
def _private(dtype: Any) -> Any:
    return dtype_text.private(dtype)


@inline
def _dtype_of(element: ElementType) -> PyObject:
    """Give a new reference to a dtype for a new array."""
    return _private(element.dtype) if element.has_fields else py.new_reference(element.dtype)


@inline
def empty(arena: Arena, element: ElementType, ndim: int, shape: Words, fortran: bool) -> PyObject:
    return adopt(arena, _new_from_dtype(NDARRAY, _dtype_of(element), ndim, shape, 0, 0, fortran, 0))


@inline
def part_of(arena: Arena, whole: Buffer, offset: int, shape: Words) -> PyObject:
    """View an array in C order, from that byte on."""
    dtype = _dtype_of(whole.element)
    part = adopt(
        arena, _new_from_dtype(NDARRAY, dtype, whole.ndim, shape, 0, whole.data + offset, WRITEABLE, 0)
    )
    _set_base(part, py.new_reference(whole.given))
    return part


_NO_INDEX = constant("()", ())
_LARGE_BYTES = 4 << 20  # beside filling that many, a system call costs nothing

_makers: dict[int, Callable[[tuple[int, ...]], Any]] = {}
_addresses: dict[int, int] = {}
_MAKERS = constant("array makers", _addresses)


@callback
def _learn_maker(key: int, like: Buffer, element: ElementType) -> int:
    maker = Family(like.is_tensor, *views.device_of(like)).maker(element.dtype.value)
    _addresses[key] = id(_makers.setdefault(key, maker))
    return _addresses[key]


@compiled
def new_array(
    arena: Arena, like: Buffer, element: ElementType, ndim: int, shape: Words, fortran: bool = False
) -> Buffer:
    """Allocate an array on the device of `like`, and a tensor if that is one.

    Only a NumPy array is made in `fortran` order.
    """
    if like.is_tensor or like.device:
        lengths = adopt(arena, py.new_tuple(ndim))
        for axis in range(ndim):
            py.fill_tuple(lengths, axis, py.new_int(shape[axis]))
        key = mix(mix(element.signature << 1 | like.is_tensor, like.device), like.device_index)
        maker = py.recall_by_number(_MAKERS, key)
        array = adopt(
            arena, py.call_with(PyObject(maker if maker else _learn_maker(key, like, element)), lengths)
        )
    else:
        array = empty(arena, element, ndim, shape, fortran)
    made = describe(arena, array, OUT, is_new=True, only_moves=True)
    made.is_untouched = (
        made.size >= _LARGE_BYTES and not made.device and not is_resident(made.data + made.size // 2)
    )
    return made


@compiled
def temporary_like(arena: Arena, buffer: Buffer) -> Buffer:
    """Allocate private contiguous memory of the same shape, from an allocator that knows its stream."""
    like = buffer if buffer.device else on_stack(Buffer)
    return new_array(arena, like, buffer.element, buffer.ndim, buffer.shape)


@callback
def _wrong_out(source: Buffer, target: Buffer, ndim: int, shape: Words) -> NoReturn:
    problem = TypeError if target.element != source.element else ValueError
    raise problem(f"out must be {views.text_of(source, shape.first(ndim))}, not {views.text_of(target)}")


@compiled
def result_for(
    arena: Arena, source: Buffer, out: PyObject, ndim: int, shape: Words, pytree: PyObject = NULL
) -> Buffer:
    """Check and describe `out`; or if that is None, allocate the result."""
    if out == py.NONE:
        return new_array(arena, source, source.element, ndim, shape)
    target = writeable(describe(arena, out, OUT, pytree, only_moves=source.only_moves))
    require_one_device(source, target)
    if target.element != source.element or not has_shape(target, ndim, shape):
        _wrong_out(source, target, ndim, shape)
    return target


@inline
def scalar_in(arena: Arena, buffer: Buffer) -> PyObject:
    """Give the value of a NumPy array of no dimensions."""
    return adopt(arena, py.get_item(buffer.array, _NO_INDEX))
