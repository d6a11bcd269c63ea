"""allreduce, reduce and reduce_scatter: inside the host, between hosts, and back inside the host."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..numerics import dtypes, ops
from ..numerics.dtypes import DType
from ..numerics.formulas import Formula
from ..transport.fabric import SCRATCH_BYTES
from ..transport.native.words import SLOT_BYTES
from ..transport.schedule import Builder, Piece, Span, Transfer
from . import opening, order
from .order import Subtree, Value

BOARD_CHUNK = 128 << 10  # bytes; with the next one, it stays in a 512 KiB L2 cache
SOCKET_CHUNK = 1 << 20
DIRECT_CHUNK = 16 << 10  # the result is copied on to the other ranks from the L1 cache


class Sink(NamedTuple):
    """Where a result goes: into `span`, or with `update`, into `span = a*span + b*result`."""

    span: Span | None
    dtype: DType  # of the result
    update: tuple[Formula, Span, Span] | None = None

    def place(self, b: Builder, piece: Piece) -> Value:
        """Where to compute this piece, before `deliver`."""
        if self.span is None or self.update:
            return Value(b.scratch(piece.length * self.dtype.itemsize), self.dtype)
        return Value(self.span.at(piece, self.dtype.itemsize), self.dtype)

    def deliver(self, b: Builder, piece: Piece, result: Span) -> None:
        if self.span is not None and self.update:
            formula, *scales = self.update
            target = self.span.at(piece, formula.output.itemsize)
            b.apply(formula, piece.length, target, [target, result], *scales)
        elif self.span is not None:
            b.copy(self.span.at(piece, self.dtype.itemsize), result, piece.length * self.dtype.itemsize)


def _split(length: int, ways: int) -> list[tuple[int, int]]:
    """Near-equal starts and lengths, with the cuts at multiples of 64 elements."""
    cuts = [min(length, -(-(length * i // ways) // 64) * 64) for i in range(ways)] + [length]
    return [(start, stop - start) for start, stop in itertools.pairwise(cuts)]


class Reduction(NamedTuple):
    b: Builder
    source: Span
    dtype: DType
    op: ops.Op

    def _leaves(self, spans: Sequence[Span], ranks: Sequence[int] | None = None) -> dict[Subtree, Value]:
        return {(r, r + 1): Value(span, self.dtype) for r, span in zip(ranks or itertools.count(), spans)}

    def _fold_into(self, sink: Sink, piece: Piece, spans: Sequence[Span]) -> None:
        """Combine every rank's elements of one piece, from `spans`."""
        with self.b.scope():
            result = sink.place(self.b, piece)
            order.fold(self.b, self.op, (0, len(spans)), self._leaves(spans), piece.length, result)
            sink.deliver(self.b, piece, result.span)

    def _published(self, count: int) -> list[Span] | None:
        """Every rank's elements, if they are few enough to ride along with the check."""
        sizes = [count * self.dtype.itemsize] * self.b.topology.size
        if not opening.rides(self.b.topology, sizes):
            return None
        spans = opening.publish(self.b, [(self.source, sizes[0])], sizes)
        if not self.source.walk:
            spans[self.b.topology.rank] = self.source  # the copy's cache lines are with the readers now
        return spans

    def to(self, root: int | None, count: int, sink: Sink, shareable: bool = True) -> None:
        """Reduce to one rank, or with no root to all. Scratch memory is not `shareable`."""
        b = self.b
        if spans := self._published(count):
            if sink.span is not None:
                self._fold_into(sink, Piece(0, 0, count), spans)
        elif not shareable or (sink.update and b.topology.size > 2):
            self._staged(root, count, sink)
        else:
            for shared in b.branches(self.source, self.source if sink.update else sink.span or self.source):
                if shared is None:
                    self._staged(root, count, sink)
                elif sink.update:
                    self._from_shared([source for source, _ in shared], 0, count, sink)
                else:
                    self._direct(shared, root, count)

    def _from_shared(self, sources: Sequence[Span], start: int, count: int, sink: Sink) -> None:
        size = self.dtype.itemsize
        for piece in self.b.pieces(count, DIRECT_CHUNK // size):
            self._fold_into(sink, piece, [span.at(piece, size).plus(start * size) for span in sources])

    def _direct(self, shared: Sequence[tuple[Span, Span]], root: int | None, count: int) -> None:
        """Each rank combines its slice where the arrays lie, and writes it to everyone."""
        b, size, me = self.b, self.dtype.itemsize, self.b.topology.rank
        start, length = _split(count, len(shared))[me]
        first = shared[me if root is None else root][1]
        for chunk in b.pieces(length, DIRECT_CHUNK // size):
            piece = chunk.part(start, chunk.length)
            self._fold_into(Sink(first, self.dtype), piece, [source.at(piece, size) for source, _ in shared])
            if root is None:
                for _, target in shared:
                    b.copy(target.at(piece, size), first.at(piece, size), piece.length * size)

    def _staged(self, root: int | None, count: int, sink: Sink) -> None:
        """Each chunk is cut into lanes. On every host, the rank with a lane's index takes that lane."""
        b, topology, size = self.b, self.b.topology, self.dtype.itemsize
        hosts, local, me = topology.hosts, topology.local, topology.index
        if len(local) == topology.size == 2 and sink.dtype == self.dtype:
            return self._pair(count, sink)
        trees = order.cover(topology.host_of, (0, topology.size))
        width = min(map(len, hosts))
        if len(hosts) > 1 or len(local) == 1:
            opening.check(b)
        for chunk in b.pieces(count, self._chunk_length(trees, width, sink)):
            lanes = _split(chunk.length, width)
            start, length = lanes[me] if me < width else (chunk.length, 0)
            if len(local) > 1:
                for other in ((0, start), (start + length, chunk.length - start - length)):
                    b.copy(
                        b.outbox().plus(other[0] * size),
                        self.source.at(chunk.part(*other), size),
                        other[1] * size,
                    )
                b.sync()
                result = Value(b.outbox(), sink.dtype).skip(start)
            else:
                result = sink.place(b, chunk)
            if length:
                spans = [b.inbox(index).plus(start * size) for index in range(len(local))]
                spans[me] = self.source.at(chunk.part(start, length), size)
                if len(hosts) == 1:
                    order.fold(b, self.op, trees[0], self._leaves(spans), length, result)
                else:
                    self._between_hosts(root, trees, self._leaves(spans, local), length, result)
            if len(local) > 1:
                # This rank's lane goes out first, while it is still in this core's cache alone.
                sink.deliver(b, chunk.part(start, length), result.span)
                b.sync()
                for index, lane in enumerate(lanes):
                    if index != me:
                        sink.deliver(b, chunk.part(*lane), b.inbox(index).plus(lane[0] * sink.dtype.itemsize))
            else:
                sink.deliver(b, chunk, result.span)

    def _pair(self, count: int, sink: Sink) -> None:
        """`_staged` for two ranks, which write each result over the elements that the other posted.

        Those cache lines have just come to this core, and go straight back: 30% less time at 1 MiB.
        The other rank reads them after the next sync, when that board is its own to write again.
        """
        b, size, me = self.b, self.dtype.itemsize, self.b.topology.index
        for chunk in b.pieces(count, BOARD_CHUNK // size):
            mine, theirs = (chunk.part(*_split(chunk.length, 2)[index]) for index in (me, 1 - me))
            b.copy(b.outbox(), self.source.at(theirs, size), theirs.length * size)
            b.sync()
            posted, own = b.inbox(1 - me), self.source.at(mine, size)
            plain = sink.span is not None and not sink.span.walk and not sink.update
            result = sink.place(b, mine) if plain else Value(posted, self.dtype)
            order.fold(
                b, self.op, (0, 2), self._leaves([posted, own] if me else [own, posted]), mine.length, result
            )
            b.copy(posted, result.span, mine.length * size)
            sink.deliver(b, mine, result.span)
            b.sync()
            sink.deliver(b, theirs, b.outbox())

    def _chunk_length(self, trees: Sequence[Subtree], width: int, sink: Sink) -> int:
        """The same on every rank, and small enough for the slots and for any host's scratch."""
        topology, wide = self.b.topology, dtypes.widened(self.dtype).itemsize
        if len(topology.hosts) == 1:
            return BOARD_CHUNK // sink.dtype.itemsize
        limit = SOCKET_CHUNK if len(topology.hosts) == topology.size else SLOT_BYTES
        if sink.update:  # its operand may be strided, and eight times as wide
            limit = min(limit, (64 << 10) * sink.dtype.itemsize)
        if len(topology.hosts) == topology.size:  # a share from each peer, a result, and gathered copies
            buffers = 4.0
        else:  # also a partial result for each subtree of a host, and those on the way to them
            joined = sum(high - low > 1 for low, high in trees)
            own = min(joined, max(map(len, topology.hosts)) // 2)
            buffers = (own + len(trees) / len(topology.hosts) + 2 * topology.size.bit_length()) / width + 5
        fits = int((SCRATCH_BYTES * 2 // 3 - 64 * wide * topology.size) / buffers) // wide // 64 * 64
        return max(64, min(limit // sink.dtype.itemsize, fits))

    def _between_hosts(
        self,
        root: int | None,
        trees: Sequence[Subtree],
        leaves: dict[Subtree, Value],
        length: int,
        result: Value,
    ) -> None:
        """Reduce-scatter this lane's partial results over the hosts, and allgather the outcome."""
        b, topology = self.b, self.b.topology
        peers = {
            host: ranks[topology.index] for host, ranks in enumerate(topology.hosts) if host != topology.host
        }
        shares = _split(length, len(topology.hosts))
        start, count = shares[topology.host]

        def transfer(host: int, value: Value, share: tuple[int, int]) -> Transfer:
            return Transfer(peers[host], value.skip(share[0]).span, share[1] * value.dtype.itemsize)

        sends, receives, known = [], [], {}
        for tree in trees:
            owner = topology.host_of[tree[0]]
            if owner == topology.host:
                value = order.partial(b, self.op, tree, leaves, length, self.dtype)
                sends += [transfer(host, value, shares[host]) for host in peers]
                known[tree] = value.skip(start)
            else:
                dtype = self.dtype if tree[1] - tree[0] == 1 else dtypes.widened(self.dtype)
                known[tree] = Value(b.scratch(count * dtype.itemsize), dtype)
                receives.append(transfer(owner, known[tree], (0, count)))
        b.exchange(sends, receives)
        order.fold(b, self.op, (0, topology.size), known, count, result.skip(start))
        wanting = range(len(shares)) if root is None else [topology.host_of[root]]
        b.exchange(
            [transfer(host, result, (start, count)) for host in peers if host in wanting],
            [transfer(host, result, shares[host]) for host in peers if topology.host in wanting],
        )

    def scatter(self, parts: Sequence[int], target: Span) -> None:
        """Each rank gets its count of the elements. The counts take at most two values, larger first."""
        b, size, me = self.b, self.dtype.itemsize, self.b.topology.rank
        starts = list(itertools.accumulate(parts, initial=0))
        sink = Sink(target, self.dtype)
        if spans := self._published(starts[-1]):
            self._fold_into(sink, Piece(0, 0, parts[me]), [span.plus(starts[me] * size) for span in spans])
        elif len(b.topology.hosts) > 1:
            for rank, count in enumerate(parts):
                part = self._replace(source=self.source.plus(starts[rank] * size))
                part._staged(rank, count, sink if rank == me else Sink(None, self.dtype))
        else:
            for shared in b.branches(self.source, self.source):
                if shared is None:
                    self._scatter_staged(parts, starts, sink)
                else:
                    self._from_shared([source for source, _ in shared], starts[me], parts[me], sink)

    def _scatter_staged(self, parts: Sequence[int], starts: Sequence[int], sink: Sink) -> None:
        b, size, me = self.b, self.dtype.itemsize, self.b.topology.rank
        room = max(16, BOARD_CHUNK // len(parts) // 64 * 64)
        for begin, end in ((0, parts[-1]), (parts[-1], parts[0])):
            for chunk in b.pieces(end - begin, room // size):
                piece = chunk.part(begin, chunk.length)
                wanted = [self.source.at(piece, size).plus(start * size) for start in starts]
                for rank, count in enumerate(parts):
                    if rank != me and count >= end:
                        b.copy(b.outbox().plus(rank * room), wanted[rank], piece.length * size)
                b.sync()
                if parts[me] >= end:
                    spans = [wanted[me] if r == me else b.inbox(r).plus(me * room) for r in range(len(parts))]
                    self._fold_into(sink, piece, spans)
