"""Frames between workers, on raw non-blocking sockets under asyncio."""

import asyncio
import contextlib
import errno
import hmac
import os
import socket
from typing import TYPE_CHECKING

from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.protocol import Damaged, Message, ProtocolError, Refused
from numbacoll_tracker.settings import SILENCE_SECONDS

from ..system import resources
from ..system.linux import user_of_peer

if TYPE_CHECKING:
    from numbacoll_tracker.tls import Session

PEER_ERRORS = (OSError, ProtocolError, Refused)


class Wire:
    """Reads are exact, so after the last frame the socket can be handed over for raw data."""

    def __init__(self, sock: socket.socket, silence: float = SILENCE_SECONDS) -> None:
        self.sock, self._silence = sockets.own(sock), silence
        self.session: Session | None = None  # once the handshake has made one; it keeps what was read ahead
        self._turn = asyncio.Lock()
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def send(self, *messages: Message) -> None:
        data = b"".join(map(protocol.encode, messages))
        async with self._turn:
            data = self.session.seal(data) if self.session else data
            with resources.told_apart():
                await asyncio.get_running_loop().sock_sendall(self.sock, data)

    async def _from_socket(self, most: int) -> bytes:
        if not (data := await asyncio.get_running_loop().sock_recv(self.sock, most)):
            raise ConnectionResetError("the connection closed")
        return data

    async def _from_session(self, session: "Session", most: int) -> bytes:
        try:
            while not (data := session.read(most)):
                session.feed(await self._from_socket(protocol.RECORD_BYTES))
            return data
        except Damaged:
            with contextlib.suppress(OSError):  # or else the peer would take the close for a death
                self.sock.send(session.output())
            raise

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while left := min(size - len(data), 1 << 18):
            data += await (
                self._from_session(self.session, left) if self.session else self._from_socket(left)
            )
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
        """Make a TCP connection break if the peer's host falls silent."""
        sockets.watch_liveness(self.sock, self._silence)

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


def pass_for(address: str, key: bytes) -> bytes:
    return hmac.digest(key, b"local" + address.encode(), "sha256")


async def admit_local(peer: Wire, key: bytes) -> None:
    """Admit a caller on this host, which shows a pass in place of a handshake."""
    check_same_user(peer.sock)
    shown = protocol.field(await peer.receive(protocol.MAX_GREETING), "pass", bytes)
    if not hmac.compare_digest(shown, pass_for(peer.sock.getsockname().decode(), key)):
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
