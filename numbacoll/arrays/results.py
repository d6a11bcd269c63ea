"""The arrays that a call writes its result to: the caller's `out`, or a new one of the caller's kind."""

from collections.abc import Callable
from typing import Any, NoReturn

from ..jit import cpython as py
from ..jit.cpython import NULL
from ..jit.functions import callback, compiled, constant, inline
from ..jit.intrinsics import mix, on_stack
from ..jit.structs import PyObject, Words
from ..jit.system import is_resident
from . import numpy_api, views
from .arena import Arena, adopt
from .buffers import Buffer, Element, has_shape
from .describe import OUT, describe, require_one_device, writeable
from .intake import Family

_NO_INDEX = constant("()", ())
_LARGE_BYTES = 4 << 20  # beside filling that many, a system call costs nothing

_makers: dict[int, Callable[[tuple[int, ...]], Any]] = {}
_addresses: dict[int, int] = {}
_MAKERS = constant("array makers", _addresses)


@callback
def _learn_maker(key: int, like: Buffer, element: Element) -> int:
    maker = Family(like.is_tensor, *views.device_of(like)).maker(element.dtype.value)
    _addresses[key] = id(_makers.setdefault(key, maker))
    return _addresses[key]


@compiled
def new_array(
    arena: Arena, like: Buffer, element: Element, ndim: int, shape: Words, fortran: bool = False
) -> Buffer:
    """A tensor if `like` is one, and on its device. Only a NumPy array is made in `fortran` order."""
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
        array = numpy_api.empty(arena, element, ndim, shape, fortran)
    made = describe(arena, array, OUT, is_new=True, only_moves=True)
    made.is_untouched = (
        made.size >= _LARGE_BYTES and not made.device and not is_resident(made.data + made.size // 2)
    )
    return made


@compiled
def twin(arena: Arena, buffer: Buffer) -> Buffer:
    """Private contiguous memory of the same shape, from the allocator that knows the array's stream."""
    like = buffer if buffer.device else on_stack(Buffer)
    return new_array(arena, like, buffer.element, buffer.ndim, buffer.shape)


@callback
def _wrong_out(source: Buffer, target: Buffer, ndim: int, shape: Words) -> NoReturn:
    problem = TypeError if target.element != source.element else ValueError
    raise problem(f"out must be {views.text_of(source, shape.first(ndim))}, not {views.text_of(target)}")


@compiled
def result_for(
    arena: Arena, source: Buffer, out: PyObject, ndim: int, shape: Words, nest: PyObject = NULL
) -> Buffer:
    """`out` once it is checked; or if that is None, a new array."""
    if out == py.NONE:
        return new_array(arena, source, source.element, ndim, shape)
    target = writeable(describe(arena, out, OUT, nest, only_moves=source.only_moves))
    require_one_device(source, target)
    if target.element != source.element or not has_shape(target, ndim, shape):
        _wrong_out(source, target, ndim, shape)
    return target


@inline
def scalar_in(arena: Arena, buffer: Buffer) -> PyObject:
    """The value of a NumPy array of no dimensions."""
    return adopt(arena, py.get_item(buffer.array, _NO_INDEX))
