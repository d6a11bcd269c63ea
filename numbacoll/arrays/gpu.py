"""CuPy: loading it, choosing a GPU on this thread, and describing and making arrays there."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import errors
from ..numerics.dtypes import DType
from .device import CUDA, DeviceArray
from .dtype_text import private

# The handles of the two default streams, as the array protocols spell them. To CUDA, 0 is the first too.
LEGACY, PER_THREAD = 1, 2
_OLDEST_CUPY = 14


def missing(what: str) -> errors.Error:
    return errors.missing_extra(f"{what} (with CUDA 12 or a GPU before sm_75, use cu12)", "cu13")


@functools.cache
def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise missing("GPU arrays need CuPy") from error
    if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
        raise missing(f"GPU arrays need CuPy {_OLDEST_CUPY} or later, and this is {cupy.__version__}")
    return cupy


def device_count() -> int:
    runtime = cupy().cuda.runtime
    try:
        return runtime.getDeviceCount()
    except RuntimeError as error:
        raise errors.Error(
            f"no usable NVIDIA driver or GPU ({error}); `numbacoll doctor` says what to install"
        ) from error


@functools.cache
def cuda() -> Any:
    """Give `cupy.cuda`, once it is known to work."""
    device_count()
    return cupy().cuda


def select(index: int) -> int | None:
    """Make a GPU current on this thread, and give the one to `restore`, if any.

    Choosing a GPU makes a context of about 500 MiB there. So a thread that had none stays.
    """
    runtime = cuda().runtime
    before = runtime.getDevice()
    goes_back = before != index and cuda().driver.ctxGetCurrent()
    runtime.setDevice(index)  # even if it is the same: a new thread has no context yet
    return before if goes_back else None


def restore(before: int | None) -> None:
    if before is not None:
        cuda().runtime.setDevice(before)


@contextlib.contextmanager
def selected(index: int) -> Iterator[None]:
    before = select(index)
    try:
        yield
    finally:
        restore(before)


def is_cupy(x: Any) -> bool:
    module = sys.modules.get("cupy")
    return module is not None and isinstance(x, module.ndarray)


def from_interface(x: Any, label: object) -> tuple[DeviceArray, int]:
    """Describe an array by its CUDA array interface, and give the stream that it is being worked on, or 0."""
    interface, runtime = x.__cuda_array_interface__, cuda().runtime
    if interface.get("mask") is not None:
        raise TypeError(
            f"{label} is a masked GPU array; fill its masked elements, and pass an array with no mask"
        )
    pointer, read_only = interface["data"]
    # The interface spells bfloat16 as two untyped bytes, so the array's own dtype goes first.
    dtype = x.dtype if isinstance(getattr(x, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
    index = runtime.pointerGetAttributes(pointer).device if pointer else runtime.getDevice()
    shape, strides = tuple(interface["shape"]), tuple(interface.get("strides") or ()) or None
    array = DeviceArray(x, pointer, shape, strides, dtype, (CUDA, index), not read_only)
    return array, interface.get("stream") or 0


def empty(shape: tuple[int, ...], dtype: DType, index: int) -> Any:
    """Allocate an array from the pool of CuPy's current stream."""
    before = select(index)
    try:
        return cupy().empty(shape, private(dtype))
    finally:
        restore(before)


def upload(array: np.ndarray, index: int) -> Any:
    """Copy an array's bytes, in C order, to a GPU on CuPy's current stream."""
    with selected(index):
        return cupy().asarray(np.frombuffer(array.tobytes(), np.uint8))
