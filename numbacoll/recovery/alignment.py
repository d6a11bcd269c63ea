"""Brings the ranks of a new world to one version of the state, from their own copies or from a checkpoint."""

import functools
from typing import Any, NamedTuple

from numbacoll_tracker.protocol import name_ranks, plain

from .. import errors
from ..calls.dispatcher import Dispatcher, PythonCall
from ..state.outline import Export
from ..state.snapshot import Snapshot
from . import transfers
from .saving import Saver, gather
from .transfers import Part
from .versions import NEWCOMER, START, History, StateVersion


class Misfit(Exception):
    """This newcomer cannot take the job's state, so it leaves, and the job goes on."""


class _Holding(NamedTuple):
    """What a rank has of the latest version."""

    has_shared: bool
    rank: int  # in that version's world
    size: int
    counts: dict[int, list[int]]  # by part: its rows of each sharded entry


class Alignment:
    """One rank's way through the worlds of a job."""

    def __init__(self, history: History, saver: Saver | None) -> None:
        self._history, self._saver = history, saver
        self.is_dirty = False  # a step or an alignment that did not count has touched the state
        self.rounds: list[Any] = []  # in which this world's ranks copy their rows to each other
        self._has_start = False  # the job starts from rank 0's state, and this rank has that

    def begin(self, dispatcher: Dispatcher) -> None:
        """Take a place in the job's first world."""
        history, channel = self._history, dispatcher.channel
        parts = {channel.rank: history.counted.parts[0]}
        history.counted = history.counted._replace(
            number=START, world=channel.identity, rank=channel.rank, size=channel.size, parts=parts
        )
        self._has_start = channel.rank == 0

    def _catch_up(self, dispatcher: Dispatcher) -> tuple[int, int, bool]:
        """Let a pending version count if it has on any rank, and give the latest number, step and end."""
        history, own = self._history, self._history.counted
        everyone = gather(dispatcher, "the versions", (own.number, own.world, own.step, own.is_finished))
        number, world, step, is_finished = max(everyone)
        if history.pending and (history.pending.number, history.pending.world) == (number, world):
            history.commit(is_finished)
        history.pending = None
        return number, step, is_finished

    def _compare_starts(self, dispatcher: Dispatcher) -> None:
        """Refuse first ranks whose arrays are unlike, and note whether this one starts as rank 0 does."""
        history = self._history
        mine = (self._has_start, history.first_digest, history.description)
        theirs = dispatcher.collectively("elastic", lambda call: _from_rank_0(call, dispatcher, mine))
        is_first = history.counted.number == START
        self._has_start |= is_first and theirs[0] and theirs[1] == history.first_digest
        ours = history.description if is_first else {}
        path = next(
            (
                path
                for path in ours
                if "present" != theirs[2].get(path, ours[path]) != ours[path] != "present"
            ),
            None,
        )
        problems = gather(
            dispatcher,
            "the first states",
            path and f"{path} is {theirs[2][path]} on rank 0, and {ours[path]}",
        )
        if ranks := [rank for rank, problem in enumerate(problems) if problem]:
            text = f"{plain(problems[ranks[0]])} on {dispatcher.channel.names(ranks[:1])}"
            raise errors.MismatchError(f"the ranks start with different states: {text}", ranks)

    def _loss(self, number: int, holdings: list[_Holding], gone: list[int]) -> errors.RankError | None:
        """Give the error for a version of which the ranks that are left do not have all."""
        if not any(holding.has_shared for holding in holdings):
            lost = "rank 0 has died before the others had the state that it started with"
            return errors.RankFailedError(
                lost if number == START else "every rank that had the job's state has died", gone
            )
        held = {part for holding in holdings for part in holding.counts}
        if self._history.sharded and (missing := set(range(max(h.size for h in holdings))) - held):
            text = f"the sharded rows of {name_ranks(missing)} are lost, with every rank that had a copy"
            return errors.RankFailedError(
                text + "; pass checkpoint= to outlive that" * (not self._saver), missing
            )
        return None

    def run(self, dispatcher: Dispatcher, gone: list[int]) -> None:
        """Align the ranks, and let the result count. It is collective."""
        history, saver, channel = self._history, self._saver, dispatcher.channel
        number, step, is_finished = self._catch_up(dispatcher)
        own, is_newcomer = history.counted, history.counted.number == NEWCOMER
        has_shared = own.number == number > START or (self._has_start and number == START)
        counts = {} if is_newcomer else {rank: list(map(len, part)) for rank, part in own.parts.items()}
        mine = (has_shared, -1 if is_newcomer else own.rank, own.size * (not is_newcomer), counts)
        holdings = [_Holding(*holding) for holding in gather(dispatcher, "the parts", mine)]
        loss, loaded = self._loss(number, holdings, gone), None
        if number == START:
            self._compare_starts(dispatcher)
        if saver and (loss or number <= START):
            saver.open(dispatcher)
            saver.save_now()  # those that died may have written their parts
            gather(dispatcher, "going back", None)
            loaded = saver.load(dispatcher, is_start=number <= START)
        if loss and not loaded:
            raise loss
        if loaded:
            number, step, is_finished = max(number, loaded.number), loaded.step, loaded.is_finished
        owners = [0] if loaded else [rank for rank, holding in enumerate(holdings) if holding.has_shared]
        shared = loaded.shared if loaded and loaded.shared else own.shared
        received = dispatcher.collectively(
            "elastic", functools.partial(self._hand_over, dispatcher, owners, shared)
        )
        try:
            if is_newcomer and saver:
                saver.directory.open()
                saver.directory.check_shared()
            shared = history.fit(received, dispatcher.router.device) if received else shared
        except (ValueError, KeyError, ImportError, errors.CheckpointError) as error:
            raise Misfit(error) if is_newcomer else error from None
        is_dealt = bool(loaded) or any(
            h.rank != rank or h.size != channel.size for rank, h in enumerate(holdings)
        )

        def move_rows(call: PythonCall) -> dict[int, Part]:
            call.agree("elastic, dealing the rows out")
            part = loaded.part if loaded else self._deal(dispatcher, holdings, shared, is_dealt)
            copies = transfers.replicate(dispatcher, self.rounds, part, history.spare[1:])
            return copies | {channel.rank: part}

        parts: dict[int, Part] = {channel.rank: []}
        if history.sharded:
            copies = transfers.replica_ranks(dispatcher.connections.machines.hosts)
            self.rounds = transfers.in_rounds(list(copies.items()), channel.rank)
            parts = dispatcher.collectively("elastic", move_rows)
        given = (
            history.new_rows(shared, parts[channel.rank], dispatcher.router.device)
            if is_dealt
            else own.given_rows
        )
        local = loaded.local if loaded and loaded.local else own.local
        place = channel.identity, channel.rank, channel.size
        version = StateVersion(max(number, START) + 1, *place, step, is_finished, shared, local, parts, given)
        needs_all, self.is_dirty = self.is_dirty or shared is not own.shared, True
        try:
            history.restore(version, dispatcher.router.device) if needs_all else history.state.update(
                zip(history.sharded, given)
            )
        except Exception as error:
            raise Misfit(error) if is_newcomer else error from error
        history.pending = version
        gather(dispatcher, "going on", None)
        history.commit(is_finished)
        self.is_dirty = False

    def _hand_over(
        self, dispatcher: Dispatcher, owners: list[int], shared: Snapshot, call: PythonCall
    ) -> Export | None:
        call.agree("elastic, handing the state over")
        return transfers.hand_over(dispatcher, set(owners), lambda: self._history.export(shared))

    def _deal(
        self, dispatcher: Dispatcher, holdings: list[_Holding], shared: Snapshot, is_dealt: bool
    ) -> Part:
        """Give this rank's part in the new world, in memory that the counted version does not have."""
        history, channel = self._history, dispatcher.channel
        if not is_dealt:
            return transfers.copy_of(history.counted.parts[history.counted.rank], history.spare[0])
        senders, counts = dict[int, int](), dict[int, list[int]]()
        for rank, holding in enumerate(holdings):
            counts |= holding.counts
            senders |= {part: rank for part in holding.counts if part not in senders or part == holding.rank}
        columns = list(zip(*(counts[part] for part in sorted(counts))))
        shares = [transfers.share_of(sum(column), channel.size, channel.rank) for column in columns]
        specs = history.row_specs(shared, [end - start for start, end in shares])
        part = transfers.room_for(specs, history.spare[0])
        for entry, (column, target) in enumerate(zip(columns, part)):
            held = {rank: own[entry] for rank, own in history.counted.parts.items()}
            transfers.deal(dispatcher, [senders[rank] for rank in sorted(senders)], column, held, target)
        return part


def _from_rank_0(call: PythonCall, dispatcher: Dispatcher, value: Any) -> Any:
    call.agree("elastic, the first state")
    return dispatcher.on_host("broadcast_object", value, 0, False)
