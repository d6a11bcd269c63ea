"""`Server` is a world's control thread and listeners. The communicators that are split from it share them."""

import array
import asyncio
import concurrent.futures
import contextlib
import functools
import hashlib
import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Protocol, TypeVar

from numbacoll_tracker import protocol, sockets
from numbacoll_tracker.handshake import WORKER, Challenger
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message, ProtocolError, Refused
from numbacoll_tracker.settings import NetworkSettings

from ..system import resources
from . import host, status_socket, wire
from .dialling import Address, Remote
from .endpoint import Endpoint
from .wire import PEER_ERRORS, Wire

T = TypeVar("T")

MAX_UNAUTHENTICATED = 512  # connections that have not proved the world's key yet
GREETING_SECONDS = 30.0
_CLOSING_SECONDS = 3.0
_SHORT_SECONDS = 0.5  # for which a caller may wait for a descriptor to be freed

# It is given a connection and its request, and returns True to keep the socket open.
Handler = Callable[[Wire, Message], Awaitable[bool | None]]


class Served(Protocol):
    """A communicator as its server sees it."""

    on_trouble: Callable[[BaseException], None]

    def on_broken_path(self, world_rank: int, error: BaseException) -> None: ...

    async def serve(self, peer: Wire, request: Message) -> bool | None: ...


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        try:
            # With epoll, a forked child would share its kernel state with this process.
            super().__init__(selectors.PollSelector())
        except OSError:
            asyncio.BaseEventLoop.close(self)  # or its destructor trips over the sockets that it lacks
            raise


def answering(answer: Message) -> status_socket.StatusQuery:
    """Make what answers the status queries of a worker that is in no world yet."""

    async def query(request: Message) -> Message:
        return answer

    return query


async def cancel_all(tasks: Callable[[], Iterable[asyncio.Task[Any]]]) -> None:
    while left := set(tasks()) - {asyncio.current_task()}:
        for task in left:
            task.cancel()
        await asyncio.wait(left)


class Server:
    """Its ranks are the world's. Each communicator has a context here: a number that is never used again."""

    def __init__(self, endpoint: Endpoint | None) -> None:
        """Start the thread. With no endpoint, for a world of one, nothing listens."""
        self.endpoint, self.settings = endpoint, endpoint.settings if endpoint else NetworkSettings()
        self.call_back: Callable[[int], Awaitable[Wire]]  # the mesh sets it
        self.handlers: dict[str, Handler] = {}  # for requests that concern no one communicator
        self.members: dict[int, Member] = {}
        self.rank, self.size, self.key = 0, 1, b""
        self.query = answering({})
        self.on_close = contextlib.ExitStack()
        self.served: dict[int, Served] = {}  # by context
        self.completed = array.array("q")  # by context: the collectives of a communicator that has closed
        self._users, self._lock = 0, threading.Lock()
        self._listeners: list[socket.socket] = []
        self._status_socket: socket.socket | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unauthenticated, self._is_open, self._is_stopped = 0, False, False
        (address, *others), port = endpoint.addresses if endpoint else [""], 0
        with contextlib.ExitStack() as undo:
            if endpoint:
                self._listeners.append(undo.enter_context(sockets.listen(endpoint.bind, endpoint.ports)))
                port = self._listeners[0].getsockname()[1]
            self.member = Member(
                socket.gethostname(), os.getpid(), host.identity(), address, port, tuple(others)
            )
            if endpoint:
                local = undo.enter_context(sockets.own(socket.socket(socket.AF_UNIX)))
                self._listeners.append(local)
                local.bind(_local_address(self.member))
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

    def _serve_status(self, listener: socket.socket) -> None:
        self.spawn(status_socket.serve(listener, lambda request: self.query(request)))

    def open(self) -> None:
        """Start accepting, once the handlers are in place. Callers have waited in the backlog till now."""
        for listener in [] if self._is_open else self._listeners:
            self.loop.call_soon_threadsafe(self.spawn, self._accept(listener))
        self._is_open = True

    # Communicators

    def add(self, communicator: Served) -> int:
        """Give a communicator its context. The server lasts until each has been released."""
        with self._lock:
            self.completed.append(-1)
            self._users += 1
            self.served[len(self.completed) - 1] = communicator
            return len(self.completed) - 1

    def is_open(self, context: int) -> bool:
        return context in self.served

    def release(self) -> bool:
        """Count a communicator off, and tell whether it was the last. Its caller must then `close`."""
        with self._lock:
            self._users -= 1
            return not self._users

    # Addresses

    def remote(self, member: Member, rank: int | None = None) -> Remote:
        """Describe a worker's TCP listener. One that has a `rank` here can also be asked to call back."""
        assert self.endpoint
        remote = Remote.of(member, self.endpoint.tracker_host, self.member.machine, self.settings)
        if rank is None or member.machine == self.member.machine:
            return remote
        return remote._replace(call_back=functools.partial(self.call_back, rank))

    def nearest_address(self, member: Member, rank: int | None = None) -> Address:
        return _local_address(member) if member.machine == self.member.machine else self.remote(member, rank)

    def address_of(self, rank: int) -> Address:
        return self.nearest_address(self.members[rank], rank)

    def on_broken_path(self, rank: int, error: BaseException) -> None:
        """Fail the communicators that have this rank, from the control thread."""
        for communicator in list(self.served.values()):
            communicator.on_broken_path(rank, error)

    def caller(self, request: Message) -> int:
        if not 0 <= (rank := protocol.field(request, "rank", int)) < self.size:
            raise ProtocolError("no such rank")
        return rank

    # Running things on the thread

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task from the thread itself. If it raises, all communicators are in trouble."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_trouble(error)

    def _on_trouble(self, error: BaseException) -> None:
        for communicator in list(self.served.values()):
            communicator.on_trouble(error)

    def post(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Start a task from any other thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def finish(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a step of closing, for a limited time, since a loop that was out of memory may lose a task."""
        concurrent.futures.wait([self.post(work)], _CLOSING_SECONDS)

    def _run(self) -> None:
        """Run the loop, and again if a lack of memory breaks it, since the rank may get over that."""
        while not self._is_stopped:
            try:
                self.loop.run_forever()
            except (MemoryError, SystemError) as error:
                time.sleep(0.01)
                with contextlib.suppress(MemoryError, SystemError):
                    self._on_trouble(error)

    def _stop(self) -> None:
        self._is_stopped = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        if self._thread.ident:
            self._thread.join()

    def close(self) -> None:
        self.finish(cancel_all(asyncio.all_tasks))
        self._stop()
        self.loop.close()
        for listener in filter(None, (*self._listeners, self._status_socket)):
            listener.close()
        self.on_close.close()

    # Serving

    async def _accept(self, listener: socket.socket) -> None:
        short_since = math.inf
        while True:
            await wire.readable(listener)  # with no descriptor free, `accept` fails even if nobody calls
            try:
                with resources.told_apart():
                    peer, short_since = Wire(listener.accept()[0], self.settings.silence), math.inf
            except OSError:  # reset already
                await asyncio.sleep(0.001)
                continue
            except resources.Shortage as error:
                # Unauthenticated callers give their descriptors back, so a flood of them fails no job.
                short_since = math.inf if self._unauthenticated else min(short_since, self.loop.time())
                if self.loop.time() - short_since > _SHORT_SECONDS:
                    self._on_trouble(error)
                await asyncio.sleep(0.01)
                continue
            is_remote = listener.family != socket.AF_UNIX  # otherwise only this user gets any further
            if is_remote and self._unauthenticated >= MAX_UNAUTHENTICATED:
                peer.close()
            else:
                self._unauthenticated += is_remote
                self.serve(peer, is_admitted=False)

    async def _challenge(self, peer: Wire) -> None:
        try:
            challenger = Challenger()
            async with asyncio.timeout(GREETING_SECONDS):
                await peer.send(challenger.challenge)
                try:
                    response = await peer.receive(protocol.MAX_GREETING)
                    proof = challenger.verify(self.key, WORKER, response, self.member.identity)
                except (ProtocolError, Refused) as error:
                    await peer.send({"error": str(error)})
                    raise
            await peer.send(proof)
            peer.session = challenger.session
            peer.watch()
        finally:
            self._unauthenticated -= 1

    def serve(self, peer: Wire, is_admitted: bool = True) -> None:
        """Serve a connection's one request, from the control thread."""
        self.spawn(self._serve(peer, is_admitted)).add_done_callback(
            functools.partial(_close_unless_kept, peer)
        )

    async def _serve(self, peer: Wire, is_admitted: bool) -> bool | None:
        with contextlib.suppress(*PEER_ERRORS):  # whoever needs this peer learns of its loss from the mesh
            if not is_admitted:
                is_local = peer.sock.family == socket.AF_UNIX
                await (wire.admit_local(peer, self.key) if is_local else self._challenge(peer))
            request = await peer.receive()
            if handler := self.handlers.get(protocol.field(request, "op", str)):
                return await handler(peer, request)
            if communicator := self.served.get(protocol.field(request, "context", int, None) or 0):
                return await communicator.serve(peer, request)
        return None


def _close_unless_kept(peer: Wire, serving: asyncio.Task[bool | None]) -> None:
    """Close a caller's socket, even if its task was cancelled before it began."""
    if serving.cancelled() or serving.exception() or not serving.result():
        peer.close()


def _local_address(member: Member) -> str:
    """Name a worker's abstract Unix socket."""
    return "\0numbacoll-" + hashlib.sha256(repr(tuple(member)).encode()).hexdigest()[:32]
