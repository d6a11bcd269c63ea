"""Where an array's elements lie: their bounds, and whether two arrays overlap."""

from collections.abc import Sequence

import numpy as np

from ..numerics.dtypes import DType
from .device import CPU, DeviceArray, as_numpy
from .intake import Array

_OVERLAP_WORK = 10_000  # steps for NumPy's exact solver; past them, assume overlap


def pointer(array: Array) -> int:
    return array.pointer if isinstance(array, DeviceArray) else array.ctypes.data


def bounds(array: Array) -> tuple[int, int]:
    extents = [(n - 1) * s for n, s in zip(array.shape, array.strides)]
    start = pointer(array)
    if not array.size:
        return start, start
    return start + sum(e for e in extents if e < 0), start + sum(e for e in extents if e > 0) + array.itemsize


def overlap(a: Array, b: Array) -> bool:
    if isinstance(a, DeviceArray) != isinstance(b, DeviceArray):
        return False
    a, b = (as_numpy(x) if isinstance(x, DeviceArray) else x for x in (a, b))
    try:
        return np.shares_memory(a, b, max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def coincide(a: Array, b: Array) -> bool:
    """Tell whether each element of one lies exactly on the same element of the other."""
    if a is b:
        return True
    if a.shape != b.shape or a.itemsize != b.itemsize or pointer(a) != pointer(b):
        return False
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides))


def overlapping_pairs(arrays: Sequence[Array]) -> list[tuple[int, int]]:
    """List every `(i, j)` with `i < j` whose arrays overlap, without trying all pairs."""
    pairs: list[tuple[int, int]] = []
    open_ranges: list[tuple[int, int]] = []
    for (start, end), j in sorted((bounds(array), j) for j, array in enumerate(arrays)):
        open_ranges = [(stop, i) for stop, i in open_ranges if stop > start]
        pairs += [(min(i, j), max(i, j)) for _, i in open_ranges if overlap(arrays[i], arrays[j])]
        open_ranges.append((end, j))
    return pairs


def window(array: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
    """Contiguous elements that start `offset` bytes past the array's pointer."""
    if isinstance(array, DeviceArray):
        return DeviceArray(
            array.owner, array.pointer + offset, shape, None, dtype, array.device, array.writeable
        )
    return as_numpy(
        DeviceArray(array, pointer(array) + offset, shape, None, dtype, (CPU, 0), array.flags.writeable)
    )
