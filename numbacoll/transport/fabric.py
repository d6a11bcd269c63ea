"""`Fabric` is what a world shares with the communicators that are split from it: sockets and memory.

A host has one file of shared memory. The world's segment is at its start, and each later communicator's is
at a place that follows from its first local rank and that rank's context, so nothing need be passed.
"""

import os
from typing import Protocol

from ..control.channel import Channel
from ..jit.functions import compiled
from ..jit.intrinsics import atomic_add
from ..jit.structs import Array, Inline
from ..system import linux
from .geography import Geography
from .link import LinkKind
from .shm.descriptors import DescriptorPassing
from .shm.layout import RankHeader, Segment, SegmentLayout
from .shm.memory import Mapping
from .state import Transport
from .tcp import link as tcp
from .tcp.connect import Connector
from .topology import Topology


class Network(Protocol):
    """What `Connections` needs of a fabric, which a simulation gives too."""

    shares_memory: bool
    remote_kind: LinkKind
    geography: Geography

    def prepare(self, channel: Channel) -> None:
        """Serve a communicator's requests for memory. It comes before the channel connects."""

    def attach(self, transport: Transport, channel: Channel, topology: Topology) -> Mapping:
        """Give a communicator's segment, and point its transport at what it shares with the world."""

    def share(self, channel: Channel, topology: Topology, size: int) -> Mapping:
        """Give new memory that the host's ranks all have. All of them call this, with the same size."""

    def drain(self, transport: Transport, topology: Topology) -> None:
        """Wait until a communicator's data has reached the other hosts."""

    def detach(self, transport: Transport, channel: Channel, segment: Mapping) -> None:
        """Let go of a communicator that has closed."""

    def audit(self, world_rank: int) -> None:
        """Look for bytes that were lost on the links to a rank of another host."""


@compiled
def _is_last_to_close(transport: Transport) -> bool:
    return atomic_add(transport.segment.closed, 1) == transport.local_size - 1


class Fabric:
    remote_kind, geography = tcp.KIND, Geography()

    def __init__(self, channel: Channel, shares_memory: bool) -> None:
        """Make it before the world's channel connects, since a peer may then ask for a socket at once."""
        self.shares_memory, self.connector = shares_memory, Connector(channel.node.server)
        self._passing: dict[Channel, DescriptorPassing] = {}
        self._world: Mapping | None = None
        self._descriptor, self._index_of = -1, list[int]()
        self._local_size = 0
        channel.node.server.on_close.callback(self._close)

    def prepare(self, channel: Channel) -> None:
        self._passing[channel] = DescriptorPassing(channel)
        channel.after_goodbye.callback(self._passing.pop, channel)

    def _map(self, channel: Channel, size: int, descriptor: int, offset: int = 0) -> Mapping:
        try:
            if offset:
                linux.grow_shared(descriptor, offset + size)
            return Mapping(size, descriptor, offset)
        except (OSError, MemoryError) as error:
            raise self._passing[channel].failure(error) from error

    def _segment_for(self, channel: Channel, local: list[int]) -> Mapping:
        size, node = SegmentLayout(len(local)).size, channel.node
        if len(local) == 1:
            return self._map(channel, size, -1)
        if not self._world:
            self._descriptor = self._passing[channel].share(size, local, "joining")
            return self._map(channel, size, self._descriptor)
        _is_last_to_close.load()  # the close must work with no descriptor to spare
        place = node.contexts[local[0]] * self._local_size + self._index_of[node.world_ranks[local[0]]]
        return self._map(channel, size, self._descriptor, place * 2 * self._world.size)  # none is larger

    def attach(self, transport: Transport, channel: Channel, topology: Topology) -> Mapping:
        segment = self._segment_for(channel, topology.local)
        if not self._world:
            self._world, self._index_of, self._local_size = segment, topology.index_of, len(topology.local)
            self.connector.prepare(not self.shares_memory)
        headers = Array[Inline[RankHeader]](self._world.address + Segment.BYTES)
        for index, rank in enumerate(topology.local):
            transport.world_headers[index] = headers[self._index_of[channel.node.world_ranks[rank]]]
        transport.remote_state, transport.remote_callers = (
            self.connector.sockets.address,
            self.connector.callers,
        )
        return segment

    def share(self, channel: Channel, topology: Topology, size: int) -> Mapping:
        descriptor = self._passing[channel].share(size, topology.local, "empty()")
        try:
            return self._map(channel, size, descriptor)
        finally:
            os.close(descriptor)

    def drain(self, transport: Transport, topology: Topology) -> None:
        self.connector.drain(
            transport, (r for r, host in enumerate(topology.host_of) if host != topology.host)
        )

    def detach(self, transport: Transport, channel: Channel, segment: Mapping) -> None:
        self.connector.drop_held(transport)
        if segment.offset and _is_last_to_close(transport):
            linux.discard(segment.address, segment.size)

    def audit(self, world_rank: int) -> None:
        self.connector.audit(world_rank)

    def _close(self) -> None:
        self.connector.close()
        self._world = None
        if self._descriptor >= 0:
            os.close(self._descriptor)
