"""GPU arrays: describing them, making them, and finding the stream that their owner works on."""

import sys
from typing import Any

import numpy as np

from .. import errors
from ..numerics.dtypes import DType
from .device import CUDA, DeviceArray


def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise errors.missing_extra("GPU arrays need CuPy (for CUDA 12, use cu12)", "cu13") from error
    return cupy


def device_count() -> int:
    runtime = cupy().cuda.runtime
    try:
        return runtime.getDeviceCount()
    except RuntimeError as error:
        raise errors.Error(
            f"no usable NVIDIA driver or GPU ({error}); `numbacoll doctor` says what to install"
        ) from error


def is_cupy(x: Any) -> bool:
    module = sys.modules.get("cupy")
    return module is not None and isinstance(x, module.ndarray)


def from_cupy(x: Any) -> DeviceArray:
    data = x.data
    return DeviceArray(x, data.ptr, x.shape, x.strides, x.dtype, (CUDA, data.device_id))


def from_interface(x: Any) -> DeviceArray:
    interface = x.__cuda_array_interface__
    pointer, read_only = interface["data"]
    # The interface spells bfloat16 as two untyped bytes, so the array's own dtype goes first.
    dtype = x.dtype if isinstance(getattr(x, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
    device_count()
    runtime = cupy().cuda.runtime
    index = runtime.pointerGetAttributes(pointer).device if pointer else runtime.getDevice()
    strides = interface.get("strides") and tuple(interface["strides"])
    return DeviceArray(
        x, pointer, tuple(interface["shape"]), strides or None, dtype, (CUDA, index), not read_only
    )


def empty(shape: tuple[int, ...], dtype: DType, index: int) -> Any:
    with cupy().cuda.Device(index):
        return cupy().empty(shape, dtype)


def current_stream(array: Any, index: int) -> int:
    """PyTorch's current stream for a tensor, a Numba array's own stream, and otherwise CuPy's.

    `array` is a `DeviceArray`, or CuPy's own.
    """
    owner = array.owner if isinstance(array, DeviceArray) else array
    if type(owner) is tuple:  # borrowed through DLPack
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(owner[0], torch.Tensor):
            return torch.cuda.current_stream(index).cuda_stream
    elif not is_cupy(owner) and (stream := getattr(owner, "__cuda_array_interface__", {}).get("stream")):
        return stream
    return cupy().cuda.get_current_stream(index).ptr
