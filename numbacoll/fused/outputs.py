"""The output of an elementwise call: the shape that the operands broadcast to, and the array that has it."""

from typing import NoReturn

from ..buffers import views
from ..buffers.buffer import MAX_DIMENSIONS, NO_BUFFER, Buffer, Buffers, has_shape
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import PyObject, Words
from ..pyobjects import capi as py
from ..pyobjects.arena import Arena
from ..pyobjects.describe import describe, require_one_device, writeable
from ..pyobjects.results import new_array
from .typed import KernelPlan


@callback
def _do_not_broadcast(operands: Buffers, shaping: int) -> NoReturn:
    arrays = [x for x in operands.first(1 + shaping)[1:] if x.ndim]
    listing = ", ".join(f"{views.Label(x)} has shape {views.shape_of(x)}" for x in arrays)
    raise ValueError(f"the operands do not broadcast: {listing}")


@callback
def _wrong_shape(out: Buffer, ndim: int, shape: Words) -> NoReturn:
    wanted = tuple(shape.first(ndim))
    raise ValueError(
        f"{views.Label(out)} has shape {views.shape_of(out)}, but the operands broadcast to {wanted}"
    )


@inline
def _broadcast(operands: Buffers, shaping: int, shape: Words) -> int:
    """Fill in the shape, and give its number of dimensions."""
    ndim = 0
    for k in range(1, 1 + shaping):
        ndim = max(ndim, operands[k].ndim)
    for axis in range(ndim):
        shape[axis] = 1
        for k in range(1, 1 + shaping):
            own = axis - ndim + operands[k].ndim
            length = operands[k].shape[own] if own >= 0 else 1
            if length != 1:
                if shape[axis] != 1 and shape[axis] != length:
                    _do_not_broadcast(operands, shaping)
                shape[axis] = length
    return ndim


@inline
def _is_fortran(buffer: Buffer) -> bool:
    size, packed = buffer.element.size, not buffer.contiguous
    for axis in range(buffer.ndim):
        packed &= buffer.shape[axis] == 1 or buffer.strides[axis] == size
        size *= buffer.shape[axis]
    return packed


@compiled
def _new_output(
    arena: Arena, plan: KernelPlan, operands: Buffers, count: int, ndim: int, shape: Words
) -> Buffer:
    """Allocate an output, which is a tensor if any operand is one.

    It is in Fortran order if all that have the whole shape are.
    """
    like, whole, fortran = on_stack(Buffer), 0, 0
    for k in range(1, count):
        x = operands[k]
        if not x.is_scalar:
            like.device, like.device_index, like.is_tensor = (
                x.device,
                x.device_index,
                like.is_tensor | x.is_tensor,
            )
            if has_shape(x, ndim, shape):
                whole, fortran = whole + 1, fortran + _is_fortran(x)
    return new_array(arena, like, plan.result, ndim, shape, 0 < fortran == whole)


@compiled
def output_for(
    arena: Arena, plan: KernelPlan, given: PyObject, operands: Buffers, count: int, label: PyObject
) -> Buffer:
    """Check and describe `given`; or if that is None, allocate the output."""
    shape, first = on_stack(Words, MAX_DIMENSIONS), NO_BUFFER
    ndim = _broadcast(operands, plan.shaping, shape)
    for k in range(1, count):
        if not operands[k].is_scalar:
            first = first if first else operands[k]
            require_one_device(first, operands[k])
    if given == py.NONE:
        return _new_output(arena, plan, operands, count, ndim, shape)
    is_first = given == operands[1].given and not operands[1].is_scalar
    out = writeable(operands[1] if is_first else describe(arena, given, label))
    if first:
        require_one_device(first, out)
    if not has_shape(out, ndim, shape):
        _wrong_shape(out, ndim, shape)
    return out
