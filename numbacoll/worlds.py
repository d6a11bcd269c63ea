"""How a world comes together once each rank knows its place: at `init`, `split` and `shrink`."""

import contextlib
import operator
import os
from dataclasses import dataclass, replace
from typing import Any

import msgpack

from numbacoll_tracker.client import Client
from numbacoll_tracker.membership import Member
from numbacoll_tracker.protocol import name_ranks

from . import errors
from .backends.cpu import CpuBackend
from .backends.routing import Options, Router
from .calls.request import World
from .dispatch import Dispatcher
from .execution import Executor
from .transport.agreement import Decision
from .transport.channel import Channel
from .transport.node import Node


@dataclass
class Membership:
    channel: Channel
    dispatcher: Dispatcher
    options: Options
    tracker: Client | None = None  # open only so that `status` can find this rank
    parent_ranks: list[int] | None = None

    def close(self) -> None:
        self.dispatcher.close()
        if self.tracker:
            self.tracker.close()


def form(
    channel: Channel, options: Options, tracker: Client | None = None, parent: Membership | None = None
) -> Membership:
    """The caller closes the channel if this raises. `init` gives the `tracker`, and the others a `parent`."""
    channel.connect(share_memory=options.backend != "tcp", complete=tracker is None)
    if options.backend == "shm" and len(channel.topology.hosts) > 1:
        stranger = channel.topology.hosts[1][0]
        raise errors.RendezvousError(
            f"backend 'shm' needs one host, but {channel.names([0, stranger])} share no memory"
        )
    cpu = CpuBackend(channel)
    router = Router(
        cpu, options, parent.dispatcher.executor.router.first_local_rank if parent else channel.machines.index
    )
    executor = Executor(channel, cpu, router)
    executor.agree("joining")
    try:
        router.start(tracker)
    except BaseException:
        router.close()
        raise
    return Membership(
        channel, Dispatcher(World(channel.rank, channel.size, router.device), executor), options, tracker
    )


def _channel(node: Node, rank: int, decision: Decision, timeout: float | None) -> Channel:
    ranks = list(decision.members)
    node.place(ranks.index(rank), len(ranks), decision.world, dict(enumerate(decision.members.values())))
    return Channel(node, timeout)


def split(parent: Membership, color: Any, key: Any) -> Membership | None:
    executor, rank = parent.dispatcher.executor, parent.channel.rank
    with contextlib.ExitStack() as cleanup:

        def prepare() -> tuple[Node | None, bytes]:
            try:
                place = (
                    None
                    if color is None
                    else [operator.index(color), rank if key is None else operator.index(key)]
                )
            except TypeError:
                raise TypeError(
                    f"color and key must be integers or None, not {color!r} and {key!r}"
                ) from None
            node = place and cleanup.enter_context(contextlib.closing(Node(parent.channel.node.endpoint)))
            return node or None, msgpack.packb([place, node and node.member, os.urandom(16)])

        node, blob = executor.checked("split", prepare)
        entries = [msgpack.unpackb(blob) for blob in executor.share("split()", blob)]
        if node is None:
            return None
        ranks = [
            r
            for _, r in sorted(
                (place[1], r) for r, (place, *_) in enumerate(entries) if place and place[0] == color
            )
        ]
        decision = Decision(entries[ranks[0]][2], {r: Member.parse(entries[r][1]) for r in ranks})
        channel = _channel(node, rank, decision, parent.channel.timeout)
        cleanup.pop_all()
    try:
        return replace(form(channel, parent.options, parent=parent), parent_ranks=ranks)
    except BaseException as error:
        channel.give_up(error)
        channel.close()
        raise


def shrink(parent: Membership, min_size: int) -> Membership:
    """If another rank dies while the new world forms, shrink that one in turn."""
    channel, ranks = parent.channel, list(range(parent.channel.size))
    with (
        contextlib.ExitStack() as passed
    ):  # those in between stay open, since others may ask for their decision
        while True:
            node = Node(channel.node.endpoint)
            try:
                decision = channel.await_survivors(node.member)
                ranks = [ranks[rank] for rank in decision.members]
                if channel.rank not in decision.members:
                    raise errors.RankFailedError(
                        "the other ranks could not reach this one, and went on without it",
                        [parent.channel.rank],
                    )
                if len(ranks) < min_size:
                    gone = sorted(set(range(parent.channel.size)) - set(ranks))
                    raise errors.RankFailedError(
                        f"only {name_ranks(ranks)} remain, fewer than min_size={min_size}; gone: {parent.channel.names(gone)}",
                        gone,
                    )
            except BaseException:
                node.close()
                raise
            channel = _channel(node, channel.rank, decision, channel.timeout)
            try:
                membership = form(channel, parent.options, parent=parent)
            except errors.RankFailedError:
                passed.callback(channel.close)
                continue
            except BaseException as error:
                channel.give_up(error)
                channel.close()
                raise
            tracker, parent.tracker = parent.tracker, None
            if tracker:
                tracker.moved(channel.rank, channel.size, node.world, node.member)
            return replace(membership, tracker=tracker, parent_ranks=ranks)
