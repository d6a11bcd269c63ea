"""Borrowing any DLPack array without a copy. NumPy's own importer knows no bfloat16 and no devices."""

import ctypes
from typing import Any

import numpy as np

from ..jit.structs import Inline, Int32, Struct, UInt8, UInt16, Words
from ..numerics import dtypes
from .device import CPU, CUDA, DeviceArray, c_strides

_DEVICES = {1: CPU, 3: CPU, 2: CUDA, 13: CUDA}  # pinned memory is the host's, managed memory the GPU's
_READ_ONLY, _COPIED = 1, 2


class Tensor(Struct):
    data: int
    device_type: Int32
    device_index: Int32
    ndim: Int32
    code: UInt8
    bits: UInt8
    lanes: UInt16
    shape: Words
    strides: Words  # in elements; null for C order
    byte_offset: int


class _Versioned(Struct):
    version: int
    context: int
    deleter: int
    flags: int
    tensor: Inline[Tensor]


class _ExchangeTable(Struct):
    major: Int32
    minor: Int32
    older: int
    allocate: int
    export_owning: int
    import_owning: int
    export: int


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def exporter_of(kind: type) -> int:
    """The C function that describes an array of this type, from its exchange table; 0 if it has none."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    table = _ExchangeTable(_capsule_pointer(capsule, b"dlpack_exchange_api") if capsule else 0)
    return table.export if table and table.major == 1 else 0


class _HostMemory:
    def __init__(self, array: DeviceArray) -> None:
        self.owner = array.owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{array.itemsize}",
            "shape": array.shape,
            "strides": array.strides,
            "data": (array.pointer or 8, not array.writeable),  # an empty array may have no pointer
        }


def as_numpy(array: DeviceArray) -> np.ndarray:
    """The same memory for NumPy. If that is on a device, only its layout may be looked at."""
    return np.asarray(_HostMemory(array)).view(array.dtype)


def borrow(x: Any, label: object) -> np.ndarray | DeviceArray:
    if getattr(x, "is_neg", bool)():  # PyTorch exports the memory, which holds the values' negatives
        raise TypeError(f"{label} is a lazily negated view; pass its .resolve_neg()")
    exporter = x.detach() if getattr(x, "requires_grad", False) else x
    try:
        # Stream -1 asks for no synchronisation: the work goes on the owner's own current stream.
        options = {"stream": -1} if _DEVICES.get(int(exporter.__dlpack_device__()[0])) == CUDA else {}
        try:
            capsule = exporter.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # the protocol's way of saying that it is older than version 1
            capsule = exporter.__dlpack__(**options)
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(f"{label} cannot be used without a copy: {error}") from error
    # The capsule is never marked as consumed, so it releases the memory when it dies.
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned(_capsule_pointer(capsule, name))
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor, flags = Tensor(_capsule_pointer(capsule, name)), 0

    dtype_name = dtypes.BY_DLPACK.get((tensor.code, tensor.bits))
    if dtype_name is None or tensor.lanes != 1:
        given = getattr(x, "dtype", f"{tensor.code} of {tensor.bits} bits in DLPack")
        raise TypeError(f"{label} has dtype {given}, which numbacoll does not take")
    dtype, shape = dtypes.named(dtype_name), tuple(tensor.shape.first(tensor.ndim))
    strides = c_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides.first(tensor.ndim))
    if not tensor.data and all(shape):
        raise TypeError(f"{label} has no memory of its own; pass a copy of it")
    kind = _DEVICES.get(tensor.device_type, f"dlpack:{tensor.device_type}")
    pointer, writeable = tensor.data + tensor.byte_offset, not flags & (_READ_ONLY | _COPIED)
    array = DeviceArray((x, capsule), pointer, shape, strides, dtype, (kind, tensor.device_index), writeable)
    return as_numpy(array) if kind == CPU else array
