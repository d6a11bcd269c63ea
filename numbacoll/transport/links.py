"""What the control thread fetches for the data path: sockets on first use, and shared memory."""

import asyncio
import contextlib
import fcntl
import os
import socket
import sys
import termios
import time

from numbacoll_tracker.protocol import Message, ProtocolError, field

from ..control import wire
from ..control.node import Node, local_address
from ..control.wire import PEER_ERRORS, Wire
from .fabric import COLLECTIVES, MESSAGES
from .memory import Mapping, Words, create_shared
from .native import words as w

DRAIN_SECONDS = 5.0


class Links:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.table = Words(16 * node.size)
        self.table.array[:] = w.NO_LINK
        self._sockets: list[socket.socket] = []
        self._offers: dict[int, asyncio.Future[tuple[int, asyncio.Queue[None]]]] = {}
        node.handlers |= {"data": self._on_data, "memory": self._on_memory}

    # Sockets: the lower rank dials. Only this thread writes the table, so no state is overwritten.

    async def open(self, channel: int, peer: int) -> None:
        entry = 8 * (channel * self.node.size + peer)
        if self.table[entry] == w.NO_LINK:
            self.table[entry] = w.LINK_PENDING
            if self.node.rank < peer:
                self.node.spawn(self._dial(channel, peer, entry))

    async def _dial(self, channel: int, peer: int, entry: int) -> None:
        try:
            self._adopt(entry, await self.node.dial(peer, "data", watched=False, channel=channel))
        except PEER_ERRORS:
            self.table[entry] = w.LINK_LOST

    async def _on_data(self, peer: Wire, request: Message) -> bool:
        channel = field(request, "channel", int)
        if channel not in (COLLECTIVES, MESSAGES):
            raise ProtocolError("no such channel")
        self._adopt(8 * (channel * self.node.size + self.node.caller(request)), peer)
        return True

    def _adopt(self, entry: int, peer: Wire) -> None:
        self._sockets.append(peer.sock)
        self.table[entry] = peer.sock.fileno()

    def drain(self) -> None:
        """Wait until the peers' kernels have what was sent: closing with unread input would drop it."""
        deadline = time.monotonic() + DRAIN_SECONDS
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                while _unsent(sock) and time.monotonic() < deadline:
                    if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        break
                    sock.getpeername()  # raises once the connection is over
                    time.sleep(0.001)

    def close(self) -> None:
        for sock in self._sockets:
            sock.close()

    # Shared memory: the host's first rank makes it, and the others ask for its descriptor.

    def _offer(self, number: int) -> asyncio.Future[tuple[int, asyncio.Queue[None]]]:
        return self._offers.setdefault(number, self.node.loop.create_future())

    async def share(self, number: int, size: int, local: list[int]) -> Mapping:
        """Map the same `size` bytes as the other `local` ranks do for this number."""
        if self.node.rank != local[0]:
            address = local_address(self.node.members[local[0]])
            with contextlib.closing(
                await wire.dial(address, self.node.key, {"op": "memory", "number": number})
            ) as peer:
                descriptor = await peer.receive_descriptor()
        else:
            descriptor = create_shared(size)
        try:
            if self.node.rank == local[0]:
                served: asyncio.Queue[None] = asyncio.Queue()
                self._offer(number).set_result((descriptor, served))
                for _ in local[1:]:
                    await served.get()
            return Mapping(size, descriptor)
        finally:
            self._offers.pop(number, None)
            os.close(descriptor)

    async def _on_memory(self, peer: Wire, request: Message) -> None:
        number = field(request, "number", int)
        descriptor, served = await asyncio.shield(self._offer(number))
        if number in self._offers and peer.sock.family == socket.AF_UNIX:
            socket.send_fds(peer.sock, [b"\0"], [descriptor])
            served.put_nowait(None)


def _unsent(sock: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
