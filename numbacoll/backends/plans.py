"""`Plan`: a call as a list of actions. On a device, it serves every later call with the same layout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..arrays.device import DeviceArray
from ..arrays.intake import Array
from ..numerics.dtypes import DType

T = TypeVar("T")
Action = Callable[[Any], Callable[[int], object]]  # given the connected back end, and then the stream
Values = list[Any]  # for each of a call's buffers, its pointer; or if it is a number, that


class PointerSlot(NamedTuple):
    """The `owner` of a device's array while it is planned for: its place in `Values`, and its pointer now."""

    place: int
    pointer: int


def library_call(name: str, *args: Any) -> Action:
    return lambda library: functools.partial(getattr(library, name), *args)


class Plan:
    def __init__(
        self, value_count: int, peers: tuple[int, ...] | None, scratch: np.ndarray | tuple[str, int]
    ) -> None:
        """Begin an empty plan.

        `scratch` is the host's memory; or the device, where each call appends a pointer to its values.
        """
        self.peers = peers  # of a message; None for a collective
        self.actions: list[Action] = []
        self.temporaries: list[int] = []  # their sizes; their pointers follow that of the scratch memory
        self.scratch_bytes = 0
        self.kept: list[object] = []  # what its key or its actions have only the address of
        self.values: Values = []
        self.label: object = None  # what it is called on a GPU's timeline
        self.library: object = None  # that it has last run with
        self._value_count, self._scratch = value_count, scratch
        self._bound: Sequence[Callable[[int], object]] = ()
        self._moving: list[tuple[DeviceArray, int, int]] = []

    def follow(self, array: T) -> T:
        """Keep the pointer of an array that an action holds up to date."""
        if isinstance(array, DeviceArray) and isinstance(array.owner, PointerSlot):
            self._moving.append((array, array.owner.place, array.pointer - array.owner.pointer))
        return array

    def scratch(self, offset: int, count: int, dtype: DType) -> Array:
        """Give memory that all of a communicator's calls use in turn."""
        self.scratch_bytes = max(self.scratch_bytes, offset + count * dtype.itemsize)
        if isinstance(self._scratch, np.ndarray):
            return self._scratch[offset : offset + count * dtype.itemsize].view(dtype).reshape(count)
        return DeviceArray(PointerSlot(self._value_count, 0), offset, (count,), None, dtype, self._scratch)

    def temporary_like(self, array: Array) -> Array:
        """Contiguous memory of the same shape."""
        if isinstance(array, np.ndarray):
            return np.empty(array.shape, array.dtype)
        slot = PointerSlot(self._value_count + 1 + len(self.temporaries), 0)
        self.temporaries.append(array.nbytes)
        return DeviceArray(slot, 0, array.shape, None, array.dtype, array.device)

    def aim(self, library: object, values: Values) -> None:
        if values != self.values:
            for array, place, offset in self._moving:
                array.pointer = values[place] + offset
        self.values = values  # even if they are equal, as -0.0 is to 0.0
        if library is not self.library:
            self._bound, self.library = [action(library) for action in self.actions], library

    def run(self, stream: int) -> None:
        for action in self._bound:
            action(stream)
