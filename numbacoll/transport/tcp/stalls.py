"""Finds data sockets whose path has stalled, from what the kernel tells of their retransmissions and probes.

The kernel's own limit, `TCP_USER_TIMEOUT`, would also end a connection whose peer is only slow to read.
"""

import asyncio
import socket
import struct

from numbacoll_tracker import sockets

from ...control import paths
from ...control.server import Server

_LOOK_SECONDS = 1.0
_GRACE_SECONDS = 2.0  # in which the control connections find a whole host silent, and so name it alone
_ESTABLISHED = 1
_TCP_INFO = struct.Struct("=BxBB56xI56xQ100xI")  # state, retransmits, probes, MTU, bytes acknowledged, window


class StallWatch:
    """Only the control thread may use it."""

    def __init__(self, server: Server) -> None:
        self._server, self._silence = server, server.settings.silence
        self._ranks: dict[socket.socket, int] = {}
        # For each socket that awaits an answer: the bytes acknowledged, and since when.
        self._unanswered: dict[socket.socket, tuple[int, float]] = {}

    def add(self, sock: socket.socket, rank: int) -> None:
        sockets.keep_alive(sock, self._silence)
        if not self._ranks:
            self._server.spawn(self._watch())
        self._ranks[sock] = rank

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for sock, rank in self._ranks.items():
                self._look_at(sock, rank, self._server.loop.time())

    def _look_at(self, sock: socket.socket, rank: int, now: float) -> None:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        # Linux tells the peer's window from 5.4. Before that, it is taken to be open.
        state, retransmits, probes, mtu, acknowledged, window = _TCP_INFO.unpack(
            info.ljust(_TCP_INFO.size, b"\1")
        )
        before, since = self._unanswered.pop(sock, (acknowledged, now))
        if state == _ESTABLISHED and (probes > 1 or (retransmits and window)) and acknowledged == before:
            self._unanswered[sock] = acknowledged, since
            if now - since >= self._silence + _GRACE_SECONDS:
                self._server.on_broken_path(rank, paths.stalled(self._silence, mtu))
