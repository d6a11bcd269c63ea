"""What one rank's schedules run on: its context, the host's segment, and its sockets."""

import ctypes
import mmap
import weakref

import numpy as np

from .memory import Mapping, Window, Words
from .native import words as w
from .topology import Topology

SCRATCH_BYTES = 6 << 20
COLLECTIVES, MESSAGES = 0, 1  # each pair of ranks has a socket for either
_SPINS = 200  # about 5 us, after which a yield costs little beside the wait


def _ring_capacity(local_size: int) -> int:
    """256 KiB was fastest for a pair; many ranks share 2 MiB each way."""
    return max(4096, min(256 << 10, 1 << ((2 << 20) // local_size).bit_length() - 1))


def _pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _boards_offset(local_size: int) -> int:
    return _pages(w.RANK_BELLS + local_size * w.LINE)


def _rings_offset(local_size: int) -> int:
    return _pages(_boards_offset(local_size) + 2 * local_size * w.SLOT_STRIDE)


def segment_bytes(local_size: int) -> int:
    return _rings_offset(local_size) + local_size**2 * (w.RING_DATA + _ring_capacity(local_size))


def region_bytes(local_size: int, size: int) -> int:
    return local_size * _pages(size)


class Fabric:
    def __init__(
        self, topology: Topology, context: Words, links: Words, segment: Mapping, crowded: bool
    ) -> None:
        """`links` has each socket's descriptor, by channel and rank. `crowded` ranks outnumber the cores."""
        self.topology, self.context, self.links, self.segment = topology, context, links, segment
        count = len(topology.local)
        self.ring_capacity = _ring_capacity(count)
        self._private = Mapping(SCRATCH_BYTES + w.STAGING_BYTES)
        self.scratch = self._private.address
        self.regions_made = 0
        self._regions = Words(8)
        context[w.STAGING] = self.scratch + SCRATCH_BYTES
        context[w.SEGMENT] = segment.address
        context[w.NEXT] = segment.address + _boards_offset(count)
        context[w.LAST] = context[w.NEXT] + count * w.SLOT_STRIDE
        context[w.LOCAL_RANK], context[w.LOCAL_SIZE] = topology.index, count
        context[w.SPINS] = 0 if crowded else _SPINS
        context[w.REGIONS] = self._regions.address

    def bell(self, index: int) -> int:
        return self.segment.address + w.RANK_BELLS + index * w.LINE

    def ring(self, source: int, target: int) -> int:
        """The ring between two local indices."""
        count = len(self.topology.local)
        number = source * count + target
        return self.segment.address + _rings_offset(count) + number * (w.RING_DATA + self.ring_capacity)

    def link(self, channel: int, peer: int) -> int:
        return self.links.address + 8 * (channel * self.topology.size + peer)

    def abandon(self) -> None:
        ctypes.c_int64.from_address(self.segment.address + w.ABANDONED).value = 1

    def add_region(self, mapping: Mapping, size: int) -> np.ndarray:
        """This rank's bytes of a region. Every local rank adds the same regions in the same order."""
        self.regions_made += 1
        table, stride = self._regions, _pages(size)
        entries = range(8, 8 + table[0] * w.REGION_BYTES, w.REGION_BYTES)
        entry = next((e for e in entries if not table[e + w.REGION_ID]), entries.stop)
        if entry == entries.stop:
            table = Words(entry + w.REGION_BYTES)
            table.array[: entry // 8] = self._regions.array
            table[0] += 1
            self._regions, self.context[w.REGIONS] = table, table.address
        table[entry + w.REGION_START], table[entry + w.REGION_STRIDE] = mapping.address, stride
        table[entry + w.REGION_ID] = self.regions_made
        window = Window(mapping, self.topology.index * stride, size)
        # The window dies before its mapping, so the entry goes before the address can be reused.
        weakref.finalize(window, _forget_region, weakref.ref(self), entry).atexit = False
        return np.asarray(window)


def _forget_region(reference: "weakref.ref[Fabric]", entry: int) -> None:
    if fabric := reference():
        fabric._regions[entry + w.REGION_ID] = 0
