"""Describing any DLPack array without a copy. NumPy's own importer knows no bfloat16 and no devices."""

import sys
from typing import Any, NoReturn

from ..jit import cpython as py
from ..jit.functions import callback, compiled, constant, inline, text
from ..jit.intrinsics import call_c, on_stack
from ..jit.structs import Words
from ..numerics import dtypes
from . import dlpack, gpu
from .arena import Arena, adopt
from .buffers import Buffer, Element, element_named, lay_out
from .device import HOST
from .dlpack import COMPLEX, ON_CPU, ON_CUDA, ON_MANAGED, ON_PINNED, ExchangeTable, Tensor, Versioned
from .gpu import LEGACY, PER_THREAD
from .kinds import Kind
from .views import Label

_IS_NEG, _IS_CONJ = text("is_neg"), text("is_conj")
_elements: dict[int, int] = {}
_ELEMENTS = constant("elements by DLPack", _elements)


@callback
def _learn_dtype(key: int) -> Element:
    """Null for one that we do not take."""
    if (name := dtypes.BY_DLPACK.get(divmod(key, 256))) is None:
        return Element(0)
    _elements[key] = element_named(name).address
    return element_named(name)


@compiled
def _take(arena: Arena, buffer: Buffer, tensor: Tensor) -> bool:
    """False if we do not take its dtype, or it has no memory."""
    key, place = 256 * tensor.code + tensor.bits, tensor.device_type
    element = Element(py.recall_by_number(_ELEMENTS, key))
    buffer.element = (element if element else _learn_dtype(key)) if tensor.lanes == 1 else Element(0)
    if not buffer.element:
        return False
    buffer.device = (
        HOST if place == ON_CPU or place == ON_PINNED else ON_CUDA if place == ON_MANAGED else place
    )
    buffer.device_index = tensor.device_index if buffer.device else 0
    buffer.data = tensor.data + tensor.byte_offset
    lay_out(arena, buffer, tensor.ndim, tensor.shape, tensor.strides, buffer.element.size)
    return tensor.data != 0 or buffer.size == 0


@compiled
def read_tensor(arena: Arena, buffer: Buffer, table: ExchangeTable) -> bool:
    """False unless it is an ordinary one. `read_capsule` then deals with it, or says what is wrong."""
    x, tensor, stream = buffer.given, on_stack(Tensor), on_stack(Words, 1)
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
    buffer.array, buffer.writeable = x, True
    return buffer.is_new or not (
        py.method_says(x, _IS_NEG) or (tensor.code == COMPLEX and py.method_says(x, _IS_CONJ))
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
    """The exporter makes CuPy's stream wait for its own. The per-thread one follows the legacy one."""
    stream = gpu.cuda().get_current_stream(index).ptr
    return _capsule_of(x, stream if stream > PER_THREAD else LEGACY)


@callback
def _export(x: Any, is_tensor: int, last_gpu: int, address: int) -> Any:
    """The capsule for the buffer at that address.

    Asking where an array is costs as much as exporting it, so the GPU of its type's last one is tried first.
    """
    if getattr(x, "is_neg", bool)():  # PyTorch exports the memory, which holds the values' negatives
        raise TypeError(f"{Label(Buffer(address))} is a lazily negated view; pass its .resolve_neg()")
    x = x.detach() if getattr(x, "requires_grad", False) else x
    try:
        if last_gpu:
            try:
                return _capsule_for_cupy(x, last_gpu - 1)
            except (AssertionError, BufferError, RuntimeError, TypeError, ValueError):
                pass  # one on the host takes no stream
        place, index = x.__dlpack_device__()
        if place != ON_CUDA and place != ON_MANAGED:
            return _capsule_of(x, None)
        return (
            _capsule_of_cuda_tensor(x, index, Buffer(address)) if is_tensor else _capsule_for_cupy(x, index)
        )
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(f"{Label(Buffer(address))} cannot be used without a copy: {error}") from error


@callback
def _refuse(buffer: Buffer, tensor: Tensor) -> NoReturn:
    if buffer.element:
        raise TypeError(f"{Label(buffer)} has no memory of its own; pass a copy of it")
    given = getattr(buffer.given.value, "dtype", f"{tensor.code} of {tensor.bits} bits in DLPack")
    raise TypeError(f"{Label(buffer)} has dtype {given}, which numbacoll does not take")


@inline
def _is_versioned(name: int) -> bool:
    """Its name is then "dltensor_versioned", and otherwise "dltensor"."""
    return name != 0 and py.text_length(name) > dlpack.PLAIN_NAME_LENGTH


@compiled
def read_capsule(arena: Arena, buffer: Buffer, kind: Kind) -> None:
    """The capsule is never marked as consumed, so it releases the memory when it dies."""
    guess = kind.last_gpu
    capsule = buffer.array = adopt(arena, _export(buffer.given, buffer.is_tensor, guess, buffer.address))
    name = py.capsule_name(capsule)
    tensor, buffer.writeable = Tensor(py.capsule_pointer(capsule, name)), True
    if _is_versioned(name):
        managed = Versioned(tensor.address)
        tensor, buffer.writeable = managed.tensor, managed.flags & (dlpack.READ_ONLY | dlpack.COPIED) == 0
    if not _take(arena, buffer, tensor):
        _refuse(buffer, tensor)
    found = buffer.device_index + 1 if buffer.device == ON_CUDA and not buffer.is_tensor else 0
    kind.last_gpu = found
    if guess and guess != found:  # it was given another device's stream
        read_capsule(arena, buffer, kind)
