"""From a user's argument to an array that the rest can trust, and back to new arrays of the user's kind."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..numerics import dtypes
from ..numerics.dtypes import DType
from . import dlpack, gpu
from .device import CPU, CUDA, DeviceArray

Array = np.ndarray | DeviceArray
NUMBERS = (bool, int, float, complex)


def view(x: Any, label: str) -> Array:
    """`x`'s own memory. A scalar becomes a read-only array of no dimensions."""
    array: Array
    if isinstance(x, np.ndarray):
        if type(x) is not np.ndarray and hasattr(x, "mask"):
            raise TypeError(f"{label} is a masked array; pass its .data or .filled()")
        array = np.asarray(x)
    elif isinstance(x, (np.generic, *NUMBERS)):
        array = np.array(x)
        array.flags.writeable = False
    elif isinstance(x, DeviceArray):
        array = x
    elif gpu.is_cupy(x):
        array = gpu.from_cupy(x)
    elif hasattr(x, "__dlpack__"):
        array = dlpack.borrow(x, label)
    elif hasattr(x, "__cuda_array_interface__"):
        array = gpu.from_interface(x)
    else:
        raise TypeError(f"{label} must be an array or a number, not {type(x).__name__}")
    dtypes.check(array.dtype, label)
    return array


def target(x: Any, label: str) -> Array:
    """`view` for an array that will be written."""
    if isinstance(x, (np.generic, *NUMBERS)):
        raise TypeError(f"{label} is written in place, so it must be an array, not {type(x).__name__}")
    array = view(x, label)
    if not array.flags.writeable:
        raise ValueError(f"{label} is read-only, and this call writes to it")
    if (
        0 in array.strides
        and array.size
        and any(s == 0 and n > 1 for n, s in zip(array.shape, array.strides))
    ):
        raise ValueError(f"{label} is a broadcast view whose elements share memory, so it cannot be written")
    return array


def device_of(array: Array) -> tuple[str, int]:
    return array.device if isinstance(array, DeviceArray) else (CPU, 0)


def common_device(arrays: Iterable[tuple[str, Array]]) -> tuple[str, int]:
    """The one device that these labelled arrays are on."""
    found = {device_of(array): label for label, array in arrays}
    if len(found) > 1:
        places = [
            f"{label} is on {'the host' if kind == CPU else f'{kind}:{i}'}"
            for (kind, i), label in found.items()
        ]
        raise ValueError(f"{' and '.join(places)}; the arrays of one call must be on one device")
    return next(iter(found), (CPU, 0))


def describe(array: Array, shape: Iterable[Any] | None = None) -> str:
    """`float32[10, 3]`: what ranks must agree on about an array."""
    text = f"{dtypes.name(array.dtype)}[{', '.join(map(str, array.shape if shape is None else shape))}]"
    return f"{text} on {array.device[0]}" if isinstance(array, DeviceArray) else text


class Family(NamedTuple):
    """The kind of array that a user works with, so that results come back in it."""

    torch: bool = False
    kind: str = CPU
    number: int = 0

    @classmethod
    def of(cls, x: Any, array: Array) -> "Family":
        torch = sys.modules.get("torch")
        return cls(torch is not None and isinstance(x, torch.Tensor), *device_of(array))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        if self.torch and self.kind in (CPU, CUDA):
            import torch

            device = CPU if self.kind == CPU else f"cuda:{self.number}"
            return torch.empty(shape, dtype=getattr(torch, dtypes.name(dtype)), device=device)
        if self.kind == CPU:
            return np.empty(shape, dtype)
        if self.kind == CUDA:
            return gpu.empty(shape, dtype, self.number)
        raise TypeError(f"numbacoll cannot make arrays on {self.kind}; pass out=")


def twin(array: Array) -> Array:
    """New contiguous memory of the same shape, from the allocator that knows the array's stream."""
    owner = array.owner if isinstance(array, DeviceArray) else None
    family = Family.of(owner[0] if type(owner) is tuple else owner, array)
    return view(family.empty(array.shape, array.dtype), "a copy")
