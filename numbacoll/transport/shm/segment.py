"""The layout of a host's shared memory: its head, seats, boards, desks and rings."""

import mmap

from ...jit.functions import compiled, early
from ...jit.structs import round_up
from ..link import MESSAGES
from ..state import Transport
from .layout import COSTS_BYTES, PAIR_BUFFER_BYTES, SLOT_STRIDE, CostsByKind, RankHeader, Ring, Segment
from .slots import local_rank


class SegmentLayout:
    def __init__(self, local_size: int) -> None:
        self._count = local_size
        # 512 KiB was fastest for a pair; many ranks share 2 MiB each way.
        self._ring_bytes = max(4096, min(512 << 10, 1 << ((2 << 20) // local_size).bit_length() - 1))
        self._slot_arrays = round_up(Segment.BYTES + local_size * RankHeader.BYTES, mmap.PAGESIZE)
        self._pair_buffers = self._slot_arrays + 2 * local_size * SLOT_STRIDE
        self._rings = round_up(self._pair_buffers + 2 * PAIR_BUFFER_BYTES, mmap.PAGESIZE)
        self.size = self._rings + (MESSAGES + 1) * local_size**2 * (
            COSTS_BYTES + Ring.BYTES + self._ring_bytes
        )

    def install(self, transport: Transport, start: int) -> None:
        """Point the transport at a segment that this process has mapped at `start`."""
        transport.segment = Segment(start)
        transport.next_slots = start + self._slot_arrays
        transport.last_slots = transport.next_slots + self._count * SLOT_STRIDE
        transport.pair_buffers, transport.ring_bytes = start + self._pair_buffers, self._ring_bytes
        _link_up(transport, start + self._rings)


@early
@compiled
def _link_up(transport: Transport, rings: int) -> None:
    """The rings lie by purpose, then by source, and then by target. Each has room for costs after it."""
    count, mine, stride = (
        transport.local_size,
        transport.index,
        Ring.BYTES + transport.ring_bytes + COSTS_BYTES,
    )
    rank_headers = transport.segment.address + Segment.BYTES
    transport.rank_header = RankHeader(rank_headers + mine * RankHeader.BYTES)
    for purpose in range(MESSAGES + 1):
        for index in range(count):
            link = transport.links[purpose * transport.size + local_rank(transport, index)]
            link.rank_header = RankHeader(rank_headers + index * RankHeader.BYTES)
            link.outgoing.ring = Ring(rings + ((purpose * count + mine) * count + index) * stride)
            link.incoming.ring = Ring(rings + ((purpose * count + index) * count + mine) * stride)
            first = min(link.outgoing.ring.address, link.incoming.ring.address)
            link.costs = CostsByKind(first + Ring.BYTES + transport.ring_bytes)
