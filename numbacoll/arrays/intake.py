"""Arrays as Python sees them: for the kinds that compiled code cannot read, and for other libraries."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..numerics import dtypes
from ..numerics.dtypes import DType
from . import dlpack, gpu
from .device import CPU, CUDA, DeviceArray

Array = np.ndarray | DeviceArray
NUMBERS = (bool, int, float, complex)


def view(x: Any, label: object) -> Array:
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


def device_of(array: Array) -> tuple[str, int]:
    return array.device if isinstance(array, DeviceArray) else (CPU, 0)


def describe(array: Array, shape: Iterable[Any] | None = None) -> str:
    """`float32[10, 3]`: what ranks must agree on about an array."""
    text = f"{dtypes.name(array.dtype)}[{', '.join(map(str, array.shape if shape is None else shape))}]"
    kind = device_of(array)[0]
    return text if kind == CPU else f"{text} on {kind}"


class Family(NamedTuple):
    """The kind of array that a user works with, so that results come back in it."""

    torch: bool = False
    kind: str = CPU
    number: int = 0

    @classmethod
    def of(cls, x: Any, array: Array) -> "Family":
        torch = sys.modules.get("torch")
        return cls(torch is not None and isinstance(x, torch.Tensor), *device_of(array))

    def maker(self, dtype: DType) -> Callable[[tuple[int, ...]], Any]:
        """What makes a new array, given its shape."""
        if self.torch and self.kind in (CPU, CUDA):
            import torch

            kind = getattr(torch, dtypes.name(dtype))
            device = torch.device(CPU if self.kind == CPU else f"cuda:{self.number}")
            return lambda shape: torch.empty(size=shape, dtype=kind, device=device)
        if self.kind == CPU:
            return lambda shape: np.empty(shape, dtype)
        if self.kind == CUDA:
            return lambda shape: gpu.empty(shape, dtype, self.number)
        raise TypeError(f"numbacoll cannot make arrays on {self.kind}; pass out=")


def twin(array: Array) -> Array:
    """New contiguous memory of the same shape, from the allocator that knows the array's stream."""
    owner = array.owner if isinstance(array, DeviceArray) else None
    family = Family.of(owner[0] if type(owner) is tuple else owner, array)
    return view(family.maker(array.dtype)(array.shape), "a copy")
