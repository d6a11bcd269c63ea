"""`Connections` owns a transport's memory, and sees its long waits through to a result or a failure."""

import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..buffers.copies import PAGE
from ..control.channel import TICK, Channel
from ..control.stall_diagnosis import Activity
from ..jit.builds import IS_CHECKED
from ..jit.intrinsics import CACHE_LINE
from ..jit.structs import Array, Inline, PyObject, Words, round_up
from ..system import cores
from . import progress, transfers
from .fabric import Network
from .link import COLLECTIVES, LINK_BYTES, PURPOSES, Transfer
from .shm import memory, rings
from .shm.layout import SLOT_STRIDE, RankHeader, Segment, SegmentLayout
from .shm.memory import GuardedMapping, Mapping
from .state import STAGING_BYTES, Transport, Waiter
from .topology import Topology

_SPINS = 200  # about 5 us, after which a yield costs little beside the wait
_LEAST_TRANSFERS = 256
_SLAB_BYTES = 8 << 20  # all that a small communicator reserves, so that it takes one system call


@dataclass
class _Stall:
    progress: int
    since: float
    activity: Activity | None = None
    audits: int = 0


class Connections:
    """Its subclass `Messenger` adds the messages, which every wait advances."""

    def __init__(self, channel: Channel, transport: Transport, fabric: Network) -> None:
        self.channel, self.transport, self.fabric = channel, transport, fabric
        self._owned: list[object] = []
        self.timeout_of: Callable[[Waiter], float] = lambda waiter: 0  # a call's own, if it has one
        self._free, self._end = 0, 0
        self._stalls: dict[int, _Stall] = {}  # by the waiter's address
        self._regions = memory.Regions(transport)
        transport.transport, transport.owner, transport.status = transport, PyObject(id(self)), channel.status
        transport.rank, transport.size = channel.rank, channel.size
        channel.after_goodbye.callback(self._owned.clear)

    def reserve(self, size: int) -> int:
        """Give the address of private zeroed memory that lasts until the close. Untouched, it is free."""
        if IS_CHECKED:
            self._owned.append(guarded := GuardedMapping(size))
            return guarded.address
        start = round_up(self._free, CACHE_LINE if size < PAGE else PAGE)
        if start + size > self._end:
            self._owned.append(slab := Mapping(max(size, _SLAB_BYTES)))
            start, self._end = slab.address, slab.address + slab.size
        self._free = start + size
        return start

    def keep(self, thing: object) -> None:
        """Keep something that compiled code uses alive until the close."""
        self._owned.append(thing)

    def grow_pool(self) -> None:
        """Make room for more transfers: at first, for one to and from every rank."""
        size = max(2 * self.transport.size, _LEAST_TRANSFERS) * Transfer.BYTES
        self.transport.unused = Transfer(start := self.reserve(size))
        self.transport.pool_end = start + size

    def sites(self) -> tuple[int, ...]:
        """Give each host's site. They are numbered from 0, in the order of their first ranks."""
        known, world_ranks, numbers = (
            self.fabric.geography.sites,
            self.channel.node.world_ranks,
            dict[int, int](),
        )
        labels = (known[world_ranks[first]] if known else 0 for first, *_ in self.topology.hosts)
        return tuple(numbers.setdefault(label, len(numbers)) for label in labels)

    def _words(self, values: Sequence[int]) -> Words:
        self._owned.append(words := Words.of(values))
        return words

    def connect(self) -> None:
        """Complete the transport, once the channel has connected. It is collective."""
        transport, channel, node = self.transport, self.channel, self.channel.node
        self.machines = Topology.of(node.rank, node.members, True)
        self.topology = topology = (
            self.machines if self.fabric.shares_memory else Topology.of(node.rank, node.members, False)
        )
        local_size = len(topology.local)
        transport.host, transport.host_count = topology.host, len(topology.hosts)
        transport.index, transport.local_size, transport.is_pair = topology.index, local_size, local_size == 2
        transport.host_of, transport.index_of = self._words(topology.host_of), self._words(topology.index_of)
        transport.members = self._words(list(itertools.chain(*topology.hosts)))
        transport.host_starts = self._words(list(itertools.accumulate(map(len, topology.hosts), initial=0)))
        transport.world_ranks, transport.contexts = self._words(node.world_ranks), self._words(node.contexts)
        transport.world_headers = Array[RankHeader](self._words([0] * local_size).address)
        transport.links = self.reserve(2 * len(PURPOSES) * node.size * LINK_BYTES)
        self.grow_pool()
        transport.staging = self.reserve(len(PURPOSES) * STAGING_BYTES)
        transport.local_kind, transport.remote_kind = rings.KIND, self.fabric.remote_kind
        allowed = cores.allowed()
        own_cores = (os.cpu_count() or 1) if allowed == 1 else allowed
        transport.spins = 0 if len(self.machines.local) > own_cores else _SPINS
        if len(topology.hosts) > 1 and transport.remote_kind.detach:  # a failure may leave no descriptor
            transfers.detach.load()
            transport.remote_kind.detach.declaration.value.load()

        self._owned.append(segment := self.fabric.attach(transport, channel, topology))
        self._install(segment.address, SegmentLayout(local_size))
        channel.wake = functools.partial(progress.wake, transport)
        channel.before_goodbye.callback(self._drain)
        channel.after_goodbye.callback(self.fabric.detach, transport, channel, segment)

    def _install(self, start: int, layout: SegmentLayout) -> None:
        transport = self.transport
        transport.segment, transport.world_header = Segment(start), transport.world_headers[transport.index]
        transport.rank_headers = Array[Inline[RankHeader]](start + Segment.BYTES)
        transport.next_slots = start + layout.slots
        transport.last_slots = start + layout.slots + transport.local_size * SLOT_STRIDE
        transport.pair_buffers, transport.rings = start + layout.pair_buffers, start + layout.rings
        transport.ring_bytes = layout.ring_bytes

    def link_functions(self) -> list[Any]:
        """List the compiled functions of the kinds of link that it has."""
        kinds = [self.transport.local_kind, *[self.transport.remote_kind] * (self.transport.host_count > 1)]
        return [
            f.declaration.value
            for kind in kinds
            for f in (kind.open, kind.send, kind.receive, kind.watch, kind.has_caller)
        ]

    def _drain(self) -> None:
        if not self.channel.liveness.failure:
            self.fabric.drain(self.transport, self.topology)

    def detach(self, purpose: int = COLLECTIVES) -> None:
        """Make the links let go of the callers' memory, after a failure or before the close."""
        if self.transport.host_count > 1:
            transfers.detach(self.transport, purpose)

    def shared_bytes(self, size: int) -> np.ndarray:
        """Give memory that the host's other ranks can reach. All of them call this with the same size."""
        whole = len(self.topology.local) * memory.stride_for(size)
        return self._regions.add(self.fabric.share(self.channel, self.topology, whole), size)

    def progress_of(self, waiter: Waiter) -> int:
        """Give a number that changes for as long as a wait is slow, and not stuck."""
        raise NotImplementedError

    def activity_of(self, waiter: Waiter, before: Activity | None, since: float) -> Activity | None:
        """Describe a wait that has stood still since then, given the last tick's account.

        None if it is over.
        """
        raise NotImplementedError

    def on_tick(self, waiter: Waiter, peer: int) -> None:
        """Raise if a wait cannot end. Its thread calls this once in each tick."""
        self.channel.hurry_if_dead(peer)
        progress_made = self.progress_of(waiter)
        stall = self._stalls.get(waiter.address) if waiter.has_stalled else None
        if not stall or stall.progress != progress_made:
            self._stalls[waiter.address] = _Stall(progress_made, time.monotonic() - TICK)
            waiter.has_stalled = True
            self.channel.note_progress()
            return
        stall.activity = self.activity_of(waiter, stall.activity, stall.since)
        if stall.activity:
            self._audit_if_due(stall, peer)
            self.channel.stalled(stall.activity, stall.since, [peer].copy, self.timeout_of(waiter))

    def _audit_if_due(self, stall: _Stall, peer: int) -> None:
        """Have the links to the awaited rank audited twice in each `silence`, or in half the timeout."""
        node = self.channel.node
        seconds = min(node.server.settings.silence, (self.channel.timeout or math.inf) / 2) / 2
        if (due := int((time.monotonic() - stall.since) / seconds)) > stall.audits:
            stall.audits = due
            if self.channel.is_on_another_host(peer):
                self.fabric.audit(node.world_ranks[peer])

    def end_stall(self, waiter: Waiter) -> None:
        waiter.has_stalled = False
        self._stalls.pop(waiter.address, None)
        self.channel.end_wait()
