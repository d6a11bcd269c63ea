"""A buffer as Python sees it: for errors, for other libraries, and for planning a program."""

from typing import Any

import numpy as np

from ..arrays import intake, trees
from ..arrays.device import DeviceArray, as_numpy, kind_of
from .buffer import Buffer


class Label:
    """A buffer's name, such as `x['layer'][0]`. It is looked up only if an error shows it."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def __str__(self) -> str:
        buffer = self._buffer
        if not buffer.pytree:
            return buffer.label.value
        return trees.path_of(buffer.given.value, buffer.pytree.value, buffer.label.value)


def shape_of(buffer: Buffer) -> tuple[int, ...]:
    return tuple(buffer.shape.first(buffer.ndim))


def device_of(buffer: Buffer) -> tuple[str, int]:
    return kind_of(buffer.device), buffer.device_index


def layout_of(buffer: Buffer) -> DeviceArray:
    """Describe where a buffer's elements lie. This does not keep them alive."""
    strides, dtype = tuple(buffer.strides.first(buffer.ndim)), buffer.element.dtype.value
    return DeviceArray(None, buffer.data, shape_of(buffer), strides, dtype, device_of(buffer))


def numpy_of(buffer: Buffer) -> np.ndarray:
    """View a buffer on the host as a NumPy array."""
    array = layout_of(buffer)
    array.owner, array.writeable = buffer.array.value if buffer.array else None, buffer.writeable
    return as_numpy(array)


def parts_of(buffer: Buffer) -> list[Buffer]:
    """List a joined buffer's parts. Any other buffer is its own part, and a null one has none."""
    return [] if not buffer else buffer.parts.first(buffer.part_count) or [buffer]


def text_of(buffer: Buffer, shape: Any = None) -> str:
    """Spell what ranks must agree on about an array, such as `float32[10, 3]`."""
    return intake.describe(layout_of(buffer), shape)


def pattern_of(buffer: Buffer) -> str:
    """Spell an array whose first axis may differ between ranks, such as `float32[*, 3]`."""
    return text_of(buffer, ("*", *shape_of(buffer)[1:]))
