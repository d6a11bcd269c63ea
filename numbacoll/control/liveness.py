"""The control graph: it spreads addresses, goodbyes and the first cause of a failure to every rank."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from numbacoll_tracker.membership import Member, neighbours
from numbacoll_tracker.protocol import Message, ProtocolError, field

from .. import errors
from . import paths
from .node import Node

_SMALL_WORLD = 16
_LINK_SECONDS = 1.0  # after which a neighbour that has not dialled is dialled, in case it is gone
_LOSSES = (errors.RankFailedError, errors.CollectiveTimeoutError)  # their ranks may never answer again
_ERRORS = {e.__name__: e for e in (*_LOSSES, errors.AbortedError, errors.DeadlockError)}


def _linked(rank: int, size: int) -> list[int]:
    """List a rank's neighbours.

    A large world keeps the tree and a path through its leaves, which halves its links. No one rank can cut
    that graph either, since every subtree has a leaf.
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
    """One communicator's news. Any thread may call its public methods, but for the coroutines."""

    def __init__(
        self, node: Node, on_failure: Callable[[Failure], None], tell_of: Callable[[Failure], None]
    ) -> None:
        """Begin with no news. Any thread calls `on_failure` at once.

        The control thread calls `tell_of` once the news is out.
        """
        self.node = node
        self.failure: Failure | None = None
        self.departed: dict[int, int] = {}  # by rank: the collectives that it completed
        self.lost: set[int] = set()  # reported dead, unreachable or late, by any rank
        self._on_failure, self._tell_of = on_failure, tell_of
        self._first = threading.Lock()
        self._neighbours = _linked(node.rank, node.size)
        self._children = [child for child in (2 * node.rank + 1, 2 * node.rank + 2) if child < node.size]
        self._peers = set(self._neighbours)  # and those that it watches, or that watch it
        self._watched: set[int] = set()
        self._aware: set[int] = set()  # they have told this rank of a failure
        self._reported: set[int] = set()  # the children that have passed their members up
        self._goodbye: Message | None = None
        node.on_news, node.on_loss, node.on_broken_link = self._hear, self._on_loss, self._on_broken_link

    # Joining

    async def assemble(self, complete: bool) -> None:
        """Link up with the neighbours. Unless the members are `complete`, pass them up the tree and down."""
        node, rank = self.node, self.node.rank
        self._link([peer for peer in self._neighbours if peer < rank])
        checking = node.loop.call_later(_LINK_SECONDS, self._link, self._neighbours)
        try:
            await node.mesh.until(lambda: not self.unlinked())
        finally:
            checking.cancel()
        if complete:
            return
        await node.mesh.until(lambda: self._reported.issuperset(self._children))
        if rank:
            self._tell({"members": list(node.members.items()), "up": True}, [(rank - 1) // 2])
            await node.mesh.until(lambda: len(node.members) == node.size)
        self._tell({"members": list(node.members.items()), "up": False}, self._children)

    def unlinked(self) -> list[int]:
        node = self.node
        return sorted(rank for rank in self._neighbours if not node.mesh.is_linked(node.world_ranks[rank]))

    def awaited(self) -> list[int]:
        """List the ranks that `assemble` is waiting for."""
        rank = self.node.rank
        children = [child for child in self._children if child not in self._reported]
        return self.unlinked() or children or [(rank - 1) // 2] * bool(rank)

    def _link(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.node.mesh.link(self.node.world_ranks[rank])

    # Failing

    def fail(self, failure: Failure) -> Failure:
        """Record and spread a failure unless one is known already, and give the first."""
        with self._first:
            if self.failure is None:
                self.failure = failure
                self._on_failure(failure)
                with contextlib.suppress(RuntimeError):  # closed meanwhile
                    self.node.loop.call_soon_threadsafe(self._spread, failure)
            return self.failure

    def _spread(self, failure: Failure) -> None:
        self._tell({"failure": failure}, self._peers - self._aware)
        self.node.loop.call_soon(self._tell_of, failure)

    def lose(self, rank: int, error: BaseException | None = None) -> Failure:
        self.lost.add(rank)
        text, is_mutual = paths.describe(error, self.node.name(self.node.rank), self.node.name(rank))
        return self.fail(
            Failure.of(errors.RankFailedError, text, sorted([rank, *[self.node.rank] * is_mutual]))
        )

    def _on_broken_link(self, rank: int, error: BaseException) -> None:
        if rank not in self.departed and not self._goodbye:
            self.lose(rank, error)

    def _on_loss(self, rank: int, error: BaseException) -> None:
        """Take a connection's end for a death, if that rank would have said goodbye over it."""
        if rank in self._peers:
            self._on_broken_link(rank, error)

    def watch(self, rank: int) -> None:
        """Ask a rank for its news directly, since departures may have cut the graph between us."""
        self.node.loop.call_soon_threadsafe(self._watch, rank)

    def _watch(self, rank: int) -> None:
        if rank not in self._watched and rank not in self.departed:
            self._watched.add(rank)
            self._peers.add(rank)
            self.node.tell(rank, {"watch": rank, "failure": self.failure})
            self._link([rank])

    # News

    def _hear(self, source: int, news: Message) -> None:
        try:
            if "members" in news:
                self.node.members.update((int(r), Member.parse(member)) for r, member in news["members"])
                if field(news, "up", bool):
                    self._reported.add(source)
            if news.get("failure"):
                kind, text, ranks = news["failure"]
                self._aware.add(source)
                if _ERRORS[kind] in _LOSSES:
                    self.lost.update(ranks)
                self.fail(Failure(kind, str(text), list(map(int, ranks))))
        except (TypeError, ValueError, KeyError) as error:
            raise ProtocolError("malformed news") from error
        if "watch" in news:
            self._peers.add(source)
            if self._goodbye or self.failure:
                self.node.tell(source, self._goodbye or {"failure": self.failure})
        if (
            "left" in news
            and field(news, "left", int) not in self.departed
            and news["left"] != self.node.rank
        ):
            self.departed[news["left"]] = field(news, "completed", int)
            self._tell(news, self._peers - {source})

    def _tell(self, news: Message, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if rank not in self.departed:
                self.node.tell(rank, news)

    async def leave(self, completed: int) -> None:
        """Say goodbye to the ranks that would otherwise take this one for dead."""
        self._goodbye = {"left": self.node.rank, "completed": completed, "failure": self.failure}
        self._tell(self._goodbye, self._peers)
        await self.node.mesh.flush()
