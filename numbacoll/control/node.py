"""`Node` is one communicator's place on a control thread: its ranks, its handlers and its tasks."""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, TypeVar

from numbacoll_tracker import protocol
from numbacoll_tracker.handshake import world_key
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import Message, ProtocolError, field

from . import dialling
from .endpoint import Endpoint
from .mesh import Mesh
from .server import Handler, Server, cancel_all
from .wire import PEER_ERRORS, Wire

T = TypeVar("T")


class Node:
    def __init__(self, endpoint: Endpoint | None, parent: "Node | None" = None) -> None:
        """Start a world's server at the endpoint; or for a split, share the server of its `parent`."""
        self.server: Server = parent.server if parent else Server(endpoint)
        self.mesh: Mesh = parent.mesh if parent else _mesh_for(self.server)
        self.endpoint, self.member, self.loop = self.server.endpoint, self.server.member, self.server.loop
        self.handlers: dict[str, Handler] = {}
        self.members: dict[int, Member] = {}
        self.rank, self.size, self.world = 0, 1, b""
        self.world_ranks: Sequence[int] = [0]
        self.contexts: Sequence[int] = [0]  # by which each rank's server knows the communicator
        # The first is given what has ended one of its tasks, such as a shortage. No peer is at fault.
        self.on_trouble: Callable[[BaseException], None] = lambda error: None
        self.on_news: Callable[[int, Message], None] = lambda rank, news: None
        self.on_loss: Callable[[int, BaseException], None] = lambda rank, error: None
        self.on_broken_link: Callable[[int, BaseException], None] = lambda rank, error: None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._deferred: list[Callable[[], object]] | None = []  # until it opens or closes
        self._lock, self._is_closed = threading.Lock(), False
        self.context = self.server.add(self)

    def place(self, rank: int, size: int, world: bytes, members: dict[int, Member]) -> None:
        """Give it its rank in a whole world, of whose members it may know only some."""
        server = self.server
        self.rank, self.size, self.world, self.members = rank, size, world, members | {rank: self.member}
        self.world_ranks, self.contexts = range(size), [0] * size
        server.rank, server.size, server.members = rank, size, self.members
        server.key = world_key(self.endpoint.token if self.endpoint else "", world)

    def place_among(
        self, rank: int, world_ranks: Sequence[int], contexts: Sequence[int], world: bytes
    ) -> None:
        """Give it its rank among some of the world's."""
        self.rank, self.size, self.world = rank, len(world_ranks), world
        self.world_ranks, self.contexts = world_ranks, contexts
        self.members = dict(enumerate(map(self.server.members.__getitem__, world_ranks)))

    @functools.cached_property
    def rank_of(self) -> dict[int, int]:
        """Its ranks, by those that they have in the world."""
        return {world_rank: rank for rank, world_rank in enumerate(self.world_ranks)}

    def name(self, rank: int) -> str:
        return f"rank {rank} ({self.members[rank]})" if rank in self.members else f"rank {rank}"

    def remote(self, rank: int) -> dialling.Remote:
        return self.server.remote(self.members[rank], self.world_ranks[rank])

    def destination(self, rank: int) -> tuple[dialling.Address, int]:
        """Give the nearest address of a rank's server, and the communicator's context there."""
        return self.server.address_of(self.world_ranks[rank]), self.contexts[rank]

    def on_broken_path(self, world_rank: int, error: BaseException) -> None:
        if (
            not self.defers(functools.partial(self.on_broken_path, world_rank, error))
            and world_rank in self.rank_of
        ):
            self.on_broken_link(self.rank_of[world_rank], error)

    async def dial(self, rank: int, op: str, **fields: Any) -> Wire:
        address, context = self.destination(rank)
        return await dialling.dial(
            address, self.server.key, {"op": op, "context": context, "rank": self.rank, **fields}
        )

    async def ask(self, rank: int, op: str, *, timeout: float = 0, **fields: Any) -> Message:
        address, context = self.destination(rank)
        request = {"op": op, "context": context, "rank": self.rank, **fields}
        return await dialling.ask(address, self.server.key, request, timeout)

    def caller(self, request: Message) -> int:
        if not 0 <= (rank := protocol.field(request, "rank", int)) < self.size:
            raise ProtocolError("no such rank")
        return rank

    def tell(self, rank: int, news: Message) -> None:
        """Send news over the mesh, from the control thread."""
        self.mesh.send(self.world_ranks[rank], news | {"context": self.contexts[rank], "from": self.context})

    # Serving. A peer may be ahead, so what it sends waits until the handlers are in place.

    def open(self) -> None:
        self.server.open()
        self._end_deferring()

    def _end_deferring(self) -> None:
        with self._lock:
            deferred, self._deferred = self._deferred or [], None
        for action in deferred:
            self.loop.call_soon_threadsafe(action)

    def defers(self, action: Callable[[], object]) -> bool:
        """Tell whether the node has yet to open or close. If so, the action runs then."""
        with self._lock:
            if self._deferred is not None:
                self._deferred.append(action)
            return self._deferred is not None

    async def serve(self, peer: Wire, request: Message) -> bool | None:
        if self.defers((is_settled := asyncio.Event()).set):
            await is_settled.wait()
        if self._is_closed or not (handler := self.handlers.get(request["op"])):
            return None
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            return await handler(peer, request)
        except PEER_ERRORS:
            raise
        except Exception as error:
            return self.on_trouble(error)
        finally:
            self._tasks.discard(task)

    # Running things on the thread

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task from the control thread. It is cancelled when the node closes."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        if self._is_closed:
            task.cancel()
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.on_trouble(error)

    def post(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Start such a task from any other thread."""
        return self.server.post(self._as_own(work))

    async def _as_own(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            return await work
        finally:
            self._tasks.discard(task)

    # The end

    def stop(self, completed: int = -1) -> None:
        """Stop serving a communicator that has completed that many collectives. `close` must follow."""

        async def stop() -> None:
            self._is_closed, self.server.completed[self.context] = True, completed
            self.server.served.pop(self.context, None)
            self._end_deferring()
            await cancel_all(lambda: [task for task in self._tasks if not task.done()])

        if not self._is_closed:
            self.server.finish(stop())
            self._is_closed = True

    def close(self, silent: Collection[int] | None = None) -> None:
        """Close the server too, if no other node has it. It first hangs up on all but any `silent` ranks."""
        self.stop()
        if self.server.release():
            if silent is not None:
                self.server.finish(self.mesh.hang_up([self.world_ranks[rank] for rank in silent]))
            self.server.close()


def _mesh_for(server: Server) -> Mesh:
    def nodes() -> dict[int, Node]:
        return server.served  # type: ignore[return-value]

    def on_news(sender: int, news: Message) -> None:
        if not 0 <= (context := field(news, "context", int)) < len(server.completed):
            raise ProtocolError("no such context")
        if not (node := nodes().get(context)):
            if "watch" in news:
                goodbye = {"left": field(news, "watch", int), "completed": server.completed[context]}
                mesh.send(sender, goodbye | {"context": field(news, "from", int)})
        elif not node.defers(functools.partial(on_news, sender, news)) and sender in node.rank_of:
            node.on_news(node.rank_of[sender], news)

    def on_loss(peer: int, error: BaseException) -> None:
        for node in list(nodes().values()):
            if not node.defers(lambda: None) and peer in node.rank_of:
                node.on_loss(node.rank_of[peer], error)

    mesh = Mesh(server, on_news, on_loss)
    return mesh
