"""`DeviceArray`: an array in memory that the host cannot read, described in NumPy's terms."""

import math
from typing import Any, Self

import numpy as np

from ..numerics.dtypes import DType

CPU, CUDA = "cpu", "cuda"
HOST = 0  # compiled code numbers the other kinds of device as DLPack does
_NUMBERS = {CPU: HOST, CUDA: 2}


def number_of(kind: str) -> int:
    return _NUMBERS[kind] if kind in _NUMBERS else int(kind.removeprefix("dlpack:"))


def kind_of(number: int) -> str:
    return next((kind for kind in _NUMBERS if _NUMBERS[kind] == number), f"dlpack:{number}")


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class DeviceArray:
    """`owner` keeps the memory alive. `device` is a kind, such as "cuda", and an index."""

    __slots__ = ("device", "dtype", "owner", "pointer", "shape", "size", "strides", "writeable")

    def __init__(
        self,
        owner: Any,
        pointer: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        dtype: DType,
        device: tuple[str, int],
        writeable: bool = True,
    ) -> None:
        self.owner, self.pointer, self.shape, self.dtype = owner, pointer, shape, dtype
        self.strides = c_strides(shape, dtype.itemsize) if strides is None else strides
        self.size, self.device, self.writeable = math.prod(shape), device, writeable

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def flags(self) -> Self:
        return self

    @property
    def c_contiguous(self) -> bool:
        expected = c_strides(self.shape, self.itemsize)
        return self.size == 0 or all(n == 1 or s == e for n, s, e in zip(self.shape, self.strides, expected))


class _HostMemory:
    def __init__(self, array: DeviceArray) -> None:
        self.owner = array.owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{array.itemsize}",
            "descr": [("", f"|V{array.itemsize}")],  # NumPy 2.1.0 crashes without it
            "shape": array.shape,
            "strides": array.strides,
            "data": (array.pointer or 8, not array.writeable),  # an empty array may have no pointer
        }


def as_numpy(array: DeviceArray) -> np.ndarray:
    """View the same memory as a NumPy array. If that is on a device, only its layout may be looked at."""
    return np.asarray(_HostMemory(array)).view(array.dtype)
