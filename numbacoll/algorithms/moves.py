"""The collectives that only move bytes."""

from collections.abc import Callable, Sequence

from ..arrays.intake import Array
from ..transport.native.words import LENDS
from ..transport.schedule import Builder, Span, Transfer
from . import opening
from .tasks import Move, Run

BOARD_CHUNK = 128 << 10  # the readers copy one chunk while the writer copies the next
_ALL_SLOTS = 4 << 20  # what one allgather may touch of a board
_FEW = 4
_ONE_SOURCE_EACH = ("broadcast", "allgather", "gather", "alltoall")


def move(b: Builder, task: Move, span: Callable[[Array], Span]) -> None:
    def place(run: Run) -> Span:
        return span(run.array).plus(run.offset)

    def remote(runs: Sequence[Run]) -> list[Transfer]:
        return [Transfer(run.peer, place(run), run.length) for run in runs if run.peer != me]

    me = b.topology.rank
    if opening.rides(b.topology, task.sizes):
        posted = opening.publish(b, [(span(array), array.nbytes) for array in task.sources], task.sizes)
        for run in task.receives:
            b.copy(place(run), posted[run.peer].plus(run.position), run.length)
        return

    # For a few ranks on distant cores, reading each other was up to twice as fast as the board.
    topology = b.topology
    direct = len(topology.hosts) == 1 and topology.size <= _FEW and b.fabric.context[LENDS]
    if not task.fresh:
        b.receiving([place(run) for run in task.receives], sum(run.length for run in task.receives))
    array = task.sources[0] if task.sources else task.receives[0].array if task.receives else None
    branches = (
        b.branches(span(array), span(array))
        if array is not None and task.kind in _ONE_SOURCE_EACH
        else [None]
    )
    for shared in branches:
        if shared is not None:
            for run in task.receives:
                b.copy_all(place(run), shared[run.peer][0].plus(run.position), run.length)
        elif task.kind == "broadcast" and array is not None and not direct:
            broadcast(b, span(array), array.nbytes, task.root)
        elif task.kind == "allgather" and not direct:
            _allgather(b, span(task.sources[0]), place(task.receives[0]), task.sizes[0])
        else:
            opening.check(b)
            b.exchange(remote(task.sends), remote(task.receives))
            for sent, kept in zip(
                *([r for r in runs if r.peer == me] for runs in (task.sends, task.receives))
            ):
                b.copy_all(place(kept), place(sent), kept.length)


def broadcast(b: Builder, array: Span, length: int, root: int) -> None:
    """Chunk by chunk, down a binary tree of hosts, and onto each host's board."""
    topology = b.topology
    hosts, first = topology.hosts, topology.host_of[root]
    gates = [root] + [host[0] for host in hosts[first + 1 :] + hosts[:first]]
    place = (topology.host - first) % len(hosts)
    if len(hosts) > 1 or topology.size == 1:
        opening.check(b)
    for chunk in b.pieces(length, BOARD_CHUNK):
        here = array.at(chunk)
        if topology.rank == gates[place]:
            b.exchange([], [Transfer(gates[(place - 1) // 2], here, chunk.length)] if place else [])
            b.exchange(
                [Transfer(child, here, chunk.length) for child in gates[2 * place + 1 : 2 * place + 3]], []
            )
        if len(topology.local) > 1:
            if topology.rank == gates[place]:
                b.copy(b.outbox(), here, chunk.length)
            b.sync()
            if topology.rank != gates[place]:
                b.copy(here, b.inbox(topology.index_of[gates[place]]), chunk.length)


def _allgather(b: Builder, source: Span, target: Span, length: int) -> None:
    """A block goes to one rank of each other host, which shows it to the rest on the board."""
    topology = b.topology
    local, me = topology.local, topology.index
    carried = [[rank] for rank in local]
    for rank in range(topology.size):
        if topology.host_of[rank] != topology.host:
            carried[rank % len(local)].append(rank)
    if len(topology.hosts) > 1 or topology.size == 1:
        opening.check(b)
        b.exchange(
            [
                Transfer(host[topology.rank % len(host)], source, length)
                for host in topology.hosts
                if host is not local
            ],
            [Transfer(rank, target.plus(rank * length), length) for rank in carried[me][1:]],
        )
    if len(local) == 1:
        b.copy_all(target.plus(topology.rank * length), source, length)
        return
    for turn in range(max(map(len, carried))):
        blocks = {
            i: target.plus(ranks[turn] * length) for i, ranks in enumerate(carried) if turn < len(ranks)
        }
        for chunk in b.pieces(length, max(4096, min(BOARD_CHUNK, _ALL_SLOTS // len(local)))):
            mine = (blocks.get(me, source) if turn else source).at(chunk)
            if me in blocks:
                b.copy(b.outbox(), mine, chunk.length)
            b.sync()
            for index, block in sorted(blocks.items(), key=lambda item: item[0] != me):
                b.copy(block.at(chunk), mine if index == me else b.inbox(index), chunk.length)
