"""`Membership`: a rank's place in a world, and the worlds that `split`, `shrink` and `grow` make of it."""

import contextlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from numbacoll_tracker.client import Client
from numbacoll_tracker.protocol import MAX_WORLD, name_ranks

from .. import errors
from ..backends.routing import Options
from ..calls.dispatcher import Dispatcher, PythonCall
from ..control.channel import Channel
from ..control.liveness import Failure
from ..control.node import Node
from ..transport.fabric import Fabric
from . import launchers, newcomers
from .forming import InheritedSettings, form, renumbered
from .newcomers import JoiningWorker, Reception
from .reconfiguration import Reconfiguration

T = TypeVar("T")


@dataclass
class Membership:
    dispatcher: Dispatcher
    options: Options
    tracker: Client | None = None  # open so that `status` and newcomers can find this rank
    reception: Reception | None = None  # in the whole world of an elastic job
    parent_ranks: list[Any] | None = None
    _reconfiguration: Reconfiguration | None = None
    _successor: Channel | None = None

    @property
    def channel(self) -> Channel:
        return self.dispatcher.channel

    def split(self, color: Any, key: Any, wrap: Callable[["Membership"], T]) -> T | None:
        return _split(self, color, key, wrap)

    def channel_among(self, node: Node, ranks: list[int], contexts: list[int], label: str) -> Channel:
        """Make the channel of some of these ranks, each of which has a new node here with that context."""
        old = self.channel
        world_ranks = [old.node.world_ranks[rank] for rank in ranks]
        world = b"%s %d %d" % (old.identity.encode(), world_ranks[0], contexts[0])
        node.place_among(ranks.index(old.rank), world_ranks, contexts, world)
        return Channel(node, old.timeout, old.job, label)

    def form_part(self, channel: Channel, ranks: list[int]) -> "Membership":
        """Form the communicator of such a channel. Only its own ranks take part."""
        fabric = self.dispatcher.connections.fabric
        assert isinstance(fabric, Fabric)
        inherited = InheritedSettings.of(self.dispatcher)._replace(fabric=fabric)
        return Membership(
            form(channel, self.options, inherited, complete=True), self.options, parent_ranks=ranks
        )

    def part(
        self, meet: Callable[[int], tuple[list[int], list[int]]], label: str, timeout: float | None
    ) -> "Membership":
        """Form a communicator of some of these ranks, while the rest do nothing.

        `meet` takes this rank's context in it, and gives the members' ranks here and their contexts.
        """
        node, channel = Node(None, self.channel.node), None
        try:
            ranks, contexts = meet(node.context)
            channel = self.channel_among(node, ranks, contexts, label)
            channel.timeout = timeout
            return self.form_part(channel, ranks)
        except BaseException as error:
            with contextlib.closing(channel or node):
                if channel:
                    channel.give_up(error)
            raise

    def shrink(self, min_size: int | None) -> "Membership":
        """Form the world of the survivors. With no `min_size`, it takes a quorum."""
        return self.dispatcher.locally("shrink", lambda: self._reconfigure("shrink", min_size))

    def grow(self, max_size: Any) -> "Membership":
        """Let newcomers in, and give the new membership; or this one if nobody has come."""
        channel, joiners = self.channel, list[JoiningWorker]()

        def count_joiners(call: PythonCall) -> int:
            most = MAX_WORLD if max_size is None else min(checked_size(max_size, "max_size"), MAX_WORLD)
            if self.reception and channel.rank == 0:
                self.reception.invite(channel, most - channel.size, joiners)
            return call.share(f"grow(max_size={max_size and most})", len(joiners))[0]

        def let_in() -> Membership:
            self.dispatcher.router.synchronize()
            members = [joiner.member for joiner in joiners]
            return self._reconfigure(
                "grow", None, members, lambda made: newcomers.announce(channel, joiners, made)
            )

        try:
            if not self.dispatcher.collectively("grow", count_joiners):
                return self
            try:
                return self.dispatcher.locally("grow", let_in)
            except BaseException as error:
                self.dispatcher.give_up(error)
                raise
        finally:
            newcomers.dismiss(joiners)

    def _reconfigure(self, event: str, *how: Any) -> "Membership":
        old, inherited = self.channel, InheritedSettings.of(self.dispatcher)
        self._reconfiguration = self._reconfiguration or Reconfiguration(
            old, self.options, inherited, bool(self.reception)
        )
        dispatcher, keys = self._reconfiguration.finish(*how), self._reconfiguration.keys
        self._successor = new = dispatcher.channel
        tracker, self.tracker = self.tracker, None
        if tracker:
            tracker.moved(new.rank, new.size, new.node.world, new.node.member)
        ranks = [key if key < old.size else None for key in keys]
        gone, came = set(range(old.size)) - set(keys), [r for r, key in enumerate(ranks) if key is None]
        changes = [f"without {name_ranks(gone)}"] * bool(gone) + [f"with the new {new.names(came)}"] * bool(
            came
        )
        where, verb = f" {old.label}" * bool(old.label), "grew" if event == "grow" else "shrank"
        text = f"{verb}{where} from {old.size} to {new.size} ranks"
        new.job.tell(event, f"{', '.join([text, *changes])}; rank {old.rank} is now rank {new.rank}")
        return Membership(dispatcher, self.options, tracker, self.reception, ranks)

    def close(self) -> None:
        self.dispatcher.close()
        if self._reconfiguration:
            self._reconfiguration.close(kept=self._successor)
        if self.tracker:
            self.tracker.close()
            if self.reception:
                launchers.note_leaving()


def checked_size(given: Any, name: str) -> int:
    try:
        size = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an integer or None, not {given!r}") from None
    if size < 1:
        raise ValueError(f"{name} must be at least 1, not {size}")
    return size


def _place(color: Any, key: Any, rank: int) -> tuple[int, int] | None:
    try:
        return (
            None if color is None else (operator.index(color), rank if key is None else operator.index(key))
        )
    except TypeError:
        raise TypeError(f"color and key must be integers or None, not {color!r} and {key!r}") from None


def _split(parent: Membership, color: Any, key: Any, wrap: Callable[[Membership], T]) -> T | None:
    """Make this rank's part of a split.

    One `try` reaches to the end, so that no exception leaves a world that its rank knows nothing of.
    """
    old, nodes = parent.channel, list[Node]()
    entries = channel = membership = None

    def exchange(call: PythonCall) -> list[Any]:
        if place := _place(color, key, old.rank):
            nodes.append(Node(None, old.node))
        return call.share("split()", place and [*place, nodes[0].context])

    try:
        entries = parent.dispatcher.collectively("split", exchange)
        if not nodes:
            return None
        color = operator.index(color)
        ranks = [
            r for _, r in sorted((own[1], r) for r, own in enumerate(entries) if own and own[0] == color)
        ]
        label = " of ".join(filter(None, (f"split #{old.status.entered} (color {color})", old.label)))
        channel = parent.channel_among(nodes[0], ranks, [entries[r][2] for r in ranks], label)
        membership = parent.form_part(channel, ranks)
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
                    raise _cause(renumbered(error, channel, parent.channel, ranks), parent.channel) from None
            raise


def _cause(error: errors.RankError, parent: Channel) -> errors.RankError:
    """Give the cause of a failed split.

    A rank may be unable to reach its new world, so it tells the old one why.
    """
    if isinstance(error, errors.CollectiveTimeoutError) or error.ranks == [parent.rank]:
        parent.liveness.fail(Failure.of(type(error), str(error), error.ranks))
    return failure.error() if (failure := parent.awaited_failure()) else error
