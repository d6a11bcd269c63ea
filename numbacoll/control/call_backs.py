"""Lets a worker reach one that it cannot dial, as behind NAT. It asks over the mesh to be dialled."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Collection

from numbacoll_tracker.protocol import Message, field

from . import dialling
from .server import Server
from .wire import PEER_ERRORS, Wire

_MOST_HOPS = 64
_AGAIN_SECONDS = 1.0  # a request is lost if it meets a part of the mesh that is still forming


def next_hop(rank: int, target: int, linked: Collection[int]) -> int | None:
    """Choose the way to a rank: directly, along the tree, or if that is cut, by the nearest neighbour."""
    below = target
    while (below - 1) // 2 > rank:
        below = (below - 1) // 2
    in_tree = below if (below - 1) // 2 == rank else (rank - 1) // 2
    nearest = min(linked, key=lambda peer: abs(peer - target), default=None)
    return in_tree if in_tree in linked and target not in linked else nearest


class CallBacks:
    """Its ranks are the world's. Only the control thread may use it."""

    def __init__(self, server: Server, linked: Collection[int], send: Callable[[int, Message], None]) -> None:
        self._server, self._linked, self._send = server, linked, send
        self._numbers, self._awaited = itertools.count(), dict[tuple[int, int], asyncio.Future[Wire]]()
        server.handlers["called_back"], server.call_back = self._on_call, self._ask_for_call

    async def _ask_for_call(self, rank: int) -> Wire:
        number, own = next(self._numbers), self._server.rank
        call = self._awaited[rank, number] = self._server.loop.create_future()
        try:
            while not call.done():
                self.pass_on({"call_back": number, "rank": own, "target": rank, "hops": _MOST_HOPS}, own)
                await asyncio.wait([call], timeout=_AGAIN_SECONDS)
            return call.result()
        except asyncio.CancelledError:
            if call.done() and not call.cancelled():
                call.result().close()
            raise
        finally:
            del self._awaited[rank, number]

    async def _on_call(self, peer: Wire, request: Message) -> bool:
        call = self._awaited.get((self._server.caller(request), field(request, "number", int)))
        if not call or call.done():
            return False
        call.set_result(peer)
        return True

    def pass_on(self, news: Message, sender: int) -> None:
        server, target, hops = self._server, field(news, "target", int), field(news, "hops", int)
        if target == server.rank:
            server.spawn(self._call(server.caller(news), field(news, "call_back", int)))
        elif hops > 0 and (hop := next_hop(server.rank, target, set(self._linked) - {sender})) is not None:
            self._send(hop, news | {"hops": hops - 1})

    async def _call(self, rank: int, number: int) -> None:
        """Dial the rank, and then serve its request as if it had dialled."""
        server, request = self._server, {"op": "called_back", "rank": self._server.rank, "number": number}
        with contextlib.suppress(*PEER_ERRORS):
            if member := server.members.get(rank):  # which a world that is forming may not know yet
                server.serve(await dialling.dial(server.remote(member), server.key, request))
