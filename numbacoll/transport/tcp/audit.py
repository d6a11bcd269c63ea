"""Finds bytes that something on an encrypted link has swallowed, which TLS shows only once more arrive.

A rank whose wait stands still compares counts with the peer that it waits for. Bytes are lost if one end's
kernel has had them acknowledged, while the other end has read all that it has, and is still short.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from numbacoll_tracker.protocol import Message, field

from ...control import dialling, paths
from ...control.server import Server
from ...control.wire import PEER_ERRORS, Wire


class Counts(NamedTuple):
    """One end of a socket. Its opening counts as a byte each way."""

    delivered: int  # the plain bytes sent, if all are acknowledged; or else 0
    received: int
    is_starved: bool


NO_COUNTS = Counts(0, 0, True)  # of a socket that has not opened at this end


class Audit:
    """Its ranks are the world's. Only the control thread may use it."""

    def __init__(self, server: Server, counts: Callable[[int], list[Counts]]) -> None:
        """`counts(rank)` describes this end of the sockets to a rank, by their purpose."""
        self._server, self._counts = server, counts
        self._shortfalls: dict[int, list[tuple[Counts, Counts]]] = {}
        self._asking: set[int] = set()
        server.handlers["counts"] = self._on_request

    async def _on_request(self, peer: Wire, request: Message) -> None:
        await peer.send({"counts": self._counts(self._server.caller(request))})

    def begin(self, rank: int) -> None:
        if rank not in self._asking:
            self._asking.add(rank)
            self._server.spawn(self._compare(rank)).add_done_callback(lambda _: self._asking.discard(rank))

    async def _compare(self, rank: int) -> None:
        """Fail the link if it is short of the same bytes as last time, since a proxy may only be slow."""
        server, request = self._server, {"op": "counts", "rank": self._server.rank}
        with contextlib.suppress(*PEER_ERRORS):
            reply = await dialling.ask(server.address_of(rank), server.key, request)
            ends = list(zip(self._counts(rank), map(Counts._make, field(reply, "counts", list))))
            ways = [*ends, *((theirs, ours) for ours, theirs in ends)]
            short = [(sender, to) for sender, to in ways if to.is_starved and sender.delivered > to.received]
            before, self._shortfalls[rank] = self._shortfalls.get(rank, []), short
            if set(short) & set(before):
                server.on_broken_path(rank, paths.damaged())
