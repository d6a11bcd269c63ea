"""The layout of a host's shared memory: its head, seats, boards, desks and rings."""

import mmap

from ...jit.structs import round_up
from ..state import COLLECTIVES, DESK_BYTES, MESSAGES, SLOT_STRIDE, Ring, Seat, Segment, Transport
from ..topology import Topology


class Layout:
    def __init__(self, local_size: int) -> None:
        self._count = local_size
        # 512 KiB was fastest for a pair; many ranks share 2 MiB each way.
        self._ring_bytes = max(4096, min(512 << 10, 1 << ((2 << 20) // local_size).bit_length() - 1))
        self._boards = round_up(Segment.BYTES + local_size * Seat.BYTES, mmap.PAGESIZE)
        self._desks = self._boards + 2 * local_size * SLOT_STRIDE
        self._rings = round_up(self._desks + 2 * DESK_BYTES, mmap.PAGESIZE)
        self.size = self._ring(MESSAGES + 1, 0, 0)

    def _ring(self, purpose: int, source: int, target: int) -> int:
        number = (purpose * self._count + source) * self._count + target
        return self._rings + number * (Ring.BYTES + self._ring_bytes)

    def install(self, transport: Transport, topology: Topology, start: int) -> None:
        """Point the transport at a segment that this process has mapped at `start`."""
        seats = [Seat(start + Segment.BYTES + index * Seat.BYTES) for index in range(self._count)]
        transport.segment, transport.seat = Segment(start), seats[topology.index]
        transport.next_board = start + self._boards
        transport.last_board = transport.next_board + self._count * SLOT_STRIDE
        transport.desks, transport.ring_bytes = start + self._desks, self._ring_bytes
        for purpose in (COLLECTIVES, MESSAGES):
            for index, peer in enumerate(topology.local):
                link = transport.links[purpose * topology.size + peer]
                link.seat = seats[index]
                link.outgoing.ring = Ring(start + self._ring(purpose, topology.index, index))
                link.incoming.ring = Ring(start + self._ring(purpose, index, topology.index))
