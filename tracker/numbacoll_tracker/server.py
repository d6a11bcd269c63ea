"""The tracker's asyncio server: one `Session` per connection, over the jobs in a `Registry`."""

import asyncio
import collections
import logging
import os
import resource
import socket
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import protocol, sockets
from .handshake import NONCE_SIZE, Challenger, stretched
from .membership import DEFAULT_JOB, Conflict, Gathering, Member, Newcomer, Terms, check_newcomer, neighbours
from .protocol import Message, ProtocolError, Refused
from .protocol import field as get
from .settings import LEAST_SILENCE, MOST_SILENCE, SILENCE_SECONDS
from .store import Store, check_entry

if TYPE_CHECKING:
    from . import tls

log = logging.getLogger("numbacoll_tracker")

MAX_UNAUTHENTICATED = 16_384  # connections that have not proved the token yet
GREETING_SECONDS = 10.0
MAX_NEWCOMERS = 1024  # that wait for one job
MOST_INTRODUCED = 256  # ranks that each get all addresses; more get only their neighbours', and pass them on
MAX_LEASES = 16  # of one connection
_REMEMBERED = 1024  # names of elastic jobs that have ended


@dataclass(eq=False)
class World:
    """A job that has formed. It is forgotten when its last worker disconnects."""

    job: str
    size: int
    terms: Terms
    store: Store = field(default_factory=Store)
    workers: dict["Session", Message] = field(default_factory=dict)
    newcomers: dict["Session", Newcomer] = field(default_factory=dict)

    def tell_of_newcomers(self) -> None:
        """Tell rank 0, which lets them in, of the newcomers.

        A silent worker may have had that rank before.
        """
        for session, place in self.workers.items():
            if place["rank"] == 0:
                session.tell_of_newcomers()


class Registry:
    def __init__(self, listener: socket.socket, token: str, world_size: int | None) -> None:
        host = listener.getsockname()[0]
        self.key, self.salt = token.encode(), os.urandom(NONCE_SIZE)
        if not sockets.is_loopback(host):  # now, so that the first worker of another host need not wait
            stretched(self.key, self.salt)
        self.world_size = world_size
        self.wildcard = host if sockets.is_wildcard(host) else None
        self.forming: dict[str, Gathering] = {}
        self.worlds: set[World] = set()
        self.elastic: dict[str, World] = {}  # their names stay taken
        self.ended: collections.deque[str] = collections.deque(maxlen=_REMEMBERED)
        self.sessions: set[Session] = set()
        self.leases: dict[str, dict[str, bytes]] = {}  # by topic and key
        self.unauthenticated = 0
        # Unauthenticated peers never get the last quarter of the descriptors.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.max_unauthenticated = (
            min(MAX_UNAUTHENTICATED, descriptors * 3 // 4) if descriptors > 0 else MAX_UNAUTHENTICATED
        )
        self.finished = threading.Event()  # a world has ended and none is running

    def launch(self, gathering: Gathering) -> None:
        del self.forming[gathering.job]
        order = gathering.order()
        world, identity = World(gathering.job, len(order), gathering.terms), os.urandom(16)
        self.worlds.add(world)
        if world.terms.elastic:
            self.elastic[world.job] = world
        self.finished.clear()
        for rank, session in enumerate(order):
            session.gathering, session.world = None, world
            world.workers[session] = {"rank": rank, "world": identity, "member": gathering.members[session]}
            peers = neighbours(rank, world.size) if world.size > MOST_INTRODUCED else range(world.size)
            near = [[peer, gathering.members[order[peer]]] for peer in peers if peer != rank]
            session.send({"rank": rank, "world_size": world.size, "world": identity, "neighbours": near})
        log.info("job %r started with %d ranks", world.job, world.size)

    def end(self, world: World) -> None:
        self.worlds.remove(world)
        log.info("job %r ended", world.job)
        if world.terms.elastic:
            del self.elastic[world.job]
            self.ended.append(world.job)
        for session in world.newcomers:
            session.awaits = None
            session.send({"error": f"job {world.job!r} has ended"})
            session.transport.close()
        if not self.worlds:
            self.finished.set()

    def describe(self) -> list[Message]:
        forming = [
            {
                "job": g.job,
                "world_size": g.terms.world_size,
                "state": "forming",
                "workers": [{"rank": g.ranks.get(s), "member": m} for s, m in g.members.items()],
            }
            for g in self.forming.values()
        ]
        return forming + [
            {
                "job": w.job,
                "world_size": w.size,
                "state": "running",
                "elastic": w.terms.elastic,
                "workers": list(w.workers.values()),
                "newcomers": [newcomer.member for newcomer in w.newcomers.values()],
            }
            for w in self.worlds
        ]


class Session(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.gathering: Gathering | None = None
        self.world: World | None = None
        self.awaits: World | None = None  # as a newcomer
        self._reader = protocol.FrameReader(protocol.MAX_GREETING)
        self._challenger: Challenger | None = None  # set while the peer is unauthenticated
        self._tls: tls.Session | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._awaited: str | None = None
        self._shared_store: Store | None = None
        self._leases: set[tuple[str, str]] = set()
        self._paused = self._is_owed_newcomers = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.registry.sessions.add(self)
        if self.registry.unauthenticated >= self.registry.max_unauthenticated:
            limit = self.registry.max_unauthenticated
            self.send({"error": f"past the limit of {limit} unauthenticated connections", "busy": True})
            transport.close()
            return
        self.registry.unauthenticated += 1
        self._challenger = Challenger(self.registry.salt)
        self._timer = asyncio.get_running_loop().call_later(GREETING_SECONDS, transport.abort)
        sockets.watch_liveness(transport.get_extra_info("socket"), SILENCE_SECONDS)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send(self._challenger.challenge)

    def connection_lost(self, exc: Exception | None) -> None:
        self.registry.sessions.discard(self)
        self._end_greeting()
        self._end_wait()
        self._withdraw()
        for topic, key in self._leases:
            del self.registry.leases[topic][key]
            if not self.registry.leases[topic]:
                del self.registry.leases[topic]
        if world := self.world:
            del world.workers[self]
            if not world.workers:
                self.registry.end(world)

    # A peer that asks without reading the answers is not served, so its backlog stays bounded.
    def pause_writing(self) -> None:
        self._paused = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self._paused = False
        self.transport.resume_reading()
        if self._is_owed_newcomers:
            self.tell_of_newcomers()
        self.data_received(b"")

    def tell_of_newcomers(self) -> None:
        self._is_owed_newcomers = self._paused
        if not self._paused:
            self.send({"newcomers": list(self._joined().newcomers.values())})

    def data_received(self, data: bytes) -> None:
        try:
            self._reader.feed(self._tls.open(data) if self._tls else data)
            while not self._paused and (message := self._reader.next()) is not None:
                self._welcome(self._challenger, message) if self._challenger else self._serve(message)
        except (ProtocolError, Refused) as error:
            log.warning("dropped %s: %s", self.transport.get_extra_info("peername"), error)
            self.send({"error": str(error)})
            self.transport.close()

    def _welcome(self, challenger: Challenger, response: Message) -> None:
        proof = challenger.verify(self.registry.key, "tracker", response)
        if challenger.session and not self._reader.is_empty():
            raise ProtocolError("plain text follows the handshake")
        if not LEAST_SILENCE <= (silence := get(response, "silence", float)) <= MOST_SILENCE:
            raise ProtocolError("the silence is out of range")
        sockets.watch_liveness(self.transport.get_extra_info("socket"), silence)
        self._end_greeting()
        self.send(proof | {"wildcard": self.registry.wildcard})
        self._reader.limit, self._tls = protocol.MAX_REQUEST, challenger.session

    def send(self, message: Message) -> None:
        if not self.transport.is_closing():
            try:
                frame = protocol.encode(message)
                self.transport.write(self._tls.seal(frame) if self._tls else frame)
            except protocol.Damaged:
                self.transport.abort()

    def _serve(self, request: Message) -> None:
        handler = getattr(self, "_on_" + get(request, "op", str), None)
        if handler is None or self._awaited is not None:
            raise ProtocolError("unexpected request")
        try:
            handler(request)
        except Refused as error:
            log.warning("refused a request: %s", error)
            self.send({"error": str(error)})

    def _end_greeting(self) -> None:
        if self._challenger and self._timer:
            self._timer.cancel()
            self._challenger = self._timer = None
            self.registry.unauthenticated -= 1

    def _withdraw(self) -> None:
        if gathering := self.gathering:
            self.gathering = None
            gathering.remove(self)
            if not gathering.members:
                del self.registry.forming[gathering.job]
        if world := self.awaits:
            self.awaits = None
            del world.newcomers[self]
            world.tell_of_newcomers()

    def _on_join(self, request: Message) -> None:
        if self.gathering or self.world or self.awaits:
            raise ProtocolError("a connection joins once")
        job, rank = get(request, "job", str), get(request, "rank", int, None)
        size, member = get(request, "world_size", int, None), Member.parse(request.get("member"))
        release, backend = get(request, "release", str), get(request, "backend", str)
        exact, elastic = get(request, "exact", bool, None), bool(get(request, "elastic", bool, None))
        encrypt = get(request, "encrypt", bool, None)
        terms = Terms(release, size or 0, backend, exact, rank is not None, elastic, encrypt)
        if world := self.registry.elastic.get(job):
            self._line_up(world, member, terms)
        elif request.get("replaces") and job in self.registry.ended and job not in self.registry.forming:
            raise Refused(f"job {job!r} has ended")
        else:
            self._gather(job, member, terms._replace(world_size=self._size_of(job, size)), rank)

    def _size_of(self, job: str, size: int | None) -> int:
        default = self.registry.world_size
        if size is None and (size := default) is None:
            raise Refused("world_size is needed: neither this worker nor the tracker was given one")
        if job == DEFAULT_JOB and default not in (None, size):
            raise Refused(f"world_size is {size} here, but the tracker was started for {default}")
        return size

    def _line_up(self, world: World, member: Member, terms: Terms) -> None:
        check_newcomer(world.job, world.terms, member, terms)
        if len(world.newcomers) >= MAX_NEWCOMERS:
            raise Refused(f"{MAX_NEWCOMERS} newcomers wait for job {world.job!r}, which is the limit")
        self.awaits, world.newcomers[self] = world, Newcomer(os.urandom(16), member)
        world.tell_of_newcomers()
        self.send({"ticket": world.newcomers[self].ticket})

    def _gather(self, job: str, member: Member, terms: Terms, rank: int | None) -> None:
        gathering = self.registry.forming.get(job) or Gathering(job, terms)
        try:
            gathering.add(self, member, terms, rank)
        except Conflict as conflict:
            for session in list(gathering.members):
                session._withdraw()
                session.send({"error": str(conflict)})
            raise
        self.gathering = self.registry.forming[job] = gathering
        if gathering.full:
            self.registry.launch(gathering)

    def _on_progress(self, request: Message) -> None:
        """Say who has arrived, unless the world has formed meanwhile."""
        if self.gathering:
            self.send({"progress": self.gathering.progress()})

    def _on_give_up(self, request: Message) -> None:
        """Take a worker out of the job that it waits for.

        If the world formed meanwhile, the worker reads its place instead.
        """
        if self.gathering:
            self.send({"error": f"timed out: {self.gathering.progress()}"})
            self._withdraw()

    def _on_moved(self, request: Message) -> None:
        """Note that a worker has a new place after `shrink` or `grow`. A newcomer has its first."""
        world, size = self.awaits or self._joined(), get(request, "world_size", int)
        world.workers[self] = {
            "rank": get(request, "rank", int),
            "world": get(request, "world", bytes)[:16],
            "member": Member.parse(request.get("member")),
        }
        self.world, world.size = world, size
        self._withdraw()
        if world.terms.elastic and request["rank"] == 0:
            self.tell_of_newcomers()

    def _on_status(self, request: Message) -> None:
        self.send({"jobs": self.registry.describe()})

    def _on_lease(self, request: Message) -> None:
        """Set a value that lasts as long as this connection does, unless another has its key."""
        topic, key, value = get(request, "topic", str), get(request, "key", str), get(request, "value", bytes)
        check_entry(topic + key, value)
        is_free = (topic, key) in self._leases or key not in self.registry.leases.get(topic, ())
        if is_free:
            if len(self._leases | {(topic, key)}) > MAX_LEASES:
                raise Refused(f"a connection may hold {MAX_LEASES} leases")
            self._leases.add((topic, key))
            self.registry.leases.setdefault(topic, {})[key] = value
        self.send({"result": is_free})

    def _on_leases(self, request: Message) -> None:
        self.send({"result": self.registry.leases.get(get(request, "topic", str), {})})

    def _joined(self) -> World:
        if self.world is None:
            raise Refused("join a job first")
        return self.world

    def _store(self) -> Store:
        return self._shared_store or self._joined().store

    def _on_share_store(self, request: Message) -> None:
        """Give a further connection the store of the world that has this id, which only its ranks know."""
        identity = get(request, "world", bytes)
        for world in self.registry.worlds:
            if any(place["world"] == identity for place in world.workers.values()):
                self._shared_store = world.store
                return self.send({})
        raise Refused("that job has ended")

    def _on_store(self, request: Message) -> None:
        store, key = self._store(), get(request, "key", str)
        result: Any = None
        match get(request, "action", str):
            case "set":
                store.set(key, get(request, "value", bytes))
            case "append":
                store.set(key, store.values.get(key, b"") + get(request, "value", bytes))
            case "add":
                result = store.add(key, get(request, "amount", int))
            case "compare_set":
                result = store.compare_set(key, get(request, "expected", bytes), get(request, "value", bytes))
            case "delete":
                result = store.delete(key)
            case "has":
                result = key in store.values
            case "count":
                result = len(store.values)
            case "list":
                result = list(store.values)
            case "push":
                store.push(key, get(request, "value", bytes))
            case "pop":
                result = store.pop(key)
            case "length":
                result = store.length(key)
            case _:
                raise ProtocolError("unknown store action")
        self.send({"result": result})

    def _on_get(self, request: Message) -> None:
        store, key = self._store(), get(request, "key", str)
        milliseconds = get(request, "milliseconds", int)
        store.watch(key, self._answer)
        if key not in store.values:
            self._awaited = key
            self._timer = asyncio.get_running_loop().call_later(milliseconds / 1000, self._answer, None)

    def _answer(self, value: bytes | None) -> None:
        self._end_wait()
        self.send({"result": value})

    def _end_wait(self) -> None:
        if self._awaited is not None and self._timer:
            self._timer.cancel()
            self._store().unwatch(self._awaited, self._answer)
            self._awaited = self._timer = None


async def serve(listener: socket.socket, registry: Registry, stop: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Session(registry), sock=listener, backlog=4096)
    await stop.wait()
    server.close()
    await asyncio.sleep(0)  # connections accepted just now become sessions
    await asyncio.sleep(0)
    for session in list(registry.sessions):
        session.transport.abort()
    await asyncio.sleep(0)
