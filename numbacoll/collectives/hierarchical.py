"""The algorithms between hosts, each as a function that writes one rank's schedule.

All are made of two movements over the levels. **Scattering** goes up: at each level, a rank hands every
client that client's cells, and combines the partial results that its servers hand it. At the top, each cell
is finished on the one rank that owns it. **Spreading** is the same way down. So of H hosts each sends
(H-1)/H of the array in either movement, and a cell crosses between two sites once.

A unit passes on one partial result for each whole subtree of the combining tree that it holds, which keeps
the defined bits. Where the op allows any grouping, it passes on one in all.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..numerics.combining_tree import Subtree
from ..transport.steps import EVERY_RANK
from . import schedule as s
from .levels import Hierarchy, from_own
from .schedule import Cells, ScheduleWriter


class Situation(NamedTuple):
    """All that a schedule depends on."""

    hierarchy: Hierarchy
    windows: Sequence[int]  # by level: the bytes that keep its links full
    rank: int
    with_check: bool  # the check carries it, so only each host's first rank sends, and there is one chunk
    root: int
    is_ordered: bool  # values must combine in the fixed tree
    is_half: bool
    is_exclusive: bool
    reads_in_place: bool  # the source can be an operand where it lies
    writes_in_place: bool  # and likewise the target a result

    @property
    def local(self) -> list[int]:
        return self.hierarchy.members(self.rank, 1)

    @property
    def has_result(self) -> bool:
        return self.root in (EVERY_RANK, self.rank)

    @property
    def levels(self) -> range:
        """Give the levels at which there are transfers."""
        is_host_skipped = self.with_check or len(self.hierarchy.hosts) == self.hierarchy.size
        return range(is_host_skipped, self.hierarchy.depth)

    def owners(self, ranks: Sequence[int]) -> set[int]:
        """Choose those of the ranks that own a cell of a chunk: equally many on each host."""
        count = 1 if self.with_check else min(map(len, self.hierarchy.hosts))
        return {rank for rank in ranks if self.hierarchy.index_of(rank) < count}


class _Routes:
    """The cells that pass through a rank, in its order, with each client's span at each level."""

    def __init__(self, v: Situation, levels: range, owned: Callable[[int], Sequence[int]]) -> None:
        """`owned` lists the cells that a rank has at the top. A host's ranks all describe its first rank's
        routes, if only that one sends.
        """
        self._v, self.levels, self._owned = v, levels, owned
        self.rank = v.local[0] if v.with_check else v.rank
        self.order, self.spans = self.cells_of(self.rank, levels.start), dict[int, dict[int, range]]()
        start = 0
        for level in levels:
            self.spans[level] = spans = {}
            for client in self._clients(self.rank, level):
                spans[client] = range(start, start := start + len(self.cells_of(client, level + 1)))
            start = spans[self.rank].start

    def _clients(self, rank: int, level: int) -> list[int]:
        hierarchy = self._v.hierarchy
        return [
            c for c in hierarchy.clients(rank, level) if not (self._v.with_check and hierarchy.index_of(c))
        ]

    def cells_of(self, rank: int, level: int) -> list[int]:
        if level == self.levels.stop:
            return list(self._owned(rank))
        return [cell for client in self._clients(rank, level) for cell in self.cells_of(client, level + 1)]

    def own(self, level: int) -> range:
        return self.spans[level][self.rank]

    def clients(self, level: int) -> list[tuple[int, range]]:
        return [
            (client, self.spans[level][client]) for client in from_own(list(self.spans[level]), self.rank)
        ]

    def servers(self, level: int) -> list[int]:
        return from_own(self._v.hierarchy.servers(self.rank, level), self.rank)

    def are_runs(self, w: ScheduleWriter, from_level: int = 1) -> bool:
        """Tell whether the cells of each transfer, by default between hosts, lie together in an array."""
        levels = [level for level in self.levels if level >= from_level and self.servers(level)]
        return all(len(w.runs(span)) <= 1 for level in levels for span in self.spans[level].values())


def _pieces(w: ScheduleWriter, value: Cells, level: int) -> list[Cells]:
    """Cut a value into transfers. Within a host those cost little, so each run goes from where it lies."""
    return [value] if level else [value.part(run) for run in w.runs(value.span)]


def _send(w: ScheduleWriter, peer: int, value: Cells, level: int) -> None:
    for piece in _pieces(w, value, level):
        w.send(peer, piece)


def _receive(w: ScheduleWriter, peer: int, value: Cells, level: int) -> Cells:
    for piece in _pieces(w, value, level):
        w.receive(peer, piece)
    return value


def _combine(w: ScheduleWriter, kind: int, target: Cells, *operands: Cells) -> Cells:
    has_array = any(value.area in (s.SOURCE, s.TARGET) for value in (target, *operands))
    return (w.do_by_run if has_array else w.do)(kind, target, *operands)


def _numbers(v: Situation, levels: range, owners: set[int]) -> tuple[_Routes, dict[int, int]]:
    """Give each owner a cell of a chunk. Where the units are alike, every span then lies together."""
    routes = _Routes(v, levels, lambda rank: [rank] * (rank in owners))
    return routes, {owner: cell for cell, owner in enumerate(routes.cells_of(min(owners), levels.start))}


def _by_owner(v: Situation, levels: range, owners: set[int]) -> tuple[ScheduleWriter, _Routes]:
    routes, numbers = _numbers(v, levels, owners)
    return ScheduleWriter(
        [numbers[owner] for owner in routes.order], len(owners), False, v.with_check
    ), routes


def _by_rank(v: Situation) -> tuple[ScheduleWriter, _Routes]:
    routes = _Routes(v, v.levels, lambda rank: v.hierarchy.members(rank, v.with_check))
    return ScheduleWriter(routes.order, v.hierarchy.size, True, v.with_check), routes


def _undivided(v: Situation) -> tuple[ScheduleWriter, _Routes]:
    """Give routes on which every client gets the whole array."""
    routes = _Routes(v, v.levels, lambda rank: [])
    routes.spans = {level: dict.fromkeys(spans, range(1)) for level, spans in routes.spans.items()}
    return ScheduleWriter([0], 1, False, True), routes


def _end_hop(w: ScheduleWriter, v: Situation, level: int, goes_up: bool) -> None:
    w.end_stage(s.ROUND if v.with_check and goes_up else s.TRANSFERS, v.windows[level], level)


def _source(w: ScheduleWriter, v: Situation, fits: bool) -> Cells:
    """Give the source where it lies if that `fits` the transfers, and otherwise in this rank's order."""
    source = Cells(s.SOURCE, s.NARROW, w.whole)
    if v.reads_in_place and fits:
        return source
    return w.do_by_run(s.COPY, w.room(w.whole, s.NARROW), source)


def _sources(w: ScheduleWriter, v: Situation, fits: bool) -> dict[int, Cells]:
    """Give the arrays that this rank sends on, by rank. With the check, a host's first rank has them all."""
    if not v.with_check or len(v.local) == 1:
        return {v.rank: _source(w, v, fits)}
    w.do_by_run(s.COPY, Cells(s.OUTBOX, s.NARROW, w.whole), Cells(s.SOURCE, s.NARROW, w.whole))
    w.end_stage(s.BARRIER)
    return {rank: Cells(s.INBOX, s.NARROW, w.whole, base=index) for index, rank in enumerate(v.local)}


def _shared(w: ScheduleWriter, result: Cells) -> Cells:
    """Let a host's ranks read what its first rank has put into its outbox."""
    if result.area != s.OUTBOX:
        return result
    w.end_stage(s.BARRIER)
    return result._replace(area=s.INBOX)


def _spread(
    w: ScheduleWriter, v: Situation, routes: _Routes, value: Cells, wants: Callable[[int, int], bool]
) -> None:
    """Spread each owner's cells down to the units that want them. `wants` takes a rank and a level."""
    for level in reversed(routes.levels):
        for server in routes.servers(level):
            if wants(server, level):
                _send(w, server, value.part(routes.own(level)), level)
        for client, span in routes.clients(level) if wants(v.rank, level) else ():
            _receive(w, client, value.part(span), level)
        _end_hop(w, v, level, False)


def _toward_root(v: Situation) -> Callable[[int, int], bool]:
    return lambda rank, level: v.root == EVERY_RANK or v.hierarchy.shares_unit(rank, v.root, level)


# Reductions


def _subtrees(v: Situation, rank: int, level: int) -> list[Subtree]:
    """List what a unit passes on. With no order to keep, one value stands for all, as if it were a rank's."""
    subtrees = v.hierarchy.subtrees(rank, level)
    return subtrees if v.is_ordered else [(subtrees[0][0], subtrees[0][0] + 1)]


def _room_for(w: ScheduleWriter, span: range, subtree: Subtree) -> Cells:
    ranks = subtree[1] - subtree[0]
    return w.room(span, s.WIDE if ranks > 1 else s.NARROW, ranks)


def _combined(w: ScheduleWriter, v: Situation, values: dict[int, Cells], level: int) -> list[Cells]:
    """Combine values, which are given by their first ranks, into those of this rank's unit at a level."""
    firsts, combined = sorted(values), []
    for subtree in _subtrees(v, v.rank, level):
        low, high = (bisect.bisect_left(firsts, end) for end in subtree) if v.is_ordered else (0, len(firsts))
        first, *rest = (values[first] for first in firsts[low:high])
        room = rest and _room_for(w, first.span, subtree)
        combined.append(_combine(w, s.COMBINE, room, first, *rest) if room else first)
    return combined


def _scatter(
    w: ScheduleWriter, v: Situation, routes: _Routes, values: dict[int, Cells], result: Cells
) -> None:
    """Combine all ranks' values for the cells that this rank owns, into the result."""
    for level in routes.levels:
        partials, own = _combined(w, v, values, level), routes.own(level)
        for client, span in routes.clients(level):
            for partial in partials:
                _send(w, client, partial.part(span), level)
        values = {tree[0]: p.part(own) for tree, p in zip(_subtrees(v, v.rank, level), partials)}
        for server in routes.servers(level):
            for subtree in _subtrees(v, server, level):
                values[subtree[0]] = _receive(w, server, _room_for(w, own, subtree), level)
        _end_hop(w, v, level, True)
    _combine(w, s.FINISH, result.part(own), *(values[first] for first in sorted(values)))


def _result(w: ScheduleWriter, v: Situation, span: range, fits: bool) -> Cells:
    """Choose where the result is made. It `fits` the target if what arrives together lies together there."""
    if v.with_check and len(v.local) > 1:
        return Cells(s.OUTBOX, s.RESULT, span, span.start)
    return Cells(s.TARGET, s.RESULT, span) if v.writes_in_place and fits else w.room(span, s.RESULT)


def _deliver(w: ScheduleWriter, v: Situation, result: Cells) -> ScheduleWriter:
    if v.has_result and result.area != s.TARGET:
        w.do_by_run(s.DELIVER, Cells(s.TARGET, s.RESULT, result.span), result)
    return w


def exchanged_reduction(v: Situation) -> ScheduleWriter:
    """Let every host combine all elements. It takes one hop at each level, and the most bytes."""
    w, routes = _undivided(v)
    sources, result = _sources(w, v, routes.are_runs(w)), _result(w, v, w.whole, True)
    if v.rank == routes.rank:
        _scatter(w, v, routes, sources, result)
    return _deliver(w, v, _shared(w, result))


def _reducing_owners(v: Situation) -> set[int]:
    """Choose owners so that the top level's links carry the array to a root just once."""
    ranks, top = range(v.hierarchy.size), v.hierarchy.depth - 1
    if v.root == EVERY_RANK or v.with_check:
        return v.owners(ranks)
    is_pair = len(v.hierarchy.servers(v.root, top)) == 2
    return v.owners([rank for rank in ranks if v.hierarchy.shares_unit(rank, v.root, top) == is_pair])


def reduction(v: Situation) -> ScheduleWriter:
    """Scatter, and then spread the results to all ranks, or toward the root."""
    w, routes = _by_owner(v, v.levels, _reducing_owners(v))
    sources, result = _sources(w, v, routes.are_runs(w)), _result(w, v, w.whole, routes.are_runs(w))
    if v.rank == routes.rank:
        _scatter(w, v, routes, sources, result)
        _spread(w, v, routes, result, _toward_root(v))
    return _deliver(w, v, _shared(w, result))


def reduce_scatter(v: Situation) -> ScheduleWriter:
    """Scatter, with each rank as the owner of its own part."""
    w, routes = _by_rank(v)
    sources, result = _sources(w, v, routes.are_runs(w)), _result(w, v, routes.own(routes.levels[-1]), True)
    if v.rank == routes.rank:
        _scatter(w, v, routes, sources, result)
    own = routes.order.index(v.rank)
    return _deliver(w, v, _shared(w, result).part(range(own, own + 1)))


def quantized_reduction(v: Situation) -> ScheduleWriter:
    """Do as `reduction` does, in a wire format between hosts.

    A rank encodes an element at most once, so one residual serves all levels. Results are passed on as their
    owner has encoded them, and the owner decodes its own too, so all ranks get the same bits.
    """
    w, routes = _by_owner(v, v.levels, _reducing_owners(v))
    value, residual = _source(w, v, routes.are_runs(w)), Cells(s.RESIDUAL, s.WIDE, w.whole)
    for level in routes.levels:
        if level and v.is_half and value.width == s.NARROW:
            value = w.do_by_run(s.COMBINE, w.room(value.span, s.WIDE), value)
        for client, span in routes.clients(level):
            sent = (
                w.do_by_run(s.ENCODE, w.room(span, s.CODED), value, residual) if level else value.part(span)
            )
            _send(w, client, sent, level)
        own, width = value.part(routes.own(level)), s.CODED if level else s.NARROW
        parts = [_receive(w, server, w.room(own.span, width), level) for server in routes.servers(level)]
        _end_hop(w, v, level, True)
        value = own
        if parts and (not level or own.area == s.SOURCE):
            value = _combine(w, s.COMBINE, w.room(own.span, s.WIDE), own, *([] if level else parts))
        for part in parts if level else ():
            w.do_by_run(s.ACCUMULATE, value, part)
    coded = w.room(w.whole, s.CODED)
    w.do_by_run(s.ENCODE, coded.part(value.span), value, residual)
    _spread(w, v, routes, coded, _toward_root(v))
    result = _result(w, v, w.whole, True)
    if v.is_half:
        w.do_by_run(s.FINISH, result, w.do_by_run(s.DECODE, w.room(w.whole, s.WIDE), coded))
    else:
        w.do_by_run(s.DECODE, result, coded)
    return _deliver(w, v, result)


def scan(v: Situation) -> ScheduleWriter:
    """Swap the totals of sibling subtrees, from the leaves up. A rank keeps those of the ranks before it."""
    w, size = ScheduleWriter([0], 1, False, False), v.hierarchy.size
    rounds = (size - 1).bit_length()
    total = w.do(s.COPY, w.room(w.whole, s.NARROW), Cells(s.SOURCE, s.NARROW, w.whole))
    operands = [total] * (not v.is_exclusive)
    for ranks in (1 << bit for bit in range(rounds)):
        peer, is_right, is_needed = v.rank ^ ranks, bool(v.rank & ranks), (v.rank | 2 * ranks - 1) + 1 < size
        if is_needed or (not is_right and peer < size):
            w.send(peer, total)
        if is_needed or is_right:
            theirs = w.receive(peer, _room_for(w, w.whole, (0, ranks)))
            operands[:0] = [theirs] * is_right
        w.end_stage(window=v.windows[-1] // rounds)
        if is_needed:
            pair = (theirs, total) if is_right else (total, theirs)
            total = w.do(s.COMBINE, _room_for(w, w.whole, (0, 2 * ranks)), *pair)
    return _deliver(w, v, w.do(s.FINISH, _result(w, v, w.whole, True), *operands)) if operands else w


# Moving data


def _arrival(w: ScheduleWriter, v: Situation, routes: _Routes, has_result: bool) -> Cells:
    """Choose where cells arrive. `_store` must follow."""
    return (
        Cells(s.TARGET, s.NARROW, w.whole) if has_result and routes.are_runs(w) else w.room(w.whole, s.NARROW)
    )


def _store(w: ScheduleWriter, value: Cells) -> None:
    if value.area != s.TARGET:
        w.do_by_run(s.COPY, Cells(s.TARGET, s.NARROW, value.span), value)


def allgather(v: Situation) -> ScheduleWriter:
    """Spread each rank's block to all ranks, or toward the root."""
    w, routes = _by_rank(v)
    value, own = _arrival(w, v, routes, v.has_result), routes.own(routes.levels[-1])
    w.do(s.COPY, value.part(own), Cells(s.SOURCE, s.NARROW, own))
    _spread(w, v, routes, value, _toward_root(v))
    if v.has_result:
        _store(w, value)
    return w


def broadcast(v: Situation) -> ScheduleWriter:
    """Let the unit that has the data deal it out to the units that it joins, which spread it among them.

    That begins with the root alone, and goes on level by level. So no unit sends the array out twice.
    """
    hierarchy = v.hierarchy

    def has_root(rank: int, level: int) -> bool:
        return hierarchy.shares_unit(rank, v.root, level)

    def owners_at(level: int) -> set[int]:
        others = [rank for rank in hierarchy.members(v.root, level + 1) if not has_root(rank, level)]
        return v.owners(others) if level else set(others)

    first = next(level for level in range(hierarchy.depth + 1) if has_root(v.rank, level))
    w, array = ScheduleWriter([], 1, False, False), s.TARGET if first else s.SOURCE
    if first:
        w, routes = _by_owner(v, range(v.levels.start, first), owners_at(first - 1))
        value = _arrival(w, v, routes, True)
        dealer = next(server for server in routes.servers(first - 1) if has_root(server, first - 1))
        w.receive(dealer, value.part(routes.own(first - 1)))
        w.end_stage(window=v.windows[first - 1])
        _spread(w, v, routes, value, lambda rank, level: not has_root(rank, level))
        _store(w, value)
    for level in range(first, hierarchy.depth):
        if owners := owners_at(level):
            numbers = _numbers(v, range(v.levels.start, level + 1), owners)[1]
            for client in from_own(hierarchy.clients(v.rank, level), v.rank):
                if client in owners:
                    w.send(client, Cells(array, s.NARROW, w.add_cell(numbers[client], len(owners))))
    w.end_stage(window=v.windows[-1])
    return w


def _slice(value: Cells, start: int, length: int) -> Cells:
    return value.part(value.span[start : start + length])


def _packed(w: ScheduleWriter, target: Cells, values: Sequence[Cells]) -> Cells:
    for index, value in enumerate(values):
        w.do(s.COPY, _slice(target, index * len(value.span), len(value.span)), value)
    return target


def alltoall(v: Situation) -> ScheduleWriter:
    """Scatter with no combining: a rank passes on the blocks of all of its unit's ranks."""
    w, routes = _by_rank(v)
    held, start = _sources(w, v, routes.are_runs(w, 0)), 0
    for level in routes.levels if v.rank == routes.rank else ():
        senders, own = v.hierarchy.members(v.rank, level), routes.own(level)
        for client, span in routes.clients(level):
            first, *rest = (_slice(held[sender], span.start - start, len(span)) for sender in senders)
            room = rest and w.room(range(len(senders) * len(span)), s.NARROW)
            w.send(client, _packed(w, room, [first, *rest]) if room else first)
        held = {sender: _slice(value, own.start - start, len(own)) for sender, value in held.items()}
        for server in routes.servers(level):
            senders = v.hierarchy.members(server, level)
            arrived = w.receive(server, w.room(range(len(senders) * len(own)), s.NARROW))
            held |= {sender: _slice(arrived, i * len(own), len(own)) for i, sender in enumerate(senders)}
        _end_hop(w, v, level, True)
        start = own.start
    size, local = v.hierarchy.size, v.local
    if v.with_check and len(local) > 1:
        posted = Cells(s.OUTBOX, s.NARROW, range(size * len(local)))
        _packed(w, posted, [held[sender] for sender in range(size if v.rank == routes.rank else 0)])
        posted = _shared(w, posted)
        held = {
            sender: _slice(posted, sender * len(local) + local.index(v.rank), 1) for sender in range(size)
        }
    for place, sender in enumerate(routes.order):
        w.do(s.COPY, Cells(s.TARGET, s.NARROW, range(place, place + 1)), held[sender])
    return w
