"""Reaching another worker: over its Unix socket, at any of its addresses, or by having it call back."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.handshake import WORKER, Responder
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message, ProtocolError, Refused
from numbacoll_tracker.settings import NetworkSettings

from ..system import resources
from .paths import Unreachable
from .wire import PEER_ERRORS, Wire, connect_locally, pass_for

_HANDSHAKE_TRIES = 5
_STAGGER_SECONDS = 0.25  # from trying one way to a worker to trying the next as well
_CALL_BACK_SECONDS = 2.5
_CALLED_BACK = ""

_routes: dict[str, str] = {}  # by machine: the address at which it has answered, or else `_CALLED_BACK`


class Remote(NamedTuple):
    """A worker's TCP listener."""

    member: Member
    hosts: tuple[str, ...]  # with the likeliest first
    encrypts: bool
    silence: float
    call_back: Callable[[], Awaitable[Wire]] | None = None  # has it dial this worker

    @classmethod
    def of(cls, member: Member, tracker_host: str, machine: str, settings: NetworkSettings) -> "Remote":
        """Describe it for a dialler on that `machine`."""
        hosts = dict.fromkeys((member.address or tracker_host, *member.other_addresses))
        return cls(member, tuple(hosts), settings.encrypts(member.machine != machine), settings.silence)


Address = Remote | str  # the latter is an abstract Unix socket


async def _connect(remote: Remote, host: str, seconds: float) -> Wire:
    with resources.told_apart():
        wire = Wire(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET), remote.silence)
    try:
        wire.watch()
        async with asyncio.timeout(seconds):
            with resources.told_apart():
                await asyncio.get_running_loop().sock_connect(wire.sock, (host, remote.member.port))
        if wire.sock.getsockname() == wire.sock.getpeername():
            raise ConnectionRefusedError("nothing listens there")  # TCP met its own SYN
        return wire
    except BaseException:
        wire.close()
        raise


class _Race:
    """The ways to one worker, of which the first to end in a handshake wins."""

    def __init__(self, remote: Remote, key: bytes, seconds: float) -> None:
        self._remote, self._key, self._seconds = remote, key, seconds
        self._known = _routes.get(remote.member.machine)
        self._hosts = (self._known,) if self._known and self._known in remote.hosts else remote.hosts
        self._has_connected = False

    async def _greet(self, host: str) -> Wire:
        """Connect, and prove the key both ways.

        The kernel answers for a live peer, so connecting has a deadline. The handshake needs the peer's
        thread, which may be stopped, so it has none.
        """
        remote, attempt = self._remote, 0
        while True:
            wire, self._has_connected = await _connect(remote, host, self._seconds), True
            try:
                challenge = await wire.receive(protocol.MAX_GREETING)
                responder = Responder(self._key, WORKER, challenge, remote.encrypts, remote.member.identity)
                await wire.send(responder.response)
                responder.verify(await wire.receive(protocol.MAX_GREETING))
                wire.session = responder.session
                return wire
            except BaseException as error:
                wire.close()
                # A listener drops a handshake that takes too long, as when this process was stopped.
                may_pass = isinstance(error, ConnectionError | ProtocolError | Refused)
                if (attempt := attempt + 1) == _HANDSHAKE_TRIES or not may_pass:
                    raise
                await asyncio.sleep(0.002 * attempt**3)

    async def _directly(self, place: int) -> Wire:
        if place:
            await asyncio.sleep(place * _STAGGER_SECONDS)
        return await self._greet(self._hosts[place])

    async def _by_call_back(self, call_back: Callable[[], Awaitable[Wire]]) -> Wire:
        await asyncio.sleep(0 if self._known == _CALLED_BACK else _STAGGER_SECONDS)
        if self._has_connected and len(self._hosts) == 1:
            raise TimeoutError
        async with asyncio.timeout(min(self._seconds, _CALL_BACK_SECONDS)):
            return await call_back()

    def _verdict(self, errors: list[BaseException]) -> BaseException:
        if not isinstance(errors[0], PEER_ERRORS) or isinstance(errors[0], ConnectionError):
            return errors[0]
        port = self._remote.member.port
        return Unreachable({sockets.format_address(host, port): e for host, e in zip(self._hosts, errors)})

    async def run(self) -> Wire:
        direct = [asyncio.create_task(self._directly(place)) for place in range(len(self._hosts))]
        ways = dict(zip(direct, self._hosts))
        if self._remote.call_back:
            ways[asyncio.create_task(self._by_call_back(self._remote.call_back))] = _CALLED_BACK
        left, winner = set(ways), None
        try:
            while left:
                done, left = await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
                if winner := next((way for way in done if not way.exception()), None):
                    _routes[self._remote.member.machine] = ways[winner]
                    return winner.result()
                if left.isdisjoint(direct) and isinstance(direct[0].exception(), ConnectionError):
                    break  # its host has answered, so it is gone
            raise self._verdict([way.exception() or TimeoutError() for way in direct])
        finally:
            for way in ways.keys() - {winner}:
                way.cancel()
                _discard(way) if way.done() else way.add_done_callback(_discard)


def _discard(way: asyncio.Task[Wire]) -> None:
    if not way.cancelled() and not way.exception():
        way.result().close()


async def dial(address: Address, key: bytes, request: Message, timeout: float = 0) -> Wire:
    """Connect, prove the key, and send the request. One of `PEER_ERRORS` means that the worker is gone.

    Nobody can listen in on a Unix socket, and the kernel names its user, so that needs no challenge. Without
    those round trips, a world of 128 ranks on two cores forms in three quarters of the time.
    """
    if isinstance(address, str):
        return await connect_locally(address, {"pass": pass_for(address, key)}, request)
    wire = await _Race(address, key, timeout or address.silence).run()
    try:
        await wire.send(request)
        return wire
    except BaseException:
        wire.close()
        raise


async def ask(address: Address, key: bytes, request: Message, timeout: float = 0) -> Message:
    with contextlib.closing(await dial(address, key, request, timeout)) as wire:
        return protocol.accepted(await wire.receive())
