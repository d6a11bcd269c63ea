"""Frames and handshakes between workers, on raw non-blocking sockets under asyncio."""

import asyncio
import errno
import os
import socket

from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.handshake import Responder
from numbacoll_tracker.protocol import Message, ProtocolError, Refused

from ..jit.system import user_of_peer
from . import shortage

PEER_ERRORS = (OSError, ProtocolError, Refused)
_HANDSHAKE_TRIES = 5


class Wire:
    """Reads are exact, so after the last frame the socket can be handed over for raw data."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sockets.own(sock)
        self._turn = asyncio.Lock()
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def send(self, message: Message) -> None:
        async with self._turn:
            with shortage.told_apart():
                await asyncio.get_running_loop().sock_sendall(self.sock, protocol.encode(message))

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            part = await asyncio.get_running_loop().sock_recv(self.sock, min(size - len(data), 1 << 18))
            if not part:
                raise ConnectionResetError("the connection closed")
            data += part
        return bytes(data)

    async def receive(self, limit: int = protocol.MAX_FRAME) -> Message:
        size = protocol.body_size(await self._read(protocol.HEADER.size), limit)
        return protocol.decode(await self._read(size))

    async def receive_descriptor(self) -> int:
        await readable(self.sock)
        _, descriptors, flags, _ = socket.recv_fds(self.sock, 1, 1)
        if flags & socket.MSG_CTRUNC:
            shortage.check(errno.EMFILE)
        if not descriptors:
            raise ConnectionResetError("the connection closed")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def close(self) -> None:
        self.sock.close()


async def readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock.fileno())


def check_same_user(sock: socket.socket) -> None:
    if user_of_peer(sock) != os.geteuid():
        raise Refused("the local socket's peer is another user")


async def dial(
    address: tuple[str, int] | str, key: bytes, request: Message, *, watched: bool = True, patience: float = 0
) -> Wire:
    """Connect, prove the key both ways, and send the request. One of `PEER_ERRORS` means gone.

    The kernel answers for a live peer, so connecting has a deadline. The handshake needs the
    peer's thread, which may be stopped, so it has none.
    """
    local = isinstance(address, str)
    family = socket.AF_UNIX if local else socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    for attempt in range(1, _HANDSHAKE_TRIES + 1):
        with shortage.told_apart():
            wire, connected = Wire(socket.socket(family)), False
        try:
            if watched and not local:
                sockets.watch_liveness(wire.sock)
            async with asyncio.timeout(patience or sockets.SILENCE_SECONDS):
                with shortage.told_apart():
                    await asyncio.get_running_loop().sock_connect(wire.sock, address)
            if local:
                check_same_user(wire.sock)
            elif wire.sock.getsockname() == wire.sock.getpeername():
                raise ConnectionRefusedError("nothing listens there")  # TCP met its own SYN
            connected = True
            challenge = await wire.receive(protocol.MAX_GREETING)
            responder = Responder(key, "worker", challenge)
            await wire.send(responder.response)
            responder.verify(await wire.receive(protocol.MAX_GREETING))
            await wire.send(request)
            return wire
        except BaseException as error:
            wire.close()
            # A listener drops a handshake that takes too long, as when this process was stopped.
            if not (connected and isinstance(error, ConnectionError)) or attempt == _HANDSHAKE_TRIES:
                raise
            await asyncio.sleep(0.002 * attempt**3)
    raise AssertionError("unreachable")


async def ask(address: tuple[str, int], key: bytes, request: Message, patience: float = 0) -> Message:
    wire = await dial(address, key, request, patience=patience)
    try:
        return protocol.accepted(await wire.receive())
    finally:
        wire.close()
