"""`Node`: a communicator's background thread and listeners, which serve only its own world."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.handshake import Challenger, world_key
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message, ProtocolError, Refused

from ..system import resources
from . import host, status_socket, wire
from .wire import PEER_ERRORS, Wire

T = TypeVar("T")

MAX_UNAUTHENTICATED = 512  # connections that have not proved the world's key yet
GREETING_SECONDS = 30.0
_CLOSING_SECONDS = 3.0
_SHORT_SECONDS = 0.5  # for which a caller may wait for a descriptor to be freed

# Given the connection and its request. It returns True to keep the socket open.
Handler = Callable[[Wire, Message], Awaitable[bool | None]]


class Endpoint(NamedTuple):
    """Where a worker listens. Communicators made from this one inherit it."""

    bind: str
    ports: range
    tracker_host: str
    token: str


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        try:
            # Not epoll: a forked child would share its kernel state with this process.
            super().__init__(selectors.PollSelector())
        except OSError:
            asyncio.BaseEventLoop.close(self)  # or its destructor trips over the sockets that it lacks
            raise


def show(answer: Message) -> status_socket.StatusQuery:
    """For the window of a node that is in no world yet."""

    async def query(request: Message) -> Message:
        return answer

    return query


class Node:
    def __init__(self, endpoint: Endpoint | None) -> None:
        """With no endpoint, for a world of one, nothing listens."""
        self.endpoint = endpoint
        self.handlers: dict[str, Handler] = {}
        self.members: dict[int, Member] = {}
        self.rank, self.size, self.world, self.key = 0, 1, b"", b""
        self._listeners: list[socket.socket] = []
        self._status_socket: socket.socket | None = None
        self.query: Callable[[Message], Awaitable[Message]] = show({})
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unauthenticated, self._is_stopped = 0, False
        # Given what has ended one of its tasks, such as a shortage. No peer is at fault for that.
        self.on_trouble: Callable[[BaseException], None] = lambda error: None
        address, port = "", 0
        with contextlib.ExitStack() as undo:
            if endpoint:
                self._listeners.append(undo.enter_context(sockets.listen(endpoint.bind, endpoint.ports)))
                bound, port = self._listeners[0].getsockname()[:2]
                address = "" if sockets.is_wildcard(bound) else bound
            self.member = Member(socket.gethostname(), os.getpid(), host.identity(), address, port)
            if endpoint:
                local = undo.enter_context(sockets.own(socket.socket(socket.AF_UNIX)))
                self._listeners.append(local)
                local.bind(local_address(self.member))
                local.listen(4096)
                local.setblocking(False)
                self._status_socket = undo.enter_context(status_socket.open_one())
            self.loop = undo.enter_context(contextlib.closing(_Loop()))
            self._thread = threading.Thread(target=self._run, name="numbacoll-control", daemon=True)
            undo.callback(self._stop)
            self._thread.start()
            if self._status_socket:
                self.loop.call_soon_threadsafe(self._serve_status, self._status_socket)
            undo.pop_all()

    def _serve_status(self, status_listener: socket.socket) -> None:
        self.spawn(status_socket.serve(status_listener, lambda request: self.query(request)))

    def place(self, rank: int, size: int, world: bytes, members: dict[int, Member]) -> None:
        self.rank, self.size, self.world = rank, size, world
        self.members = members | {rank: self.member}
        self.key = world_key(self.endpoint.token if self.endpoint else "", world)

    def open(self) -> None:
        """Start serving, once the handlers are in place. Callers have waited in the backlog till now."""
        for listener in self._listeners:
            self.loop.call_soon_threadsafe(self.spawn, self._accept(listener))

    def name(self, rank: int) -> str:
        return f"rank {rank} ({self.members[rank]})" if rank in self.members else f"rank {rank}"

    def address(self, rank: int) -> tuple[str, int]:
        return self._address_of(self.members[rank])

    def _address_of(self, member: Member) -> tuple[str, int]:
        assert self.endpoint
        return member.address or self.endpoint.tracker_host, member.port

    def nearest_address(self, rank: int) -> wire.Address:
        return self.nearest_address_of(self.members[rank])

    def nearest_address_of(self, member: Member) -> wire.Address:
        return local_address(member) if member.machine == self.member.machine else self._address_of(member)

    async def dial(self, rank: int, op: str, **fields: Any) -> Wire:
        return await wire.dial(self.nearest_address(rank), self.key, {"op": op, "rank": self.rank, **fields})

    async def ask(self, rank: int, op: str, *, timeout: float = 0, **fields: Any) -> Message:
        request = {"op": op, "rank": self.rank, **fields}
        return await wire.ask(self.nearest_address(rank), self.key, request, timeout)

    def caller(self, request: Message) -> int:
        rank = protocol.field(request, "rank", int)
        if not 0 <= rank < self.size:
            raise ProtocolError("no such rank")
        return rank

    # Running things on the thread

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """From the thread itself."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.on_trouble(error)

    def post(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """From any other thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def finish(self, work: Coroutine[Any, Any, None]) -> None:
        """A step of closing. The wait has an end: a loop that was out of memory may have lost a task."""
        concurrent.futures.wait([self.post(work)], _CLOSING_SECONDS)

    def _run(self) -> None:
        """A lack of memory can break the loop itself. The rank may get over it, and will need this thread."""
        while not self._is_stopped:
            try:
                self.loop.run_forever()
            except (MemoryError, SystemError) as error:
                time.sleep(0.01)
                with contextlib.suppress(MemoryError, SystemError):
                    self.on_trouble(error)

    def _stop(self) -> None:
        self._is_stopped = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        if self._thread.ident:
            self._thread.join()

    def close(self) -> None:
        async def cancel_all() -> None:
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

        self.finish(cancel_all())
        self._stop()
        self.loop.close()
        for listener in filter(None, (*self._listeners, self._status_socket)):
            listener.close()

    # Serving

    async def _accept(self, listener: socket.socket) -> None:
        short_since = math.inf
        while True:
            await wire.readable(listener)  # with no descriptor free, `accept` fails even if nobody calls
            try:
                with resources.told_apart():
                    peer, short_since = Wire(listener.accept()[0]), math.inf
            except OSError:  # reset already
                await asyncio.sleep(0.001)
                continue
            except resources.Shortage as error:
                # Strangers give their descriptors back in time, so a flood of them fails no job.
                short_since = math.inf if self._unauthenticated else min(short_since, self.loop.time())
                if self.loop.time() - short_since > _SHORT_SECONDS:
                    self.on_trouble(error)
                await asyncio.sleep(0.01)
                continue
            if listener.family == socket.AF_UNIX:  # only this user gets any further
                self.spawn(self._serve(peer))
            elif self._unauthenticated >= MAX_UNAUTHENTICATED:
                peer.close()
            else:
                self._unauthenticated += 1
                self.spawn(self._serve(peer))

    async def _challenge(self, peer: Wire) -> None:
        try:
            challenger = Challenger()
            async with asyncio.timeout(GREETING_SECONDS):
                await peer.send(challenger.challenge())
                try:
                    proof = challenger.verify(self.key, "worker", await peer.receive(protocol.MAX_GREETING))
                except (ProtocolError, Refused) as error:
                    await peer.send({"error": str(error)})
                    raise
            await peer.send(proof)
        finally:
            self._unauthenticated -= 1

    async def _serve(self, peer: Wire) -> None:
        keep = None
        try:
            is_local = peer.sock.family == socket.AF_UNIX
            await (wire.admit_local(peer, self.key) if is_local else self._challenge(peer))
            request = await peer.receive()
            if handler := self.handlers.get(protocol.field(request, "op", str)):
                keep = await handler(peer, request)
        except PEER_ERRORS:
            pass  # whoever needs this peer learns of its loss from a control connection
        finally:
            if not keep:
                peer.close()


def local_address(member: Member) -> str:
    """A worker's abstract Unix socket."""
    return "\0numbacoll-" + hashlib.sha256(repr(tuple(member)).encode()).hexdigest()[:32]
