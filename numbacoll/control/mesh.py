"""`Mesh` keeps a world's control connections, one to each peer, which carry the news of all communicators."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from numbacoll_tracker.protocol import Damaged, Message

from . import dialling
from .call_backs import CallBacks
from .server import Server
from .wire import PEER_ERRORS, Wire

GOODBYE_SECONDS = 1.0


class Mesh:
    """Its ranks are the world's. Only the control thread may use it, but for `is_linked`."""

    def __init__(
        self,
        server: Server,
        on_news: Callable[[int, Message], None],
        on_loss: Callable[[int, BaseException], None],
    ) -> None:
        self._server, self._on_news, self._on_loss = server, on_news, on_loss
        self._wires: dict[int, list[Wire]] = {}  # there are two if both ends have dialled at once
        self._dialling: set[int] = set()
        self._damaged: set[int] = set()
        self._unsent: dict[int, list[Message]] = {}
        self._sending: set[asyncio.Task[None]] = set()
        self.changed = asyncio.Event()  # a connection has come or gone, or news has
        self._call_backs = CallBacks(server, self._wires, self.send)
        server.handlers["link"] = self._on_link

    def is_linked(self, rank: int) -> bool:
        return rank in self._wires

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()

    def link(self, rank: int) -> None:
        if rank not in self._wires and rank not in self._dialling and rank in self._server.members:
            self._dialling.add(rank)
            self._server.spawn(self._dial(rank))

    def send(self, rank: int, news: Message) -> None:
        """Send news now, or once there is a connection."""
        if rank in self._wires:
            self._begin_sending(_send_quietly(self._wires[rank][0], news))
        else:
            self._unsent.setdefault(rank, []).append(news)

    def _begin_sending(self, work: Coroutine[Any, Any, None]) -> None:
        self._sending.add(task := self._server.spawn(work))
        task.add_done_callback(self._sending.discard)

    async def flush(self) -> None:
        deadline = self._server.loop.time() + GOODBYE_SECONDS
        while self._sending and (left := deadline - self._server.loop.time()) > 0:
            await asyncio.wait(self._sending, timeout=left)

    async def hang_up(self, silent: Collection[int]) -> None:
        """Wait a little for all but the `silent` to hang up too, which shows that they have heard all."""
        await self.flush()
        for peer in (peer for wires in self._wires.values() for peer in wires):
            with contextlib.suppress(OSError):
                peer.sock.shutdown(socket.SHUT_WR)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self.until(lambda: self._wires.keys() <= set(silent))

    async def _dial(self, rank: int) -> None:
        server, request = self._server, {"op": "link", "rank": self._server.rank}
        try:
            peer = await dialling.dial(server.address_of(rank), server.key, request)
        except PEER_ERRORS as error:
            return self._lose(rank, error)
        finally:
            self._dialling.discard(rank)
            self.changed.set()
        with contextlib.closing(peer):
            return await self._listen(peer, rank)

    async def _on_link(self, peer: Wire, request: Message) -> None:
        await self._listen(peer, self._server.caller(request))

    async def _listen(self, peer: Wire, rank: int) -> None:
        self._wires.setdefault(rank, []).append(peer)
        for news in self._unsent.pop(rank, []):
            self.send(rank, news)
        try:
            try:
                while True:
                    self.changed.set()
                    news = await peer.receive()
                    self._call_backs.pass_on(news, rank) if "call_back" in news else self._on_news(rank, news)
            finally:
                self._wires[rank].remove(peer)
                if not self._wires[rank]:
                    del self._wires[rank]
                self.changed.set()
        except PEER_ERRORS as error:
            self._lose(rank, error)

    def _lose(self, rank: int, error: BaseException) -> None:
        if isinstance(error, Damaged):  # news may be lost, even if another connection is left
            self._server.on_broken_path(rank, error)
            if rank not in self._damaged:  # the peer must hear of it, or it takes this rank for dead
                self._damaged.add(rank)
                self.link(rank)
                self._begin_sending(self.until(lambda: rank not in self._dialling))
        if rank not in self._wires:
            self._unsent.pop(rank, None)
            self._on_loss(rank, error)


async def _send_quietly(peer: Wire, news: Message) -> None:
    """Send news, and leave it to the connection's reader to report its loss."""
    with contextlib.suppress(*PEER_ERRORS, ValueError):
        await peer.send(news)
