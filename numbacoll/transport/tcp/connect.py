"""Opens a data socket to a peer when it is first needed. The lower rank dials, if need be when asked to."""

import contextlib
import socket
import time
from collections.abc import Iterable

from numbacoll_tracker import sockets
from numbacoll_tracker.protocol import Message, ProtocolError, field

from ...control.dialling import ask, dial
from ...control.paths import Unreachable
from ...control.server import Server
from ...control.wire import PEER_ERRORS, Wire
from ...jit.structs import Atomic
from ...system import linux, locks, resources
from ..geography import USUAL_RATE
from ..link import COLLECTIVES, LINK_BYTES, MESSAGES, PURPOSES
from ..shm.memory import Mapping
from ..state import Transport
from .audit import NO_COUNTS, Audit, Counts
from .link import BUFFER_BYTES, CONNECTING, LOST, UNOPENED, Layer, Socket, Sockets, Stream, drop_held
from .stalls import StallWatch

DRAIN_SECONDS = 5.0
# Past that many ranks, a socket to each could pass the usual limit of descriptors, which the program keeps.
_MANY_RANKS, _SPARE_DESCRIPTORS = 256, 1024


class Connector:
    """The data sockets of a world, whose ranks it goes by. Only the control thread sets a socket's state."""

    def __init__(self, server: Server) -> None:
        self._server, self._table = server, Mapping(len(PURPOSES) * server.size * Socket.BYTES)
        self.sockets, self.callers = Sockets(self._table.address), Atomic.new()
        self._open: dict[int, tuple[Wire, Mapping, Layer]] = {}  # by the address of its `Socket`
        self._stalls = StallWatch(server)
        self._audit = Audit(server, self._counts)
        server.handlers["data"], server.handlers["connect"] = self._on_data, self._on_request

    def _socket(self, peer: int, purpose: int) -> Socket:
        return self.sockets[len(PURPOSES) * peer + purpose]

    def prepare(self, uses_tcp_within_a_host: bool) -> None:
        """Get what the sockets will need: code to encrypt, and descriptors. All members must be known."""
        server = self._server
        has_hosts = any(member.machine != server.member.machine for member in server.members.values())
        if (has_hosts or uses_tcp_within_a_host) and server.settings.encrypts(has_hosts):
            from . import records

            records.load()
        if server.size > _MANY_RANKS and (has_hosts or uses_tcp_within_a_host):
            resources.allow_descriptors(_SPARE_DESCRIPTORS + len(PURPOSES) * server.size)

    def open(self, peer: int, purpose: int) -> None:
        """Begin to connect, from any thread but the control thread."""
        self._server.post(self._begin(peer, purpose)).result()

    def open_ahead(self, peers: Iterable[int]) -> None:
        """Begin to connect for collectives, and do not wait."""
        for peer in peers:
            self._server.post(self._begin(peer, COLLECTIVES))

    def _for_collectives(self, peer: int) -> socket.socket:
        return self._open[self._socket(peer, COLLECTIVES).address][0].sock

    def round_trip(self, peer: int) -> float:
        """Give the shortest that the kernel has seen to a peer, whose socket for collectives is open."""
        return linux.shortest_round_trip(self._for_collectives(peer))

    def rate(self, peers: Iterable[int]) -> float:
        """Give the bytes a second of the slowest interface on which such peers' sockets are."""
        addresses = {sockets.unmapped(self._for_collectives(peer).getsockname()[0]) for peer in peers}
        return min(filter(None, map(linux.rate_at, addresses)), default=USUAL_RATE)

    async def _begin(self, peer: int, purpose: int) -> None:
        state = self._socket(peer, purpose).state
        if state.value == UNOPENED:
            state.value = CONNECTING
            if self._server.rank < peer:
                self._server.spawn(self._dial(peer, purpose, state))
            elif purpose == MESSAGES:  # the peer may have no reason of its own to dial
                self._server.spawn(self._request(peer, state))

    def _lose(self, peer: int, state: Atomic, error: BaseException) -> None:
        if state.value == CONNECTING:
            if isinstance(error, Unreachable):
                self._server.on_broken_path(peer, error)
            state.value = LOST

    async def _request(self, peer: int, state: Atomic) -> None:
        server = self._server
        try:
            await ask(server.address_of(peer), server.key, {"op": "connect", "rank": server.rank})
        except PEER_ERRORS as error:
            self._lose(peer, state, error)

    async def _on_request(self, peer: Wire, request: Message) -> None:
        await self._begin(self._server.caller(request), MESSAGES)
        await peer.send({})

    async def _dial(self, peer: int, purpose: int, state: Atomic) -> None:
        server, request = self._server, {"op": "data", "rank": self._server.rank, "channel": purpose}
        try:
            wire = await dial(server.remote(server.members[peer], peer), server.key, request)
            self._adopt(peer, purpose, wire)
        except PEER_ERRORS as error:
            self._lose(peer, state, error)

    async def _on_data(self, peer: Wire, request: Message) -> bool:
        if (purpose := field(request, "channel", int)) not in PURPOSES:
            raise ProtocolError("no such channel")
        self._adopt(self._server.caller(request), purpose, peer)
        return True

    def _adopt(self, rank: int, purpose: int, peer: Wire) -> None:
        entry, buffer = self._socket(rank, purpose), Mapping(BUFFER_BYTES)
        if self._server.members[rank].machine == self._server.member.machine:
            # Loopback has no congestion, and BBR's pacing would double the time of a burst.
            peer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            peer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
            peer.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
        else:
            self._stalls.add(peer.sock, rank)
            entry.awaits_bulk = True
        layer = Layer(0)
        if peer.session:
            from . import records

            layer = records.layer_for(peer.session)
        self._open[entry.address], entry.buffer, entry.layer = (peer, buffer, layer), buffer.address, layer
        entry.state.value = peer.sock.fileno() + 1
        self.callers.value += purpose == MESSAGES  # only now, for whoever counts them

    def audit(self, peer: int) -> None:
        """Look for bytes that were lost on the way to or from a peer of another host, from any thread."""
        if self._server.settings.encrypts(is_between_hosts=True):
            self._server.loop.call_soon_threadsafe(self._audit.begin, peer)

    def _counts(self, peer: int) -> list[Counts]:
        def of(entry: Socket) -> Counts:
            if entry.address not in self._open:
                return NO_COUNTS
            (wire, _, layer), sent = self._open[entry.address], entry.sent + 1
            is_starved = bool(layer and layer.needs_input) and not linux.unread_bytes(wire.sock)
            return Counts(
                0 if linux.unsent_bytes(wire.sock) else sent, layer.received + 1 if layer else 0, is_starved
            )

        return [of(self._socket(peer, purpose)) for purpose in PURPOSES]

    def drain(self, transport: Transport, peers: Iterable[int]) -> None:
        """Wait until those peers' kernels have what a communicator has sent, so that its goodbye is later."""
        deadline = time.monotonic() + DRAIN_SECONDS
        places = [(4 * peer + 2 * purpose + 1) * LINK_BYTES for peer in peers for purpose in PURPOSES]
        for stream in (Stream(transport.links + place) for place in places):
            if not stream.chunk_end:
                continue
            sock, entry = self._open[stream.socket.address][0].sock, stream.socket
            with contextlib.suppress(OSError):
                end = min(stream.chunk_end, entry.sent)
                while entry.sent - linux.unsent_bytes(sock) < end and time.monotonic() < deadline:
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
        for wire, *_ in self._open.values():
            wire.close()
        self._open.clear()
