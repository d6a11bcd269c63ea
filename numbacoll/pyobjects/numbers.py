"""Python numbers in collectives. They travel with their type, and combine as they do in Python."""

from typing import NoReturn

from ..buffers.buffer import Buffer, ElementType
from ..buffers.views import Label
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import Array, Inline, PyObject, Struct
from . import capi as py
from .arena import Arena, allocate, raw_bytes

BOOL, SIGNED, UNSIGNED, FLOAT, COMPLEX = range(5)
TEXT_OR_NONE = -1  # it stands for one, which is sent afterwards


class Number(Struct):
    kind: int
    whole: int
    real: float
    imaginary: float


Numbers = Array[Inline[Number]]


@callback
def _too_large(name: Buffer) -> NoReturn:
    raise ValueError(f"{Label(name)} does not fit in 64 bits; allgather_object takes larger integers")


@compiled
def store(number: Number, x: PyObject, label: PyObject, pytree: PyObject) -> None:
    kind, overflow = py.type_of(x), on_stack(py.Int32s, 1)
    if kind == py.FLOAT or py.is_subtype(kind, py.FLOAT):
        number.kind, number.real = FLOAT, py.as_float(x)
    elif py.is_subtype(kind, py.INT):
        number.kind, number.whole = BOOL if kind == py.BOOL else SIGNED, py.as_checked_word(x, overflow)
        if overflow[0]:
            number.kind, number.whole = UNSIGNED, py.as_unsigned(x)
            if py.exception_is_set():
                py.clear_exception()
                name = on_stack(Buffer)
                name.given, name.label, name.pytree = x, label, pytree
                _too_large(name)
    else:
        number.kind, number.real, number.imaginary = COMPLEX, py.real_part(x), py.imaginary_part(x)


@compiled
def load(number: Number) -> PyObject:
    """Give a stored number as a new reference."""
    if number.kind == FLOAT:
        return py.new_float(number.real)
    if number.kind == SIGNED:
        return py.new_int(number.whole)
    if number.kind == UNSIGNED:
        return py.new_unsigned(number.whole)
    if number.kind == BOOL:
        return py.new_reference(py.TRUE if number.whole else py.FALSE)
    return py.new_complex(number.real, number.imaginary)


@inline
def constant_of(arena: Arena, element: ElementType) -> Buffer:
    """Room for one value of up to 8 bytes."""
    buffer = raw_bytes(arena, allocate(arena, 8), element.size)
    buffer.element, buffer.is_scalar = element, True
    return buffer
