"""The plan of the kernel that copies many arrays into one, or back, in a single launch. Needs no GPU.

Each array starts at a multiple of 16 bytes in the packed one. The gap behind it is filled with its last
element, so that a reduction of the whole meets no value that the user did not give. A thread moves 16 bytes
in each turn. The words are: the number of turns, the packed array's pointer, and the bytes of an element;
then for each array its pointer, and its offset and length in the two halves of one word.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...arrays.device import DeviceArray
from .plans import TURNS, VECTOR_BYTES

PACKED, ITEM_BYTES, ARRAYS = range(TURNS + 1, 4)
_CAPACITIES = 16, 128  # the driver copies every parameter, and takes 4 KiB of them
MOST_ARRAYS = _CAPACITIES[-1]


class Packing(NamedTuple):
    capacity: int
    inward: bool  # it fills the packed array

    @property
    def is_builtin(self) -> bool:
        return True

    @property
    def words(self) -> int:
        return ARRAYS + 2 * self.capacity


def padded(size: int) -> int:
    """Give the bytes that an array of that size takes in the packed one."""
    return -(-size // VECTOR_BYTES) * VECTOR_BYTES


def plan(packed: DeviceArray, arrays: Sequence[DeviceArray], inward: bool) -> tuple[Packing, list[int]]:
    """Give the variant and its words, for contiguous arrays that are not empty and hold under 2 GiB."""
    variant = Packing(next(capacity for capacity in _CAPACITIES if capacity >= len(arrays)), inward)
    *offsets, end = itertools.accumulate((padded(array.nbytes) for array in arrays), initial=0)
    words = [end // VECTOR_BYTES, packed.pointer, packed.itemsize]
    for array, offset in zip(arrays, offsets):
        words += [array.pointer, offset << 32 | array.nbytes]
    return variant, words + [0, end << 32] * (variant.capacity - len(arrays))
