"""Arrays as Python sees them: their descriptions, and making new ones of a user's kind."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..numerics import dtypes
from ..numerics.dtypes import DType
from . import gpu
from .device import CPU, CUDA, DeviceArray

Array = np.ndarray | DeviceArray
NUMBERS = (bool, int, float, complex)


def device_of(array: Array) -> tuple[str, int]:
    return array.device if isinstance(array, DeviceArray) else (CPU, 0)


def describe(array: Array, shape: Iterable[Any] | None = None) -> str:
    """Spell what ranks must agree on about an array, such as `float32[10, 3]`."""
    text = f"{array.dtype}[{', '.join(map(str, array.shape if shape is None else shape))}]"
    kind = device_of(array)[0]
    return text if kind == CPU else f"{text} on {kind}"


class Family(NamedTuple):
    """The kind of array that a user works with, so that results come back in it."""

    torch: bool = False
    kind: str = CPU
    number: int = 0

    def maker(self, dtype: DType) -> Callable[[tuple[int, ...]], Any]:
        """Give the function that makes a new array of this dtype from a shape."""
        if self.torch and self.kind in (CPU, CUDA):
            import torch

            device = CPU if self.kind == CPU else f"cuda:{self.number}"
            new = torch.empty(0, dtype=getattr(torch, dtypes.name(dtype)), device=device).new_empty
            return lambda shape: new(*shape) if shape else new(())  # a third less time than `torch.empty`
        if self.kind == CPU:
            return lambda shape: np.empty(shape, dtype)
        if self.kind == CUDA:
            return lambda shape: gpu.empty(shape, dtype, self.number)
        raise TypeError(f"numbacoll cannot make arrays on {self.kind}; pass out=")
