"""Borrowing any DLPack array without a copy. NumPy's own importer knows no bfloat16 and no devices."""

import ctypes
from typing import Any

import numpy as np

from ..numerics import dtypes
from .device import CPU, CUDA, DeviceArray, c_strides

_DEVICES = {1: CPU, 3: CPU, 2: CUDA, 13: CUDA}  # pinned memory is the host's, managed memory the GPU's
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL_CODE, _READ_ONLY, _COPIED = 6, 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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


def borrow(x: Any, label: str) -> np.ndarray | DeviceArray:
    exporter = x.detach() if getattr(x, "requires_grad", False) else x
    # Stream -1 asks for no synchronisation: the work goes on the owner's own current stream.
    options = {"stream": -1} if _DEVICES.get(int(exporter.__dlpack_device__()[0])) == CUDA else {}
    try:
        try:
            capsule = exporter.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # the protocol's way of saying that it is older than version 1
            capsule = exporter.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{label} cannot be used without a copy: {error}") from error
    # The capsule is never marked as consumed, so it releases the memory when it dies.
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor, flags = _Tensor.from_address(_capsule_pointer(capsule, name)), 0

    dtype_name = "bool" if tensor.code == _BOOL_CODE else f"{_KINDS.get(tensor.code)}{tensor.bits}"
    if dtype_name not in dtypes.NAMES or tensor.lanes != 1:
        raise TypeError(f"{label} has dtype {getattr(x, 'dtype', dtype_name)}, which numbacoll does not take")
    dtype, shape = dtypes.named(dtype_name), tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = c_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    kind = _DEVICES.get(tensor.device_type, f"dlpack:{tensor.device_type}")
    pointer, writeable = tensor.data + tensor.byte_offset, not flags & (_READ_ONLY | _COPIED)
    array = DeviceArray((x, capsule), pointer, shape, strides, dtype, (kind, tensor.device_index), writeable)
    return as_numpy(array) if kind == CPU else array
