"""Memory by address."""

import mmap
import weakref

import numpy as np

from ...jit.intrinsics import CACHE_LINE
from ...jit.structs import Array, Inline, round_up
from ...system import linux
from ..state import Transport
from .layout import Region


class Mapping:
    """Zeroed pages, shared if there is a descriptor. They cost memory only once touched.

    Python's `mmap` would keep a descriptor open for each.
    """

    def __init__(self, size: int, descriptor: int = -1, offset: int = 0) -> None:
        self.size, self.offset, self.address = size, offset, linux.map_memory(size, descriptor, offset)
        weakref.finalize(self, linux.unmap_memory, self.address, size).atexit = False


class GuardedMapping(Mapping):
    """Private memory for the checked build. It ends at a page that cannot be touched."""

    def __init__(self, size: int) -> None:
        size, pages = round_up(size, CACHE_LINE), round_up(size, mmap.PAGESIZE)
        super().__init__(pages + mmap.PAGESIZE)
        linux.forbid(self.address + pages, mmap.PAGESIZE)
        self.size, self.address = size, self.address + pages - size


class _ArrayView:
    """Part of a mapping, for NumPy. Arrays made from it keep it, and so the mapping, alive."""

    def __init__(self, mapping: Mapping, offset: int, size: int) -> None:
        self.mapping = mapping
        data = (mapping.address + offset, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}


_Table = Array[Inline[Region]]


def stride_for(size: int) -> int:
    return round_up(size, mmap.PAGESIZE)


class Regions:
    def __init__(self, transport: Transport) -> None:
        self._transport, self._made = transport, 0
        self._table = _Table.of_length(0)
        # An entry goes before its mapping, even if a signal's exception cuts `_forget` short. So no other
        # array can come to lie at an address that the table has.
        self._mappings: dict[int, Mapping] = {}

    def add(self, mapping: Mapping, size: int) -> np.ndarray:
        """Add a region, and give this rank's bytes of it.

        Every local rank adds the same regions in the same order.
        """
        transport, count = self._transport, self._transport.region_count
        place = next((i for i, region in enumerate(self._table.first(count)) if not region.number), count)
        if place == count:
            table = _Table.of_length(count + 1)
            for old, new in zip(self._table.first(count), table.first(count)):
                new.number, new.start, new.stride = old.number, old.start, old.stride
            self._table = transport.regions = table
            transport.region_count += 1
        self._made += 1
        region, self._mappings[self._made] = self._table[place], mapping
        region.start, region.stride, region.number = mapping.address, stride_for(size), self._made
        view = _ArrayView(mapping, transport.index * region.stride, size)
        weakref.finalize(view, _forget, weakref.ref(self), place, self._made).atexit = False
        return np.asarray(view)


def _forget(reference: "weakref.ref[Regions]", place: int, number: int) -> None:
    if regions := reference():
        regions._table[place].number = 0
        del regions._mappings[number]
