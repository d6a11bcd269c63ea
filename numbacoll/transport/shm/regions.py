"""The table of the memory that `empty()` has given out, in which compiled code looks a call's arrays up."""

import mmap
import weakref

import numpy as np

from ...jit.structs import Array, Inline, round_up
from ..state import Region, Transport
from .memory import Mapping, Window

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
        """This rank's bytes of a region. Every local rank adds the same regions in the same order."""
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
        window = Window(mapping, transport.index * region.stride, size)
        weakref.finalize(window, _forget, weakref.ref(self), place, self._made).atexit = False
        return np.asarray(window)


def _forget(reference: "weakref.ref[Regions]", place: int, number: int) -> None:
    if regions := reference():
        regions._table[place].number = 0
        del regions._mappings[number]
