"""`Connections`: owns a transport's memory and sockets, and sees its long waits through."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Sequence

import numpy as np

from ..control.channel import TICK, Channel
from ..control.stall_diagnosis import Activity
from ..jit.builds import IS_CHECKED
from ..jit.structs import Array, Inline, PyObject, Words
from ..p2p.diagnostics import Diagnostics
from ..system import cores
from ..system.linux import PollEntry, open_page_map
from . import progress
from .link import MESSAGES, Link, Links, Transfer
from .shm import memory, segment
from .shm.descriptors import DescriptorPassing
from .shm.memory import GuardedMapping, Mapping
from .state import PADDING_BYTES, PAGE_KINDS, STAGING_BYTES, Transport
from .tcp.connect import Sockets
from .topology import Topology

_SPINS = 200  # about 5 us, after which a yield costs little beside the wait


class Connections:
    def __init__(self, channel: Channel, transport: Transport) -> None:
        """Before the channel connects, since a peer may then ask for a socket or for memory at once."""
        self.channel, self.transport = channel, transport
        # Set by whoever runs calls: the present one's text, and whether its caller is waiting for it.
        self.describe_call: Callable[[], str] = lambda: "joining"
        self.caller_is_waiting: Callable[[], bool] = lambda: True
        self._owned: list[object] = []
        self._progress, self._since, self._activity = -1, 0.0, Activity(0)
        transport.owner, transport.status = PyObject(id(self)), channel.status
        transport.rank, transport.size = channel.rank, channel.size
        transport.links = Links(self.reserve((MESSAGES + 1) * channel.size * Link.BYTES))
        self._sockets, self._descriptors = Sockets(channel.node, transport), DescriptorPassing(channel)
        self.diagnostics = Diagnostics(transport, self.reserve)
        self._regions = memory.Regions(transport)
        channel.before_goodbye.callback(self._drain)
        channel.after_goodbye.callback(self._owned.clear)
        channel.after_goodbye.callback(self._sockets.close)

    def _drain(self) -> None:
        if not self.channel.liveness.failure:
            self._sockets.drain()

    def reserve(self, size: int) -> int:
        """The address of private zeroed memory that lasts until the close. It costs nothing until touched."""
        self._owned.append(mapping := GuardedMapping(size) if IS_CHECKED else Mapping(size))
        return mapping.address

    def _words(self, values: Sequence[int]) -> Words:
        self._owned.append(array := np.array(values, np.int64))
        return Words(array.ctypes.data)

    def connect(self, share_memory: bool) -> None:
        """Once the channel has connected. Collective."""
        transport, node = self.transport, self.channel.node
        self.machines = Topology(node.rank, [node.members[rank].machine for rank in range(node.size)])
        self.topology = topology = self.machines if share_memory else Topology(node.rank, range(node.size))
        transport.host, transport.host_count = topology.host, len(topology.hosts)
        transport.index, transport.local_size = topology.index, len(topology.local)
        transport.is_pair = len(topology.local) == 2
        transport.host_of, transport.index_of = self._words(topology.host_of), self._words(topology.index_of)
        transport.members = self._words(list(itertools.chain(*topology.hosts)))
        transport.host_starts = self._words(list(itertools.accumulate(map(len, topology.hosts), initial=0)))

        # Enough for three chunks of a reduction, each with a share of every subtree for every host.
        most = 3 * (len(topology.local) * len(topology.hosts) + 3 * node.size) + 16
        transport.unused = Transfer(self.reserve(most * Transfer.BYTES))
        transport.pool_end = transport.unused.address + most * Transfer.BYTES
        transport.polls = Array[Inline[PollEntry]](self.reserve((most + 2 * node.size) * PollEntry.BYTES))
        transport.staging, transport.padding = self.reserve(STAGING_BYTES), self.reserve(PADDING_BYTES)
        own_cores = max(cores.allowed(), (os.cpu_count() or 1) * (cores.allowed() == 1))
        transport.spins = 0 if len(self.machines.local) > own_cores else _SPINS

        layout = segment.SegmentLayout(len(topology.local))
        self._owned.append(mapping := self._descriptors.share(layout.size, topology.local, "joining"))
        layout.install(transport, mapping.address)
        self.channel.wake = functools.partial(progress.wake, transport)
        transport.page_kinds, transport.page_map = Words(self.reserve(8 * PAGE_KINDS)), -1
        with contextlib.suppress(OSError):  # all pages then count as one kind
            if transport.local_size > 1:
                transport.page_map = open_page_map()
                self.channel.after_goodbye.callback(os.close, transport.page_map)

    def shared_bytes(self, size: int) -> np.ndarray:
        """Memory that the host's other ranks can reach. All of them call this with the same size."""
        local = self.topology.local
        mapping = self._descriptors.share(len(local) * memory.stride_for(size), local, "empty()")
        return self._regions.add(mapping, size)

    def open_socket(self, purpose: int, peer: int) -> None:
        self.channel.node.post(self._sockets.open(purpose, peer)).result()

    def attend(self, peer: int) -> None:
        """Once in each tick of a call. It raises if the call cannot end."""
        self.channel.hurry_if_dead(peer)
        if self._progress != self.transport.progress:
            self._progress, self._since = self.transport.progress, time.monotonic() - TICK
            self._activity = Activity(0)
            self.channel.note_news()
            return
        if not self._activity.call:
            needs = self.diagnostics.needs()
            text = self.diagnostics.text() if needs else self.describe_call()
            self._activity = Activity(self.channel.status.entered, text, needs, self.diagnostics.counts())
        if (lost := self.diagnostics.cut_off()) is not None:
            raise self.channel.cause(lost)
        activity = self._activity if self.caller_is_waiting() else self._activity._replace(counts=None)
        self.channel.stalled(activity, self._since, [peer].copy)
