"""The exchange that opens every collective. Its pattern depends on the communicator alone.

It checks that all ranks run the same call, and small payloads ride along to every rank. A host's
ranks meet on their board; between hosts, their first ranks run Bruck's allgather in log2(hosts)
rounds. A disagreement spreads along the same paths, so every rank reaches the same verdict.
"""

import itertools
from collections.abc import Sequence

from ..transport.native import words as w
from ..transport.schedule import Builder, Span, Transfer
from ..transport.topology import Topology

# The bytes that all ranks together may post. Past these, working in slices was faster.
_RIDE_IN_A_HOST = 32 << 10
_RIDE_BETWEEN_HOSTS = 128 << 10


def _aligned(size: int) -> int:
    return -(-size // 16) * 16


def rides(topology: Topology, sizes: Sequence[int]) -> bool:
    total = sum(map(_aligned, sizes))
    if len(topology.hosts) == 1:
        return total <= _RIDE_IN_A_HOST
    return total <= (w.SLOT_BYTES if topology.size == 2 else _RIDE_BETWEEN_HOSTS)


def _post(b: Builder, outbox: Span, payload: Sequence[tuple[Span, int]]) -> None:
    for span, length in payload:
        b.copy(outbox, span, length)
        outbox = outbox.plus(length)


def publish(b: Builder, payload: Sequence[tuple[Span, int]], sizes: Sequence[int]) -> list[Span]:
    """Check, and give where each rank's payload can be read until the next sync."""
    topology, largest = b.topology, max(sizes)
    hosts, local = topology.hosts, topology.local
    if len(hosts) == 1 or len(local) > 1:
        _post(b, b.outbox(largest), payload)
        b.sync()
    if len(hosts) == 1:
        return [b.inbox(rank, largest) for rank in range(topology.size)]

    # The first rank collects all payloads in its slot, host by host, starting with its own.
    order = hosts[topology.host :] + hosts[: topology.host]
    ranks = [rank for host in order for rank in host]
    places = dict(zip(ranks, itertools.accumulate((_aligned(sizes[rank]) for rank in ranks), initial=0)))
    edges = [places[host[0]] for host in order] + [sum(map(_aligned, sizes))]
    if topology.index == 0:
        board = b.outbox()
        _post(b, board, payload)
        for index, rank in enumerate(local[1:], 1):
            b.copy(board.plus(places[rank]), b.inbox(index, largest), sizes[rank])
        for distance in (1 << k for k in range((len(hosts) - 1).bit_length())):
            count = min(distance, len(hosts) - distance)
            mine, theirs = b.block(w.WANT), b.block(w.WANT)
            mine[w.FRAME_LENGTH] = edges[count]
            b.copy(b.absolute(mine.address + w.OFFER), b.standing, 8)
            length = edges[distance + count] - edges[distance]
            b.exchange(
                [Transfer(order[-distance][0], board, edges[count], mine)],
                [Transfer(order[distance][0], board.plus(edges[distance]), length, theirs, b.signature)],
            )
            b.expect(theirs.address + w.OFFER, b.signature)
    b.sync()
    b.verdict()
    return [b.inbox(0).plus(places[rank]) for rank in range(topology.size)]


def check(b: Builder) -> None:
    if not b.opened:
        publish(b, [], [0] * b.topology.size)
