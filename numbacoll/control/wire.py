"""Frames and handshakes between workers, on raw non-blocking sockets under asyncio."""

import asyncio
import errno
import hmac
import os
import socket

from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.handshake import Responder
from numbacoll_tracker.protocol import Message, ProtocolError, Refused

from ..system import resources
from ..system.linux import user_of_peer

PEER_ERRORS = (OSError, ProtocolError, Refused)
_HANDSHAKE_TRIES = 5

Address = tuple[str, int] | str  # a host and port, or an abstract Unix socket


class Wire:
    """Reads are exact, so after the last frame the socket can be handed over for raw data."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sockets.own(sock)
        self._turn = asyncio.Lock()
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def send(self, *messages: Message) -> None:
        data = b"".join(map(protocol.encode, messages))
        async with self._turn:
            with resources.told_apart():
                await asyncio.get_running_loop().sock_sendall(self.sock, data)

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
            resources.check(errno.EMFILE)
        if not descriptors:
            raise ConnectionResetError("the connection closed")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def watch(self) -> None:
        """Break if the peer's host falls silent."""
        if self.sock.family != socket.AF_UNIX:
            sockets.watch_liveness(self.sock)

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


def _pass_for(address: str, key: bytes) -> bytes:
    return hmac.digest(key, b"local" + address.encode(), "sha256")


async def admit_local(peer: Wire, key: bytes) -> None:
    """Admit a caller on this host, as the listener's side of `_dial_local`."""
    check_same_user(peer.sock)
    shown = protocol.field(await peer.receive(protocol.MAX_GREETING), "pass", bytes)
    if not hmac.compare_digest(shown, _pass_for(peer.sock.getsockname().decode(), key)):
        raise Refused("it belongs to another world")


async def connect_locally(address: str, *messages: Message) -> Wire:
    """Connect to a process of the same user, which then gets the messages."""
    with resources.told_apart():
        wire = Wire(socket.socket(socket.AF_UNIX))
    try:
        while (error := wire.sock.connect_ex(address)) == errno.EAGAIN:  # its backlog is full
            await asyncio.sleep(0.001)
        resources.check(error)
        if error:
            raise OSError(error, os.strerror(error))
        check_same_user(wire.sock)
        await wire.send(*messages)
        return wire
    except BaseException:
        wire.close()
        raise


async def _dial_local(address: str, key: bytes, request: Message) -> Wire:
    """Nobody can listen in on a Unix socket, and the kernel names its user, so no challenge is needed.

    Without those round trips, a world of 128 ranks on two cores forms in three quarters of the time.
    """
    return await connect_locally(address, {"pass": _pass_for(address, key)}, request)


async def dial(
    address: Address, key: bytes, request: Message, *, watched: bool = True, timeout: float = 0
) -> Wire:
    """Connect, prove the key both ways, and send the request. One of `PEER_ERRORS` means gone.

    The kernel answers for a live peer, so connecting has a deadline. The handshake needs the
    peer's thread, which may be stopped, so it has none.
    """
    if isinstance(address, str):
        return await _dial_local(address, key, request)
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    for attempt in range(1, _HANDSHAKE_TRIES + 1):
        with resources.told_apart():
            wire, connected = Wire(socket.socket(family)), False
        try:
            if watched:
                wire.watch()
            async with asyncio.timeout(timeout or sockets.SILENCE_SECONDS):
                with resources.told_apart():
                    await asyncio.get_running_loop().sock_connect(wire.sock, address)
            if wire.sock.getsockname() == wire.sock.getpeername():
                raise ConnectionRefusedError("nothing listens there")  # TCP met its own SYN
            connected = True
            challenge = await wire.receive(protocol.MAX_GREETING)
            responder = Responder(key, "worker", challenge)
            await wire.send(responder.response, request)  # together, which saves the listener a wake-up
            responder.verify(await wire.receive(protocol.MAX_GREETING))
            return wire
        except BaseException as error:
            wire.close()
            # A listener drops a handshake that takes too long, as when this process was stopped.
            if not (connected and isinstance(error, ConnectionError)) or attempt == _HANDSHAKE_TRIES:
                raise
            await asyncio.sleep(0.002 * attempt**3)
    raise AssertionError("unreachable")


async def ask(address: Address, key: bytes, request: Message, timeout: float = 0) -> Message:
    wire = await dial(address, key, request, timeout=timeout)
    try:
        return protocol.accepted(await wire.receive())
    finally:
        wire.close()
