"""Opens a data socket to a peer when it is first needed. The lower rank dials, if need be when asked to."""

import contextlib
import socket
import time
from collections.abc import Iterable

from numbacoll_tracker.protocol import Message, ProtocolError, field

from ...control.server import Server
from ...control.wire import PEER_ERRORS, Wire, ask, dial
from ...jit.structs import Atomic
from ...system import locks
from ...system.linux import unsent_bytes
from ..link import LINK_BYTES, MESSAGES, PURPOSES
from ..shm.memory import Mapping
from ..state import Transport
from .link import BUFFER_BYTES, CONNECTING, LOST, UNOPENED, Socket, Sockets, Stream, drop_held

DRAIN_SECONDS = 5.0


class Connector:
    """The data sockets of a world, whose ranks it goes by. Only the control thread sets a socket's state."""

    def __init__(self, server: Server) -> None:
        self._server, self._table = server, Mapping(len(PURPOSES) * server.size * Socket.BYTES)
        self.sockets, self.callers = Sockets(self._table.address), Atomic.new()
        self._open: dict[int, tuple[socket.socket, Mapping]] = {}  # by the address of its `Socket`
        server.handlers["data"], server.handlers["connect"] = self._on_data, self._on_request

    def _socket(self, peer: int, purpose: int) -> Socket:
        return self.sockets[len(PURPOSES) * peer + purpose]

    def open(self, peer: int, purpose: int) -> None:
        """Begin to connect, from any thread but the control thread."""
        self._server.post(self._begin(peer, purpose)).result()

    async def _begin(self, peer: int, purpose: int) -> None:
        state = self._socket(peer, purpose).state
        if state.value == UNOPENED:
            state.value = CONNECTING
            if self._server.rank < peer:
                self._server.spawn(self._dial(peer, purpose, state))
            elif purpose == MESSAGES:  # the peer may have no reason of its own to dial
                self._server.spawn(self._request(peer, state))

    async def _request(self, peer: int, state: Atomic) -> None:
        server = self._server
        with contextlib.suppress(*PEER_ERRORS):
            await ask(
                server.nearest_address(server.members[peer]),
                server.key,
                {"op": "connect", "rank": server.rank},
            )
            return
        if state.value == CONNECTING:
            state.value = LOST

    async def _on_request(self, peer: Wire, request: Message) -> None:
        await self._begin(self._server.caller(request), MESSAGES)
        await peer.send({})

    async def _dial(self, peer: int, purpose: int, state: Atomic) -> None:
        server, request = self._server, {"op": "data", "rank": self._server.rank, "channel": purpose}
        try:
            self._adopt(
                peer,
                purpose,
                await dial(server.address(server.members[peer]), server.key, request, watched=False),
            )
        except PEER_ERRORS:
            state.value = LOST

    async def _on_data(self, peer: Wire, request: Message) -> bool:
        if (purpose := field(request, "channel", int)) not in PURPOSES:
            raise ProtocolError("no such channel")
        self._adopt(self._server.caller(request), purpose, peer)
        return True

    def _adopt(self, rank: int, purpose: int, peer: Wire) -> None:
        if self._server.members[rank].machine == self._server.member.machine:
            # Loopback has no congestion, and BBR's pacing would double the time of a burst.
            peer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        entry, buffer = self._socket(rank, purpose), Mapping(BUFFER_BYTES)
        self._open[entry.address], entry.buffer = (peer.sock, buffer), buffer.address
        entry.state.value = peer.sock.fileno() + 1
        self.callers.value += purpose == MESSAGES  # only now, for whoever counts them

    def drain(self, transport: Transport, peers: Iterable[int]) -> None:
        """Wait until those peers' kernels have what a communicator has sent, so that its goodbye is later."""
        deadline = time.monotonic() + DRAIN_SECONDS
        places = [(4 * peer + 2 * purpose + 1) * LINK_BYTES for peer in peers for purpose in PURPOSES]
        for stream in (Stream(transport.links + place) for place in places):
            if not stream.chunk_end:
                continue
            sock, entry = self._open[stream.socket.address][0], stream.socket
            with contextlib.suppress(OSError):
                end = min(stream.chunk_end, entry.sent)
                while entry.sent - unsent_bytes(sock) < end and time.monotonic() < deadline:
                    sock.getpeername()  # it raises once the connection is over
                    time.sleep(0.001)

    def drop_held(self, transport: Transport) -> None:
        """Free what has come for communicators that are closed."""
        for entry in map(Socket, list(self._open)):
            if entry.held.first and locks.take(entry.receive_lock, False):
                try:
                    drop_held(transport, entry)
                finally:
                    entry.receive_lock.value = 0

    def close(self) -> None:
        for sock, _ in self._open.values():
            sock.close()
        self._open.clear()
