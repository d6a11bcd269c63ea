"""Describing any DLPack array without a copy. NumPy's own importer knows no bfloat16 and no devices."""

import sys
from typing import Any, NoReturn

from ..arrays import gpu
from ..arrays.device import HOST
from ..arrays.gpu import LEGACY, PER_THREAD
from ..buffers.buffer import Buffer, ElementType, element_named, takes
from ..buffers.views import Label
from ..jit.functions import callback, compiled, constant, inline, text
from ..jit.intrinsics import call_c, on_stack, unwind
from ..jit.structs import PyObject, Words
from ..numerics import dtypes
from . import capi as py
from . import dlpack
from .arena import Arena, adopt, lay_out
from .dlpack import COMPLEX, ON_CPU, ON_CUDA, ON_MANAGED, ON_PINNED, Tensor, Versioned
from .kinds import Kind

_IS_NEG, _IS_CONJ = text("is_neg"), text("is_conj")
_STORAGE, _START, _LENGTH = text("untyped_storage"), text("data_ptr"), text("nbytes")
EXPORT, _EXCEPTION = text("__dlpack__"), constant("Exception", Exception)
_elements: dict[int, int] = {}
_ELEMENTS = constant("elements by DLPack", _elements)


@callback
def _learn_dtype(key: int) -> ElementType:
    """Give the element type of a tensor's dtype, or null for one that we do not take."""
    if (name := (dtypes.BY_DLPACK | dtypes.FLOAT8_BY_DLPACK).get(divmod(key, 256))) is None:
        return ElementType(0)
    _elements[key] = element_named(name).address
    return element_named(name)


@inline
def _clear_error() -> None:
    """Clear the exception that is set, unless it is Ctrl-C."""
    if not py.exception_matches(_EXCEPTION):
        unwind()
    py.clear_exception()


@inline
def _hold_storage(arena: Arena, buffer: Buffer) -> None:
    """Keep a tensor's memory alive, which the tensor does only until it is given other `data`."""
    buffer.array = buffer.given if buffer.is_new else adopt(arena, py.call_method(buffer.given, _STORAGE))


@compiled
def _lies_in_its_storage(buffer: Buffer) -> bool:
    """PyTorch exports a tensor whose storage is freed, too small or imaginary as if it were whole."""
    if not buffer.size or buffer.is_new:
        return True
    start = py.try_call_method(buffer.array, _START)
    if not start:
        _clear_error()
        return False
    address = py.as_word(start)
    py.decref(start)
    return address != 0 and buffer.high <= address + py.method_word(buffer.array, _LENGTH)


@compiled
def _take(arena: Arena, buffer: Buffer, tensor: Tensor) -> bool:
    """Fill a buffer from a DLPack tensor. It gives False if we do not take its dtype, or it has no memory."""
    key, place = 256 * tensor.code + tensor.bits, tensor.device_type
    element = ElementType(py.recall_by_number(_ELEMENTS, key))
    element = element if element else _learn_dtype(key)
    if not element or tensor.lanes != 1 or not takes(buffer, element):
        return False
    buffer.element = element
    buffer.device = (
        HOST if place == ON_CPU or place == ON_PINNED else ON_CUDA if place == ON_MANAGED else place
    )
    buffer.device_index = tensor.device_index if buffer.device else 0
    buffer.data = tensor.data + tensor.byte_offset
    lay_out(arena, buffer, tensor.ndim, tensor.shape, tensor.strides, buffer.element.size)
    return not buffer.size or tensor.data != 0


@compiled
def read_tensor(arena: Arena, buffer: Buffer, kind: Kind) -> bool:
    """Fill a buffer from an ordinary tensor.

    For any other it gives False, and `read_capsule` deals with it or says what is wrong.
    """
    x, table, tensor, stream = buffer.given, kind.table, on_stack(Tensor), on_stack(Words, 1)
    if call_c(table.export, x, tensor):
        py.clear_exception()
        return False
    if (tensor.device_type != ON_CPU and tensor.device_type != ON_CUDA) or not _take(arena, buffer, tensor):
        return False
    if buffer.device:
        if call_c(table.current_stream, ON_CUDA, tensor.device_index, stream):
            py.clear_exception()
            return False
        buffer.stream = stream[0] if stream[0] else LEGACY
    buffer.writeable = True
    _hold_storage(arena, buffer)
    if buffer.is_new:
        return True
    return _lies_in_its_storage(buffer) and not (
        py.method_word(x, _IS_NEG) or (tensor.code == COMPLEX and py.method_word(x, _IS_CONJ))
    )


def _capsule_of(x: Any, stream: int | None) -> Any:
    try:
        return x.__dlpack__(stream=stream, max_version=(1, 0)) if stream else x.__dlpack__(max_version=(1, 0))
    except TypeError:  # the protocol's way of saying that it is older than version 1
        return x.__dlpack__(stream=stream) if stream else x.__dlpack__()


def _capsule_of_cuda_tensor(x: Any, index: int, buffer: Buffer) -> Any:
    """PyTorch exports only from its current device. Stream -1 asks it for no synchronisation."""
    cuda = sys.modules["torch"].cuda
    buffer.stream = cuda.current_stream(index).cuda_stream or LEGACY
    with cuda.device(index):
        return _capsule_of(x, -1)


def _capsule_for_cupy(x: Any, index: int) -> Any:
    """Export a GPU array for use on CuPy's stream. The exporter makes CuPy's stream wait for its own.

    The per-thread one follows the legacy one.
    """
    stream = gpu.cuda().get_current_stream(index).ptr
    return _capsule_of(x, stream if stream > PER_THREAD else LEGACY)


@callback
def _export(x: Any, is_tensor: int, address: int) -> Any:
    """Give the capsule for the buffer at that address."""
    buffer = Buffer(address)
    try:
        if is_tensor and x.is_neg():  # PyTorch exports the memory, which holds the values' negatives
            raise TypeError(f"{Label(buffer)} is a lazily negated view; pass its .resolve_neg()")
        x = x.detach() if getattr(x, "requires_grad", False) else x
        place, index = x.__dlpack_device__()
        if place != ON_CUDA and place != ON_MANAGED:
            return _capsule_of(x, None)
        return _capsule_of_cuda_tensor(x, index, buffer) if is_tensor else _capsule_for_cupy(x, index)
    except (BufferError, RuntimeError, ValueError) as error:
        is_sparse = "sparse" in str(getattr(x, "layout", ""))
        reason = "it is sparse; pass its .to_dense()" if is_sparse else error
        raise TypeError(f"{Label(buffer)} cannot be used without a copy: {reason}") from error


@callback
def _refuse(buffer: Buffer, tensor: Tensor) -> NoReturn:
    if buffer.element:
        raise TypeError(f"{Label(buffer)} has no memory of its own, or too little; pass a copy of it")
    given = getattr(buffer.given.value, "dtype", f"{tensor.code} of {tensor.bits} bits in DLPack")
    raise TypeError(f"{Label(buffer)} has dtype {given}, which this call does not take")


@callback
def _refuse_subclass(buffer: Buffer) -> NoReturn:
    raise TypeError(
        f"{Label(buffer)} is a {type(buffer.given.value).__name__}, a tensor whose memory need not hold its "
        "values; pass a plain tensor, such as a DTensor's .to_local()"
    )


@callback
def _refuse_version(buffer: Buffer, major: int) -> NoReturn:
    raise TypeError(
        f"{Label(buffer)} is exported in version {major} of DLPack, and numbacoll reads version 1"
    )


@inline
def _is_versioned(capsule: PyObject) -> bool:
    """Tell whether a capsule is named "dltensor_versioned", and not "dltensor"."""
    name = py.capsule_name(capsule)
    return name != 0 and py.text_length(name) > dlpack.PLAIN_NAME_LENGTH


@inline
def _tensor_in(buffer: Buffer, capsule: PyObject) -> Tensor:
    """Give a capsule's tensor, and note whether its memory may be written, as far as the capsule says."""
    address, buffer.writeable = py.capsule_pointer(capsule, py.capsule_name(capsule)), True
    if not _is_versioned(capsule):
        return Tensor(address)
    if Versioned(address).major != 1:
        _refuse_version(buffer, Versioned(address).major)
    buffer.writeable = Versioned(address).flags & (dlpack.READ_ONLY | dlpack.COPIED) == 0
    return Versioned(address).tensor


@inline
def _is_a_copy(arena: Arena, buffer: Buffer) -> bool:
    """Tell whether an export is a copy. Before version 1 an exporter could not say so.

    But then a second export lies elsewhere.
    """
    again = _tensor_in(buffer, adopt(arena, _export(buffer.given, False, buffer.address)))
    return again.data + again.byte_offset != buffer.data


@compiled
def read_capsule(arena: Arena, buffer: Buffer, kind: Kind) -> None:
    """Fill a buffer from a DLPack capsule.

    The capsule is never marked as consumed, so it releases the memory when it dies.
    """
    if kind.is_opaque_tensor:
        _refuse_subclass(buffer)
    capsule = buffer.array = adopt(arena, _export(buffer.given, kind.is_tensor, buffer.address))
    tensor = _tensor_in(buffer, capsule)
    if kind.is_tensor:
        _hold_storage(arena, buffer)
    if not _take(arena, buffer, tensor) or (kind.is_tensor and not _lies_in_its_storage(buffer)):
        _refuse(buffer, tensor)
    may_be_a_copy = buffer.size and not (kind.is_tensor or kind.is_immutable or _is_versioned(capsule))
    if kind.is_immutable or (may_be_a_copy and _is_a_copy(arena, buffer)):
        buffer.writeable = False
    buffer.is_immutable = not buffer.writeable
