"""A network in one process with a clock of its own, on which the algorithms run for many hosts.

Each rank is a thread, and only one runs at a time, so a run repeats exactly. Computing takes no time. A host
sends and receives at its link's rate, and a packet arrives one latency after its last byte has left. Between
sites it also passes each site's own link, which that site's hosts share.
"""

import collections
import ctypes
import hashlib
import heapq
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..buffers.copies import read, write
from ..control.channel import Channel
from ..errors import DeadlockError
from ..jit.functions import callback, compiled
from ..jit.structs import Atomic, Words
from .geography import Geography
from .link import MESSAGES, Link, LinkKind, Transfer, count_off
from .shm.layout import RankHeader, Segment, SegmentLayout
from .shm.memory import Mapping
from .state import Transport, Waiter
from .topology import Topology

_PACKET_BYTES = 64 << 10


@dataclass
class _SimulatedRank:
    host: Hashable
    arrived: Words  # the packets that wait, by peer and purpose, so that looking needs no Python
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    callers: Atomic = field(default_factory=Atomic.new)
    inboxes: dict[tuple[int, int], collections.deque[memoryview]] = field(
        default_factory=dict
    )  # by peer and purpose
    can_go_on: Callable[[], bool] | None = None  # while it waits: whether its host has given it reason to
    progress: int = 0
    shares: int = 0


class _Hop(NamedTuple):
    link: Hashable
    rate: float
    latency: float  # from there to the next


class _Packet(NamedTuple):
    time: float  # at which its last byte reaches the next hop
    number: int
    hops: list[_Hop]
    target: int
    key: tuple[int, int]  # its source and purpose
    data: bytes


class SimulatedNetwork:
    """It is the fabric of all ranks of one world. Rates are in bytes a second."""

    shares_memory = True

    def __init__(self, hosts: Sequence[Hashable], geography: Geography, site_rate: float) -> None:
        self.remote_kind, self.geography, self._site_rate = KIND, geography, site_rate
        self.clock = 0.0
        self.sent: collections.Counter[tuple[int, int]] = collections.Counter()  # bytes by source and target
        self.digest = hashlib.sha256()  # of all packets, in the order of their sending
        self._ranks = [_SimulatedRank(host, Words.of([0] * 2 * len(hosts))) for host in hosts]
        self._neighbours = {host: [rank for rank in self._ranks if rank.host == host] for host in set(hosts)}
        self._free_at = collections.defaultdict[Hashable, float](float)  # by link
        self._packets: list[_Packet] = []
        self._numbers, self._ready = itertools.count(), collections.deque(self._ranks)
        self._memory: dict[tuple[Hashable, int], Mapping] = {}

    # The fabric

    def prepare(self, channel: Channel) -> None:
        """Do nothing, since no rank has to ask for memory."""

    def share(self, channel: Channel, topology: Topology, size: int) -> Mapping:
        rank = self._ranks[channel.rank]
        rank.shares += 1
        if (key := (rank.host, rank.shares)) not in self._memory:
            self._memory[key] = Mapping(size)
        return self._memory[key]

    def attach(self, transport: Transport, channel: Channel, topology: Topology) -> Mapping:
        segment = self.share(channel, topology, SegmentLayout(len(topology.local)).size)
        for index in range(len(topology.local)):
            transport.world_headers[index] = RankHeader(
                segment.address + Segment.BYTES + index * RankHeader.BYTES
            )
        transport.remote_callers, transport.idle = self._ranks[channel.rank].callers, _idle.pointer
        transport.remote_state = self._ranks[channel.rank].arrived.address
        return segment

    def audit(self, world_rank: int) -> None:
        """A simulated link loses nothing."""

    def drain(self, transport: Transport, topology: Topology) -> None:
        """Do nothing, since a packet that has been sent always arrives."""

    def detach(self, transport: Transport, channel: Channel, segment: Mapping) -> None:
        """Do nothing, since the memory lasts as long as the network."""

    # Taking turns

    def start(self) -> None:
        self._pass_turn()

    def enter(self, rank: int) -> None:
        """Wait for a rank's first turn."""
        self._ranks[rank].turn.acquire()

    def leave(self, rank: int) -> None:
        self._wake_neighbours(self._ranks[rank], True)
        self._pass_turn()

    def _make_ready(self, rank: _SimulatedRank) -> None:
        if rank.can_go_on:
            rank.can_go_on = None
            self._ready.append(rank)

    def _wake_neighbours(self, rank: _SimulatedRank, has_moved: bool) -> None:
        for other in self._neighbours[rank.host]:
            if other is not rank and other.can_go_on and (has_moved or other.can_go_on()):
                self._make_ready(other)

    def _pass_turn(self) -> None:
        while self._packets and (not self._ready or self._packets[0].time <= self.clock):
            self.clock, _, hops, target, key, data = packet = heapq.heappop(self._packets)
            if hops:
                self._forward(packet, 0)
                continue
            rank = self._ranks[target]
            rank.callers.value += key[1] == MESSAGES and key not in rank.inboxes
            rank.inboxes.setdefault(key, collections.deque()).append(memoryview(data))
            rank.arrived[2 * key[0] + key[1]] += 1
            self._make_ready(rank)
        if (
            rank_to_run := self._ready.popleft()
            if self._ready
            else next((r for r in self._ranks if r.can_go_on), None)
        ):
            rank_to_run.turn.release()

    def idle(self, waiter: Waiter, word: Atomic, value: int) -> None:
        """Let other ranks run, until something has happened that this one may be waiting for."""
        rank = self._ranks[waiter.transport.rank]
        if word.value >= value:
            return
        self._wake_neighbours(rank, rank.progress != (waiter.progress + waiter.moves))
        rank.can_go_on, rank.progress = lambda: word.value >= value, (waiter.progress + waiter.moves)
        self._pass_turn()
        rank.turn.acquire()
        if rank.can_go_on is not None:
            rank.can_go_on = None
            raise DeadlockError("no simulated rank can go on", [waiter.transport.rank])

    # The links

    def _forward(self, packet: _Packet, least: float) -> None:
        """Queue a packet on its next link. The first takes at `least` so long, and the rest overlap it."""
        hop, *rest = packet.hops
        left = max(self.clock + least, self._free_at[hop.link] + len(packet.data) / hop.rate)
        self._free_at[hop.link] = left
        heapq.heappush(self._packets, packet._replace(time=left + hop.latency, hops=rest))

    def send(self, source: int, link: Link, data: bytes) -> None:
        (sites, near, far, rate, _), ends = self.geography, (source, link.peer)
        hosts = [_Hop(("host", self._ranks[end].host, end == source), rate, 0) for end in ends]
        if sites and sites[source] != sites[link.peer]:
            out, into = (_Hop(("site", sites[end], end == source), self._site_rate, 0) for end in ends)
            hops = [hosts[0], out._replace(latency=far), into, hosts[1]]
        else:
            hops = [hosts[0]._replace(latency=near), hosts[1]]
        packet = _Packet(self.clock, next(self._numbers), hops, link.peer, (source, link.purpose), data)
        self._forward(packet, len(data) / min(hop.rate for hop in hops))
        self.sent[source, link.peer] += len(data)
        self.digest.update(data)

    def receive(self, target: int, link: Link, most: int) -> bytes:
        inbox = self._ranks[target].inboxes[link.peer, link.purpose]
        if len(packet := inbox.popleft()) > most:
            inbox.appendleft(packet[most:])
        self._ranks[target].arrived[2 * link.peer + link.purpose] = len(inbox)
        return bytes(packet[:most])

    def has_caller(self, target: int, peer: int) -> bool:
        return (peer, MESSAGES) in self._ranks[target].inboxes


def _network_of(transport: Transport) -> SimulatedNetwork:
    return transport.owner.value.fabric


@callback
def _send_packet(transport: Transport, transfer: Transfer) -> int:
    leading, length = transfer.preamble_left, min(transfer.left, _PACKET_BYTES)
    packet = ctypes.create_string_buffer(leading + length)
    ctypes.memmove(packet, transfer.preamble_end - leading, leading)
    read(transfer.buffer, transfer.offset, ctypes.addressof(packet) + leading, length)
    _network_of(transport).send(transport.rank, transfer.link, packet.raw)
    return leading + length


@callback
def _receive_packet(transport: Transport, transfer: Transfer) -> int:
    leading = transfer.preamble_left
    data = _network_of(transport).receive(transport.rank, transfer.link, leading or transfer.left)
    if leading:
        ctypes.memmove(transfer.preamble_end - leading, data, len(data))
    elif data and (transfer.buffer or transfer.offset):
        write(transfer.buffer, transfer.offset, np.frombuffer(data, np.uint8).ctypes.data, len(data), False)
    return len(data)


@callback
def _has_sent(transport: Transport, peer: int) -> bool:
    return _network_of(transport).has_caller(transport.rank, peer)


@callback
def _let_others_run(waiter: Waiter, word: Atomic, value: int) -> None:
    _network_of(waiter.transport).idle(waiter, word, value)


@compiled
def _open(transport: Transport, link: Link) -> None:
    """Do nothing, since a simulated link has no state of its own."""


@compiled
def _watch(waiter: Waiter, transfer: Transfer) -> None:
    """Do nothing, since any packet wakes its rank."""


@compiled
def _advance(transport: Transport, transfer: Transfer) -> int:
    link = transfer.link
    if not link.sends and not Words(transport.remote_state)[2 * link.peer + link.purpose]:
        return 0
    count = _send_packet(transport, transfer) if link.sends else _receive_packet(transport, transfer)
    count_off(transfer, count)
    return count


@compiled
def _has_caller(transport: Transport, peer: int) -> bool:
    return _has_sent(transport, peer)


@compiled
def _idle(waiter: Waiter, word: Atomic, value: int) -> None:
    _let_others_run(waiter, word, value)


KIND = LinkKind.new()
KIND.open, KIND.send, KIND.receive = _open.pointer, _advance.pointer, _advance.pointer
KIND.watch, KIND.has_caller = _watch.pointer, _has_caller.pointer
