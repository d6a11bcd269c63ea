"""Opens a data socket to a peer when it is first needed. The lower rank dials, if need be when asked to."""

import contextlib
import socket
import time

from numbacoll_tracker.protocol import Message, ProtocolError, field

from ...control.node import Node
from ...control.wire import PEER_ERRORS, Wire, dial
from ...jit.structs import Atomic
from ...system.linux import unsent_bytes
from ..link import COLLECTIVES, CONNECTING, LOST, MESSAGES, UNOPENED
from ..state import Transport

DRAIN_SECONDS = 5.0


class Sockets:
    """Only the control thread writes a link's `socket`, so no state is overwritten."""

    def __init__(self, node: Node, transport: Transport) -> None:
        self._node, self._transport = node, transport
        self._sockets: list[socket.socket] = []
        node.handlers["data"], node.handlers["connect"] = self._on_data, self._on_connection_request

    def _state(self, purpose: int, peer: int) -> Atomic:
        return self._transport.links[purpose * self._node.size + peer].socket

    async def open(self, purpose: int, peer: int) -> None:
        state = self._state(purpose, peer)
        if state.value == UNOPENED:
            state.value = CONNECTING
            if self._node.rank < peer:
                self._node.spawn(self._dial(purpose, peer, state))
            elif purpose == MESSAGES:  # the peer may have no reason of its own to dial
                self._node.spawn(self._request_connection(peer, state))

    async def _request_connection(self, peer: int, state: Atomic) -> None:
        with contextlib.suppress(*PEER_ERRORS):
            await self._node.ask(peer, "connect")
            return
        if state.value == CONNECTING:
            state.value = LOST

    async def _on_connection_request(self, peer: Wire, request: Message) -> None:
        await self.open(MESSAGES, self._node.caller(request))
        await peer.send({})

    async def _dial(self, purpose: int, peer: int, state: Atomic) -> None:
        node, request = self._node, {"op": "data", "rank": self._node.rank, "channel": purpose}
        try:
            self._adopt(purpose, peer, await dial(node.address(peer), node.key, request, watched=False))
        except PEER_ERRORS:
            state.value = LOST

    async def _on_data(self, peer: Wire, request: Message) -> bool:
        purpose = field(request, "channel", int)
        if purpose not in (COLLECTIVES, MESSAGES):
            raise ProtocolError("no such channel")
        self._adopt(purpose, self._node.caller(request), peer)
        return True

    def _adopt(self, purpose: int, rank: int, peer: Wire) -> None:
        self._sockets.append(peer.sock)
        if self._node.members[rank].machine == self._node.member.machine:
            # Loopback has no congestion. Under BBR's pacing, an allreduce of 1 MiB took 2.4 times as long.
            peer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self._state(purpose, rank).value = peer.sock.fileno() + 1
        self._transport.message_sockets.value += purpose == MESSAGES  # only now, for whoever counts them

    def drain(self) -> None:
        """Wait until the peers' kernels have what was sent: closing with unread input would drop it."""
        deadline = time.monotonic() + DRAIN_SECONDS
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                while unsent_bytes(sock) and time.monotonic() < deadline:
                    if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        break
                    sock.getpeername()  # raises once the connection is over
                    time.sleep(0.001)

    def close(self) -> None:
        for sock in self._sockets:
            sock.close()
