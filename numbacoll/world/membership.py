"""How a world comes together once each rank knows its place: at `init`, `split` and `shrink`."""

import contextlib
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from numbacoll_tracker.client import Client
from numbacoll_tracker.membership import Member

from .. import errors
from ..algorithms import engine as engines
from ..algorithms.engine import Engine
from ..backends.routing import Options
from ..calls.dispatcher import Dispatcher, Turn
from ..control.agreement import Decision
from ..control.channel import Channel, reason_for
from ..control.liveness import Failure
from ..control.node import Node
from ..transport.connections import Connections
from ..transport.shm import cross_memory

T = TypeVar("T")


@dataclass
class Membership:
    channel: Channel
    dispatcher: Dispatcher
    options: Options
    tracker: Client | None = None  # open only so that `status` can find this rank
    parent_ranks: list[int] | None = None
    shrinking: "Shrinking | None" = None

    def split(self, color: Any, key: Any, wrap: Callable[["Membership"], T], label: str = "") -> T | None:
        return _split(self, color, key, wrap, label)

    def shrink(self, min_size: int) -> "Membership":
        self.shrinking = self.shrinking or Shrinking(self)
        return self.shrinking.finish(self, min_size)

    def close(self) -> None:
        self.dispatcher.close()
        if self.shrinking:
            self.shrinking.close()
        if self.tracker:
            self.tracker.close()


def form(
    channel: Channel, options: Options, tracker: Client | None = None, parent: Membership | None = None
) -> Membership:
    """The caller closes the channel if this raises. `init` gives the `tracker`, and the others a `parent`."""
    engine = Engine.new()
    connections = Connections(channel, engine)
    # A collective follows each step. What a parent's ranks may do to each other, some of them may too.
    steps = [cross_memory.offer] if parent else [cross_memory.offer, cross_memory.probe]
    channel.standing.entered = -len(steps)
    channel.connect(complete=tracker is None)
    connections.connect(share_memory=options.backend != "tcp")
    engines.prepare(engine, connections)
    first_local_rank = parent.dispatcher.router.first_local_rank if parent else connections.machines.index
    dispatcher = Dispatcher(engine, connections, options, first_local_rank)
    for step in steps:
        if engine.local_size > 1:
            step(engine)
        channel.standing.entered += 1
        dispatcher.agree("joining")
    # Only now, since a rank that left before the others had linked up would keep them waiting.
    if options.backend == "shm" and len(connections.topology.hosts) > 1:
        stranger = connections.topology.hosts[1][0]
        raise errors.RendezvousError(
            f"backend 'shm' needs one host, but {channel.names([0, stranger])} share no memory"
        )
    if engine.local_size > 1:
        engine.cross_memory = parent.dispatcher.engine.cross_memory if parent else cross_memory.works(engine)
    try:
        dispatcher.router.start()
    except BaseException:
        dispatcher.router.close()
        raise
    return Membership(channel, dispatcher, options, tracker)


def _channel(node: Node, rank: int, decision: Decision, parent: Channel, label: str) -> Channel:
    ranks = list(decision.members)
    node.place(ranks.index(rank), len(ranks), decision.world, dict(enumerate(decision.members.values())))
    return Channel(node, parent.timeout, parent.job, label)


def _renumbered(
    error: errors.RankError, channel: Channel, parent: Channel, ranks: list[int]
) -> errors.RankError:
    """An error of a world that is forming, as the caller knows its ranks. `ranks` are their old numbers."""
    names = {channel.node.name(rank): parent.node.name(ranks[rank]) for rank in error.ranks}
    text = re.sub("|".join(map(re.escape, names)), lambda match: names.get(match[0], ""), str(error))
    return type(error)(text, [ranks[rank] for rank in error.ranks])


def _place(color: Any, key: Any, rank: int) -> tuple[int, int] | None:
    try:
        return (
            None if color is None else (operator.index(color), rank if key is None else operator.index(key))
        )
    except TypeError:
        raise TypeError(f"color and key must be integers or None, not {color!r} and {key!r}") from None


def _split(parent: Membership, color: Any, key: Any, wrap: Callable[[Membership], T], label: str) -> T | None:
    """One `try` reaches to the end, so that no exception leaves a world that its rank knows nothing of."""
    rank, nodes = parent.channel.rank, list[Node]()
    entries = channel = membership = None

    def exchange(turn: Turn) -> list[Any]:
        if place := _place(color, key, rank):
            nodes.append(Node(parent.channel.node.endpoint))
        return turn.share("split()", [place, place and list(nodes[0].member), os.urandom(16)])

    try:
        entries = parent.dispatcher.collectively("split", exchange)
        if not nodes:
            return None
        places = [(place[1], r) for r, (place, *_) in enumerate(entries) if place and place[0] == color]
        ranks = [r for _, r in sorted(places)]
        decision = Decision(entries[ranks[0]][2], {r: Member.parse(entries[r][1]) for r in ranks})
        own = f"split #{parent.channel.standing.entered} (color {operator.index(color)})"
        label = label or " of ".join(filter(None, (own, parent.channel.label)))
        channel = _channel(nodes[0], rank, decision, parent.channel, label)
        membership = replace(form(channel, parent.options, parent=parent), parent_ranks=ranks)
        return wrap(membership)
    except BaseException as error:
        if not nodes:
            raise
        with contextlib.closing(membership or channel or nodes[0]):
            if entries and not isinstance(error, errors.Error):
                parent.channel.give_up(error)
            if channel:
                channel.give_up(error)
                if isinstance(error, errors.RankError) and not isinstance(error, errors.MismatchError):
                    raise _cause(_renumbered(error, channel, parent.channel, ranks), parent.channel) from None
            raise


def _cause(error: errors.RankError, parent: Channel) -> errors.RankError:
    """Of a failed split. A rank may be unable to reach its new world, so it tells the old one why."""
    if isinstance(error, errors.CollectiveTimeoutError) or error.ranks == [parent.rank]:
        parent.liveness.fail(Failure.of(type(error), str(error), error.ranks))
    return failure.error() if (failure := parent.awaited_failure()) else error


class Shrinking:
    """One rank's way through `shrink`. It outlasts a timeout, so that calling again goes on from there.

    If another rank dies while the new world forms, that world is shrunk in turn.
    """

    def __init__(self, parent: Membership) -> None:
        self._channel, self._ranks = parent.channel, list(range(parent.channel.size))
        self._node: Node | None = None  # this rank's address in the next world; others may hold it already
        self._passed: list[Channel] = []  # open still, since others may ask for their decisions

    def finish(self, parent: Membership, min_size: int) -> Membership:
        while True:
            try:
                node = self._node = self._node or Node(self._channel.node.endpoint)
            except (OSError, RuntimeError, MemoryError) as error:
                raise parent.channel.own_failure(f"it cannot listen: {reason_for(error)}").error() from error
            try:
                decision = self._channel.await_survivors(node.member)
            except errors.RankError as error:
                raise self._for_caller(parent.channel, error) from None
            ranks = [self._ranks[rank] for rank in decision.members]
            if self._channel.rank not in decision.members:
                text = (
                    f"the others could not reach {parent.channel.names([parent.channel.rank])}, and went on"
                )
                raise errors.RankFailedError(text, [parent.channel.rank])
            if len(ranks) < min_size:
                gone = sorted(set(range(parent.channel.size)) - set(ranks))
                text = f"fewer than min_size={min_size} ranks are left without {parent.channel.names(gone)}"
                raise errors.RankFailedError(text, gone)
            channel = _channel(node, self._channel.rank, decision, parent.channel, parent.channel.label)
            self._channel.is_succeeded = True
            self._channel, self._ranks, self._node = channel, ranks, None
            self._passed.append(channel)
            try:
                membership = form(channel, parent.options, parent=parent)
            except errors.RankFailedError:
                continue
            except errors.RankError as error:
                raise self._for_caller(parent.channel, error) from None
            except BaseException as error:
                channel.give_up(error)
                raise
            self._passed.pop()
            parent.channel.is_replaced = True
            tracker, parent.tracker = parent.tracker, None
            if tracker:
                tracker.moved(channel.rank, channel.size, node.world, node.member)
            gone = sorted(set(range(parent.channel.size)) - set(ranks))
            channel.job.tell(
                "shrink", f"rank {parent.channel.rank} is now rank {channel.rank} of {channel.size}"
            )
            return replace(membership, tracker=tracker, parent_ranks=ranks)

    def _for_caller(self, parent: Channel, error: errors.RankError) -> errors.RankError:
        if not isinstance(error, errors.CollectiveTimeoutError):
            return _renumbered(error, self._channel, parent, self._ranks)
        late = [self._ranks[rank] for rank in error.ranks]
        return type(error)(f"shrink() waited {parent.timeout:g} s for {parent.names(late)}", late)

    def close(self) -> None:
        for channel in self._passed:
            channel.close()
        if self._node:
            self._node.close()
