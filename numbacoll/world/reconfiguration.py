"""`Reconfiguration`: one rank's way from a world to the next, in `shrink` or `grow`, or as a newcomer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from numbacoll_tracker.membership import Member

from .. import errors
from ..backends.routing import Options
from ..calls.dispatcher import Dispatcher
from ..control.agreement import Decision
from ..control.channel import Channel, reason_for
from ..control.node import Node
from .forming import InheritedSettings, channel_for, form, renumbered


def is_quorum(machines: Sequence[str], present: Sequence[bool]) -> bool:
    """Tell whether no other group of this world's ranks could say so too.

    No network parts the ranks of one host, so there a rank that cannot be reached is dead. Otherwise it
    takes a majority, and rank 0 breaks a tie.
    """
    return len(set(machines)) == 1 or 2 * sum(present) + present[0] > len(present)


class _Stage(NamedTuple):
    channel: Channel
    keys: list[int]  # for each rank, its number in the first decision: the old rank, or more for a newcomer


class Reconfiguration:
    """It outlasts a timeout, so that calling again goes on from there.

    If a rank dies while the new world forms, that world is shrunk in turn.
    """

    def __init__(
        self, channel: Channel, options: Options, inherited: InheritedSettings, is_elastic: bool
    ) -> None:
        """Begin a reconfiguration. `channel` is of the old world.

        For a newcomer it is of the first that it has a place in.
        """
        self._first, self._options, self._inherited, self._is_elastic = (
            channel,
            options,
            inherited,
            is_elastic,
        )
        self._stages = [
            _Stage(channel, list(range(channel.size)))
        ]  # open, since others may ask for decisions
        self._node: Node | None = None  # this rank's address in the next world; others may hold it already

    @property
    def keys(self) -> list[int]:
        return self._stages[-1].keys

    def _decide(self, joiners: Sequence[Member] | None) -> Decision:
        channel = self._stages[-1].channel
        try:
            self._node = self._node or Node(channel.node.endpoint)
        except (OSError, RuntimeError, MemoryError) as error:
            raise self._first.own_failure(f"it cannot listen: {reason_for(error)}").error() from error
        try:
            decision = channel.await_survivors(self._node.member, joiners)
        except errors.RankError as error:
            raise renumbered(error, channel, self._first, self.keys) from None
        if channel.rank not in decision.members:
            text = f"the others could not reach {self._first.names([self._first.rank])}, and went on"
            raise errors.RankFailedError(text, [self._first.rank])
        return decision

    def _check_enough(self, keys: list[int], min_size: int | None) -> None:
        """Raise if too few ranks are left.

        A world that this rank saw fail may have formed on others, so each needs its quorum.
        """
        present = set(keys)
        gone = sorted(set(range(self._first.size)) - present)
        if min_size and self._first.size - len(gone) < min_size:
            text = f"fewer than min_size={min_size} ranks are left without {self._first.names(gone)}"
            raise errors.RankFailedError(text, gone)
        for channel, stage_keys in self._stages:
            if min_size and stage_keys[-1] < self._first.size:
                continue
            machines = [member.machine for member in channel.node.members.values()]
            if not is_quorum(machines, [key in present for key in stage_keys]):
                missing = channel.names([rank for rank, key in enumerate(stage_keys) if key not in present])
                raise errors.RankFailedError(
                    f"too few of {channel.size} ranks are left without {missing}; "
                    "the network may be split, and those may be going on",
                    gone,
                )

    def form(self) -> Dispatcher | None:
        """Form the latest world, or give None if a rank has died meanwhile."""
        channel = self._stages[-1].channel
        channel.is_tentative = True
        try:
            dispatcher = form(
                channel, self._options, self._inherited, complete=True, is_mixed=self._is_elastic
            )
            channel.is_tentative = False
            return dispatcher
        except errors.RankFailedError:
            return None
        except errors.RankError as error:
            raise renumbered(error, channel, self._first, self.keys) from None
        except BaseException as error:
            channel.give_up(error)
            raise

    def finish(
        self,
        min_size: int | None,
        joiners: Sequence[Member] | None = None,
        announce: Callable[[Decision], None] = lambda decision: None,
    ) -> Dispatcher:
        """Agree on a world and form it, until that succeeds. With no `min_size` it needs a quorum.

        `grow` gives the `joiners`, and has to `announce` to them.
        """
        while True:
            decision, (old, old_keys) = self._decide(joiners), self._stages[-1]
            keys = [old_keys[rank] if rank < old.size else rank for rank in decision.members]
            self._check_enough(keys, min_size)
            if [stage.keys for stage in self._stages[1:][-2:]] == [keys, keys] and old.liveness.failure:
                # Nobody has died, so a path is broken, and would fail the same ranks for ever.
                raise renumbered(old.liveness.failure.error(), old, self._first, old_keys)
            assert self._node
            channel = channel_for(self._node, old.rank, decision, old, old.label)
            old.is_superseded, self._node = True, None
            self._stages.append(_Stage(channel, keys))
            if joiners:
                announce(decision)
            if dispatcher := self.form():
                self._first.is_replaced = True
                return dispatcher
            joiners = None

    def close(self, kept: Channel | None = None) -> None:
        """Close the worlds that came after the first, but for one that has formed."""
        for channel, _ in self._stages[1:]:
            if channel is not kept:
                channel.close()
        if self._node:
            self._node.close()
