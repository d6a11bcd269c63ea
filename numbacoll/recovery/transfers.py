"""Moves a state between ranks: the shared entries to those that lack them, and rows to their new places.

All of it takes our own links, whatever the back end, and runs inside one collective that Python makes.
"""

import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..calls.dispatcher import Dispatcher
from ..pyobjects import serialization
from ..state.libraries import Spec, bytes_of
from ..state.outline import Export, empty_arrays

Part = list[np.ndarray]  # one rank's rows of each sharded entry, on the host
Move = tuple[Any, ...]  # its sender, its receiver, and whatever says what it carries
Round = tuple[Any, Any]  # the move that a rank sends, and the one that it receives; either may be None


def in_rounds(moves: Sequence[Move], rank: int) -> list[Round]:
    """Give this rank's send and receive for each round. In one round, no rank has two of either."""
    sends, receives = (collections.defaultdict[int, dict[int, Move]](dict) for _ in range(2))
    for move in moves:
        own, theirs = sends[move[0]], receives[move[1]]
        turn = next(turn for turn in itertools.count() if turn not in own and turn not in theirs)
        own[turn] = theirs[turn] = move
    return [
        (sends[rank].get(turn), receives[rank].get(turn)) for turn in sorted({*sends[rank], *receives[rank]})
    ]


def hand_over(dispatcher: Dispatcher, owners: Collection[int], export: Callable[[], Export]) -> Export | None:
    """Give the shared entries to a rank that is not among their `owners`.

    Each that has them passes them on.
    """
    rank, have = dispatcher.channel.rank, sorted(owners)
    lacking, given = [other for other in range(dispatcher.channel.size) if other not in owners], None
    while lacking:
        for sender, receiver in zip(have, lacking):
            if rank == sender:
                given = given or export()
                outline = np.frombuffer(serialization.pack(given.outline), np.uint8)
                for array in (np.array([len(outline)]), outline, *given.arrays):
                    dispatcher.swap(bytes_of(array), receiver, None, None)
            elif rank == receiver:
                dispatcher.swap(None, None, bytes_of(length := np.array([0])), sender)
                dispatcher.swap(None, None, outline := np.empty(length[0], np.uint8), sender)
                given = Export(decoded := serialization.unpack(outline.data), empty_arrays(decoded))
                for array in given.arrays:
                    dispatcher.swap(None, None, bytes_of(array), sender)
        have, lacking = have + lacking[: len(have)], lacking[len(have) :]
    return None if rank in owners else given


def replica_ranks(hosts: Sequence[Sequence[int]]) -> dict[int, int]:
    """Choose for each rank the one that keeps a copy of its rows, on another host if there is one."""
    order = list(itertools.chain(*sorted(hosts, key=len, reverse=True)))
    size, most = len(order), max(map(len, hosts))
    if most == size:
        return {rank: order[(i + 1) % size] for i, rank in enumerate(order) if size > 1}
    if 2 * most <= size:
        return {rank: order[(i + most) % size] for i, rank in enumerate(order)}
    return {rank: order[most + i % (size - most) if i < most else i - most] for i, rank in enumerate(order)}


def room_for(specs: Sequence[Spec | np.ndarray], spare: Part) -> Part:
    """Give arrays for a part, in a `spare` one's memory where that fits.

    New memory has room to grow, as a part does when a rank dies. Pages that are never touched cost nothing.
    """
    part = []
    for spec, old in itertools.zip_longest(specs, spare):
        size, memory = math.prod(spec.shape) * spec.dtype.itemsize, getattr(old, "base", None)
        if memory is None or not size <= memory.nbytes <= 3 * size + 4096:
            memory = np.empty(size + size // 2, np.uint8)
        part.append(np.ndarray(spec.shape, spec.dtype, memory))
    return part


def copy_of(arrays: Part, spare: Part) -> Part:
    part = room_for(arrays, spare)
    for copy, array in zip(part, arrays):
        np.copyto(copy, array)
    return part


def replicate(
    dispatcher: Dispatcher, rounds: Sequence[Round], own: Part, spare: Sequence[Part]
) -> dict[int, Part]:
    """Send this rank's part to the rank that keeps its copy, and give those that this one keeps, by rank."""
    kept, counts, unused = dict[int, Part](), np.array(list(map(len, own))), iter(spare)
    for send, receive in rounds:
        receiver, sender, theirs = send and send[1], receive and receive[0], np.empty_like(counts)
        dispatcher.swap(counts, receiver, theirs, sender)
        if sender is not None:
            specs = [Spec("", x.dtype, (n, *x.shape[1:]), False, "") for x, n in zip(own, theirs.tolist())]
            kept[sender] = room_for(specs, next(unused, []))
        for entry, rows in enumerate(own):
            room = None if sender is None else bytes_of(kept[sender][entry])
            dispatcher.swap(bytes_of(rows), receiver, room, sender)
    return kept


def share_of(total: int, size: int, rank: int) -> tuple[int, int]:
    """Give where a rank's rows begin and end, as `np.array_split` has them."""
    each, more = divmod(total, size)
    return rank * each + min(rank, more), (rank + 1) * each + min(rank + 1, more)


def _pieces(counts: Sequence[int], size: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield each run of rows: its old part and its place there, its new rank and its place there, and its
    length.
    """
    total, rank, done = sum(counts), 0, 0
    for part, count in enumerate(counts):
        first = done
        while done < first + count:
            start, end = share_of(total, size, rank)
            if length := min(end, first + count) - done:
                yield part, done - first, rank, done - start, length
            done, rank = done + length, rank + (done + length == end)


def deal(
    dispatcher: Dispatcher,
    senders: Sequence[int],
    counts: Sequence[int],
    held: Mapping[int, np.ndarray],
    target: np.ndarray,
) -> None:
    """Fill the target with this rank's share of an entry's rows. Each old part has a count, and a sender."""
    moves = [
        (senders[part], rank, part, slice(at, at + length), slice(to, to + length))
        for part, at, rank, to, length in _pieces(counts, dispatcher.channel.size)
    ]
    for sender, receiver, part, source, place in moves:
        if sender == receiver == dispatcher.channel.rank:
            target[place] = held[part][source]
    for send, receive in in_rounds([move for move in moves if move[0] != move[1]], dispatcher.channel.rank):
        dispatcher.swap(
            send and bytes_of(held[send[2]][send[3]]),
            send and send[1],
            receive and bytes_of(target[receive[4]]),
            receive and receive[0],
        )
