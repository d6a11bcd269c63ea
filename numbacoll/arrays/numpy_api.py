"""Making NumPy arrays through its C API, which takes half the time of `np.empty` or of a slice."""

from typing import Any

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from ..jit import cpython as py
from ..jit import linker
from ..jit.functions import callback, external, inline
from ..jit.structs import Int32, PyObject, Words
from . import dtype_text
from .arena import Arena, adopt
from .buffers import Buffer, Element
from .describe import NDARRAY, WRITEABLE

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
    """It takes over a reference to the dtype. With no `data`, any flag asks for Fortran's order."""


@external("PyArray_SetBaseObject", failure=-1)
def _set_base(array: PyObject, base: PyObject) -> Int32:
    """It takes over a reference to the base."""


@callback
def _private(dtype: Any) -> Any:
    return dtype_text.private(dtype)


@inline
def _dtype_of(element: Element) -> PyObject:
    """Give a new reference to a dtype for a new array."""
    return _private(element.dtype) if element.has_fields else py.new_reference(element.dtype)


@inline
def empty(arena: Arena, element: Element, ndim: int, shape: Words, fortran: bool) -> PyObject:
    return adopt(arena, _new_from_dtype(NDARRAY, _dtype_of(element), ndim, shape, 0, 0, fortran, 0))


@inline
def part_of(arena: Arena, whole: Buffer, offset: int, shape: Words) -> PyObject:
    """A view of an array in C order, from that byte on."""
    dtype = _dtype_of(whole.element)
    part = adopt(
        arena, _new_from_dtype(NDARRAY, dtype, whole.ndim, shape, 0, whole.data + offset, WRITEABLE, 0)
    )
    _set_base(part, py.new_reference(whole.given))
    return part
