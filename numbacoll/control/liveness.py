"""The control graph: it spreads addresses, goodbyes and the first cause of a failure to every rank."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from numbacoll_tracker.membership import Member, neighbours
from numbacoll_tracker.protocol import Message, ProtocolError, field

from .. import errors
from .node import Node
from .wire import PEER_ERRORS, Wire

GOODBYE_SECONDS = 1.0
_SMALL_WORLD = 16
_LINK_SECONDS = 1.0  # after which a neighbour that has not dialled is dialled, in case it is gone
_LOSSES = (errors.RankFailedError, errors.CollectiveTimeoutError)  # their ranks may never answer again
_ERRORS = {e.__name__: e for e in (*_LOSSES, errors.AbortedError, errors.DeadlockError)}


def _linked(rank: int, size: int) -> list[int]:
    """Its neighbours. A large world keeps the tree and a path through its leaves, which halves its links.

    No one rank can cut that graph either, since every subtree has a leaf.
    """
    return [
        peer
        for peer in neighbours(rank, size)
        if size <= _SMALL_WORLD
        or min(rank, peer) == (max(rank, peer) - 1) // 2
        or (abs(rank - peer) == 1 and min(rank, peer) >= size // 2)
    ]


class Failure(NamedTuple):
    kind: str
    text: str
    ranks: list[int]

    @classmethod
    def of(cls, kind: type[errors.RankError], text: str, ranks: Iterable[int]) -> "Failure":
        return cls(kind.__name__, text, list(ranks))

    def error(self) -> errors.RankError:
        return _ERRORS[self.kind](self.text, self.ranks)


class Liveness:
    """Methods that are not coroutines may be called from any thread."""

    def __init__(
        self, node: Node, on_failure: Callable[[Failure], None], tell_of: Callable[[Failure], None]
    ) -> None:
        """The first is called at once, by any thread; the second on the node's, once the news is out."""
        self.node = node
        self.failure: Failure | None = None
        self.departed: dict[int, int] = {}  # rank -> the collectives that it completed
        self.lost: set[int] = set()  # reported dead, unreachable or late, by any rank
        self._on_failure, self._tell_of = on_failure, tell_of
        self._first = threading.Lock()
        self._peers: dict[Wire, int] = {}
        self._watched: set[int] = set()
        self._aware: set[int] = set()  # they have told this rank of a failure
        self._changed = asyncio.Event()
        self._reported: set[int] = set()  # the children that have passed their members up
        self._goodbye: Message | None = None
        node.handlers["link"] = self._on_link

    # Joining

    async def assemble(self, complete: bool) -> None:
        """Link up with the neighbours. Unless the members are `complete`, pass them up the tree and down."""
        node, rank = self.node, self.node.rank
        near = _linked(rank, node.size)
        self._watch([peer for peer in near if peer < rank])
        checking = node.loop.call_later(_LINK_SECONDS, self._watch, near)
        await self._until(lambda: set(near) <= set(self._peers.values()))
        checking.cancel()
        if complete:
            return
        children = [child for child in (2 * rank + 1, 2 * rank + 2) if child < node.size]
        await self._until(lambda: self._reported.issuperset(children))
        if rank:
            self._tell({"members": list(node.members.items()), "up": True}, [(rank - 1) // 2])
            await self._until(lambda: len(node.members) == node.size)
        self._tell({"members": list(node.members.items()), "up": False}, children)

    def unlinked(self) -> list[int]:
        return sorted(set(_linked(self.node.rank, self.node.size)) - set(self._peers.values()))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    # Failing

    def fail(self, failure: Failure) -> Failure:
        """Record and spread a failure unless one is known already; give the first."""
        with self._first:
            if self.failure is None:
                self.failure = failure
                self._on_failure(failure)
                with contextlib.suppress(RuntimeError):  # closed meanwhile
                    self.node.loop.call_soon_threadsafe(self._spread, failure)
            return self.failure

    def _spread(self, failure: Failure) -> None:
        self._tell({"failure": failure}, set(self._peers.values()) - self._aware)
        self.node.loop.call_soon(self._tell_of, failure)

    def lose(self, rank: int, error: BaseException | None = None) -> Failure:
        self.lost.add(rank)
        silent = isinstance(error, OSError) and not isinstance(error, ConnectionError)
        cause = "cannot be reached" if silent else "died, or exited without close()"
        return self.fail(Failure.of(errors.RankFailedError, f"{self.node.name(rank)} {cause}", [rank]))

    def watch(self, rank: int) -> None:
        """Link straight to a rank, since departures may have cut the graph between us."""
        self.node.loop.call_soon_threadsafe(self._watch, [rank])

    def _watch(self, ranks: Iterable[int]) -> None:
        for rank in set(ranks) - self._watched - set(self._peers.values()):
            self.node.spawn(self._link(rank))
            self._watched.add(rank)

    # The connections

    async def _link(self, rank: int) -> None:
        try:
            peer = await self.node.dial(rank, "link")
        except PEER_ERRORS as error:
            if rank not in self.departed:
                self.lose(rank, error)
        else:
            with contextlib.closing(peer):
                await self._listen(peer, rank)

    async def _on_link(self, peer: Wire, request: Message) -> None:
        peer.watch()
        await self._listen(peer, self.node.caller(request))

    async def _listen(self, peer: Wire, rank: int) -> None:
        self._peers[peer] = rank
        self._changed.set()
        try:
            for news in ({"failure": self.failure} if self.failure else None, self._goodbye):
                if news:
                    await peer.send(news)
            while rank not in self.departed:
                self._hear(await peer.receive(), peer)
        except PEER_ERRORS as error:
            if rank not in self.departed and not self._goodbye:
                self.lose(rank, error)
        finally:
            del self._peers[peer]
            self._changed.set()

    def _hear(self, news: Message, source: Wire) -> None:
        try:
            if "members" in news:
                self.node.members.update((int(r), Member.parse(member)) for r, member in news["members"])
                if field(news, "up", bool):
                    self._reported.add(self._peers[source])
                self._changed.set()
            if news.get("failure"):
                kind, text, ranks = news["failure"]
                self._aware.add(self._peers[source])
                if _ERRORS[kind] in _LOSSES:
                    self.lost.update(ranks)
                self.fail(Failure(kind, str(text), list(map(int, ranks))))
        except (TypeError, ValueError, KeyError) as error:
            raise ProtocolError("malformed news") from error
        if (
            "left" in news
            and field(news, "left", int) not in self.departed
            and news["left"] != self.node.rank
        ):
            self.departed[news["left"]] = field(news, "completed", int)
            self._tell(news, [rank for peer, rank in self._peers.items() if peer is not source])

    def _tell(self, news: Message, ranks: Iterable[int] | None = None) -> None:
        chosen = None if ranks is None else set(ranks)
        for peer, rank in self._peers.items():
            if chosen is None or rank in chosen:
                self.node.spawn(_send_quietly(peer, news))

    async def leave(self, completed: int) -> None:
        """Say goodbye, and wait a little for the neighbours to hang up, which shows that they heard."""
        self._goodbye = {"left": self.node.rank, "completed": completed, "failure": self.failure}
        self._tell(self._goodbye)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self._until(lambda: set(self._peers.values()) <= self.lost)


async def _send_quietly(peer: Wire, news: Message) -> None:
    """The connection's reader reports its loss."""
    with contextlib.suppress(OSError, ValueError):
        await peer.send(news)
