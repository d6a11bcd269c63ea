"""`Waits` holds the stalled waits of one communicator, and asks other ranks whether they are deadlocked."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from numbacoll_tracker.protocol import Message, field, name_ranks, plain

from .. import errors
from . import deadlock, dialling
from .deadlock import Account, Cycle
from .job import Job
from .liveness import Failure, Liveness
from .stall_diagnosis import ANSWER_SECONDS, Activity, Counts
from .wire import PEER_ERRORS, Wire

_SEARCH_SECONDS = 0.4  # before and between the searches for a cycle
_MOST_LINES = 16


def where(doing: Activity, comma: str = "") -> str:
    is_counted = doing.needs is None and doing.entered >= 1
    call = plain(str(doing.call))
    return f"collective #{doing.entered}, {call}{comma}" if is_counted else call


class Waits:
    def __init__(self, liveness: Liveness, job: Job, identity: str, label: str) -> None:
        self._liveness, self.node, self._job = liveness, liveness.node, job
        self.identity, self._label = identity, label
        self.called: Callable[[], int] = lambda: 0
        """Whoever runs calls sets this, to count the collectives that have been called."""
        self.counts: Callable[[], Counts | None] = list
        """And this, to count the records of messages. It gives None if a thread may add to them."""
        self.by_thread: dict[int, tuple[Activity, int]] = {}  # each with a rank that it is held up by
        self._search: Future[None] | None = None
        self._searched_at = -float("inf")
        self.node.server.handlers["account"], self.node.server.handlers["deadlock"] = (
            self._on_account,
            self._on_deadlock,
        )

    def activity(self) -> Activity | None:
        """Give this thread's stalled wait; or else one that nothing here can end; or else any."""
        waits = dict(self.by_thread)
        if own := waits.get(threading.get_ident()):
            return own[0]
        return min(
            (doing for doing, _ in waits.values()), key=lambda doing: doing.counts is None, default=None
        )

    def note(self, doing: Activity, awaited: int, since: float) -> None:
        """Note this thread's wait, which has stood still since then, and now and then look for a cycle."""
        self.by_thread[threading.get_ident()] = doing, awaited
        now, is_searching = time.monotonic(), self._search and not self._search.done()
        # A collective is only ever in a cycle with a message, whose rank finds it, or another communicator.
        may_be_first = doing.counts is not None and (doing.needs or len(self.node.server.served) > 1)
        pause = _SEARCH_SECONDS if doing.needs else max(_SEARCH_SECONDS, (now - since) / 4)
        if may_be_first and not is_searching and now - max(since, self._searched_at) > pause:
            self._searched_at, self._search = now, self.node.post(self._search_for_cycle())

    def end(self) -> None:
        self.by_thread.pop(threading.get_ident(), None)

    # On the control thread. The ranks are the world's.

    def _related(self) -> dict[str, "Waits"]:
        waits = [channel.waits for channel in list(self._job.channels)]
        return {other.identity: other for other in waits if other.node.server is self.node.server}

    def _in_world(self, counts: Counts) -> Counts:
        return [[self.node.world_ranks[peer], *rest] for peer, *rest in counts]

    def account(self) -> Account | None:
        stuck = [wait for wait in list(self.by_thread.values()) if wait[0].counts is not None]
        if not stuck or self._liveness.failure:
            return None
        (doing, awaited), ranks, is_alone = stuck[0], self.node.world_ranks, self._job.has_one_thread()
        related = self._related() if is_alone else {self.identity: self}
        counts = {name: doing.counts if other is self else other.counts() for name, other in related.items()}
        return Account(
            *(self.identity, self._label, where(doing), doing.entered),
            needs=doing.needs and [[ranks[rank] for rank in group] for group in doing.needs],
            awaited=ranks[awaited],
            is_alone=is_alone,
            called={name: other.called() for name, other in related.items()},
            counts={name: related[name]._in_world(own) for name, own in counts.items() if own is not None},
        )

    async def _on_account(self, peer: Wire, request: Message) -> None:
        related = self._related()
        asked = related.get(field(request, "communicator", str))
        account = asked and asked.account()
        if not account and self._job.has_one_thread():
            account = next(filter(None, (other.account() for other in related.values())), None)
        await peer.send(account._asdict() if account else {})

    async def _ask(self, rank: int, request: Message) -> Message:
        server = self.node.server
        with contextlib.suppress(*PEER_ERRORS):
            async with asyncio.timeout(ANSWER_SECONDS):
                return await dialling.ask(server.address_of(rank), server.key, request)
        return {}

    async def _ask_for_accounts(self, ranks: dict[int, str]) -> deadlock.Accounts:
        asking = [self._ask(rank, {"op": "account", "communicator": name}) for rank, name in ranks.items()]
        return dict(zip(ranks, map(Account.parse, await asyncio.gather(*asking))))

    async def _search_for_cycle(self) -> None:
        if not (mine := self.account()):
            return
        if cycle := await deadlock.find(self.node.server.rank, mine, self._ask_for_accounts):
            report = {"op": "deadlock", "text": self._text_of(cycle), "ranks": list(cycle)}
            others = {
                own.communicator: rank
                for rank, (own, _) in cycle.items()
                if own.communicator != self.identity
            }
            await asyncio.gather(
                *(self._ask(rank, report | {"communicator": name}) for name, rank in others.items())
            )
            self._fail(report)

    def _text_of(self, cycle: Cycle) -> str:
        """Describe a cycle. Within one communicator it has that one's ranks, and otherwise the world's."""
        is_within = all(account.communicator == self.identity for account, _ in cycle.values())
        lines = []
        for rank, (account, peers) in list(cycle.items())[:_MOST_LINES]:
            first, *awaited = [self.node.rank_of[r] if is_within else r for r in (rank, *peers)]
            place = "" if is_within else f"{plain(account.label) or 'the world'}, "
            name = f"rank {first} ({self.node.server.members[rank]})"
            lines.append(f"\n  {name} waits for {name_ranks(awaited)} in {place}{plain(account.where)}")
        more = f"\n  and {len(cycle) - _MOST_LINES} more" * (len(cycle) > _MOST_LINES)
        return f"ranks {'' if is_within else 'of the world '}wait for each other{''.join(lines)}{more}"

    async def _on_deadlock(self, peer: Wire, report: Message) -> None:
        if waits := self._related().get(field(report, "communicator", str)):
            waits._fail(report)
        await peer.send({})

    def _fail(self, report: Message) -> None:
        ranks = sorted(self.node.rank_of[r] for r in field(report, "ranks", list) if r in self.node.rank_of)
        self._liveness.fail(Failure.of(errors.DeadlockError, field(report, "text", str), ranks))
