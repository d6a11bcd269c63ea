"""`Builder`: algorithms describe their steps to it, and it lays them out for the compiled engine."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays.layout import runs
from ..kernels.cpu import catalogue, loader
from ..kernels.cpu.frames import CONSTANT, CONTIGUOUS
from ..numerics.formulas import Formula
from .fabric import COLLECTIVES, SCRATCH_BYTES, Fabric
from .memory import Words
from .native import words as w

_STREAM_BYTES = 8 << 20  # streaming halved the time of a copy of 16 MiB, and added half at 4 MiB
_MANY_CHUNKS = 64  # fetching ahead saved 5% at 16 MiB, and cost 10% at 1 MiB
_LONGEST_COPY = 16 << 20  # a few milliseconds, so that the engine can pause between two


class Piece(NamedTuple):
    """A range of elements that moves on by `step` with each iteration of the enclosing loop."""

    start: int
    step: int
    length: int

    def part(self, start: int, length: int) -> "Piece":
        return Piece(self.start + start, self.step, length)


class Span(NamedTuple):
    """A place in memory; its fields are an operand's words."""

    register: int
    offset: int = 0
    stride: int = 0
    walk: int = 0

    def plus(self, offset: int) -> "Span":
        return Span(self.register, self.offset + offset, self.stride, self.walk)

    def at(self, piece: Piece, itemsize: int = 1) -> "Span":
        return Span(
            self.register,
            self.offset + piece.start * itemsize,
            self.stride + piece.step * itemsize,
            self.walk,
        )


class Transfer(NamedTuple):
    peer: int
    span: Span
    length: int
    header: Words | None = None  # makes it a frame
    wanted: int = 0  # the offer that a received frame must make


class Builder:
    def __init__(self, fabric: Fabric, signature: int, arrays: Sequence[Any], counts: bool = True) -> None:
        """The schedule will run on arrays laid out as `arrays` are. Signature 0 agrees with none."""
        self.fabric, self.topology, self.signature = fabric, fabric.topology, signature
        self.opened = False  # whether the ranks have checked that they agree
        self._context = fabric.context.address
        self._blocks: list[Words] = []
        self._scratch_used = self._iterations = 0
        self._streamed: set[int] = set()
        registers = self.block(16 * len(arrays)).address  # with room for a number behind each
        self._words = [self._context, signature, int(counts), registers]
        self.spans = [Span(registers + 8 * i, walk=self._walk(array)) for i, array in enumerate(arrays)]

    def finish(self) -> tuple[np.ndarray, object]:
        """The schedule, and what must be kept alive while it may run."""
        return np.array([*self._words, w.END], np.int64), (self._blocks, self.fabric)

    # Places

    def block(self, size: int) -> Words:
        self._blocks.append(Words(size))
        return self._blocks[-1]

    def _walk(self, array: Any) -> int:
        if array is None or array.flags.c_contiguous:
            return 0
        run, axes = runs(array.shape, array.strides, array.itemsize)
        walk = self.block(w.WALK_TABLE + 16 * len(axes))
        walk.array[:] = [run, len(axes), *(word for axis in axes for word in axis)]
        return walk.address

    def receiving(self, spans: Sequence[Span], length: int) -> None:
        """Say that these arrays will get `length` bytes in all. If that is many, they go past the cache."""
        if length >= _STREAM_BYTES:
            self._streamed.update(span.register for span in spans if not span.walk)

    def absolute(self, address: int) -> Span:
        return Span(self._context + w.ZERO, address)

    def constant(self, value: np.generic) -> Span:
        block = self.block(8)
        block.array.view(value.dtype)[0] = value
        return self.absolute(block.address)

    def scratch(self, size: int) -> Span:
        """Private memory, until the enclosing `scope` ends."""
        span = self.absolute(self.fabric.scratch + self._scratch_used)
        self._scratch_used += -(-size // 64) * 64
        assert self._scratch_used <= SCRATCH_BYTES
        return span

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        used = self._scratch_used
        yield
        self._scratch_used = used

    def outbox(self, size: int = w.SLOT_BYTES) -> Span:
        """This rank's slot, for the next sync to publish. `size` is the most that any rank posts."""
        return self._slot(w.NEXT, self.topology.index, size)

    def inbox(self, index: int, size: int = w.SLOT_BYTES) -> Span:
        """What a local rank published at the last sync. It can be read until the next one."""
        return self._slot(w.LAST, index, size)

    def _slot(self, board: int, index: int, size: int) -> Span:
        assert size <= w.SLOT_BYTES
        start = w.SLOT_INLINE if size <= w.INLINE_BYTES else w.LINE
        return Span(self._context + board, index * w.SLOT_STRIDE + start)

    @property
    def standing(self) -> Span:
        """The word that holds the signature, or 0 once a disagreement is known."""
        return self.absolute(self._context + w.SIGNATURE)

    # Steps

    def _step(self, kind: int, *arguments: int) -> None:
        self._words += (kind, w.ARGUMENTS + 8 * len(arguments), *arguments)

    def _call(self, module: str, name: str, *arguments: int) -> None:
        self._step(w.CALL, loader.function(f"transport.native.{module}", name), *arguments)

    def copy(self, target: Span, source: Span, length: int) -> None:
        """One chunk, so at most a slot's size."""
        if length == 0 or target == source:
            return
        if target.walk and source.walk:
            with self.scope():
                self.copy(target, self.flat(source, length), length)
        elif target.walk:
            self._call("strides", "strided_copy", length, 1, *target, *source)
        elif source.walk:
            self._call("strides", "strided_copy", length, 0, *source, *target)
        elif target.register in self._streamed:
            self._call("strides", "streaming_copy", length, *target, *source)
        else:
            moving = target if target.stride else source  # its next chunk can be on its way from memory
            ahead = moving.plus(moving.stride) if self._iterations >= _MANY_CHUNKS else (0,)
            self._step(w.COPY, length, *target, *source, *ahead)

    def copy_all(self, target: Span, source: Span, length: int) -> None:
        """Any length, outside a loop."""
        if target != source:
            for piece in self.pieces(length, w.SLOT_BYTES if target.walk or source.walk else _LONGEST_COPY):
                self.copy(target.at(piece), source.at(piece), piece.length)

    def flat(self, span: Span, length: int) -> Span:
        """The span's bytes, gathered into scratch if they are strided."""
        if not span.walk:
            return span
        flat = self.scratch(length)
        self.copy(flat, span, length)
        return flat

    def apply(
        self, formula: Formula, length: int, target: Span, inputs: Sequence[Span], *constants: Span
    ) -> None:
        """Run a formula over one chunk of elements."""
        if length == 0:
            return
        kernel = catalogue.kernel(formula, CONTIGUOUS * (1 + len(inputs)) + CONSTANT * len(constants))
        with self.scope():
            flat = [
                self.flat(span, length * d.itemsize)
                for span, d in zip(inputs, formula.inputs)
                if d is not None
            ]
            size = length * formula.output.itemsize
            result = self.scratch(size) if target.walk else target
            operands = (result, *flat, *constants)
            self._step(w.APPLY, kernel, length, len(operands), *(word for span in operands for word in span))
            self.copy(target, result, size)

    def sync(self) -> None:
        """Wait for the host's other ranks, publishing the outbox. On one host the first is the check."""
        self._step(w.SYNC)
        if not self.opened and len(self.topology.hosts) == 1:
            self.verdict()

    def expect(self, address: int, value: int) -> None:
        self._step(w.EXPECT, address, value)

    def verdict(self) -> None:
        """End the call here if any rank has been seen to disagree."""
        self._step(w.VERDICT)
        self.opened = True

    def exchange(
        self, sends: Sequence[Transfer], receives: Sequence[Transfer], channel: int = COLLECTIVES
    ) -> None:
        """All at once; in order where they share a peer and a direction."""
        topology, fabric = self.topology, self.fabric
        words: list[int] = []
        for outward, transfers in ((1, sends), (0, receives)):
            previous: dict[int, int] = {}
            for peer, span, length, header, wanted in transfers:
                if length == 0 and header is None:
                    continue
                if topology.host_of[peer] == topology.host:
                    mine, theirs = topology.index, topology.index_of[peer]
                    ring = fabric.ring(mine, theirs) if outward else fabric.ring(theirs, mine)
                    link = (ring, fabric.ring_capacity, fabric.bell(theirs))
                else:
                    link = (fabric.link(channel, peer), 0, 0)
                frame = (header.address, header.array.nbytes) if header else (0, 0)
                behind = 8 * (len(words) - previous.get(peer, len(words)))
                previous[peer] = len(words)
                streams = not outward and span.register in self._streamed
                words += (*span, length, peer, outward, streams, *link, *frame, wanted, behind, 0, 0)
        if words:
            self._call("exchange", "exchange", 8 * len(words) // w.TRANSFER_BYTES, *words)

    def pieces(self, total: int, size: int) -> Iterator[Piece]:
        """Cover `total` elements: the caller's body is laid out once as a loop, and once for the rest."""
        whole, rest = divmod(total, size)
        if whole:
            start = len(self._words)
            self._iterations = whole
            with self.scope():
                yield Piece(0, size if whole > 1 else 0, size)
            self._iterations = 0
            if whole > 1:
                self._step(w.LOOP, whole, 8 * (len(self._words) - start))
        if rest:
            with self.scope():
                yield Piece(whole * size, 0, rest)

    @contextlib.contextmanager
    def _skipped_if(self, condition: int) -> Iterator[None]:
        self._step(w.JUMP, condition, 0)
        start = len(self._words)
        yield
        self._words[start - 1] = 8 * (len(self._words) - start)

    def branches(self, first: Span, second: Span) -> Iterator[list[tuple[Span, Span]] | None]:
        """Lay the caller's body out for ordinary arrays (None), and for `empty()` ones.

        The second gets every rank's two spans, and runs if all ranks name the same two regions.
        """
        if not self.fabric.regions_made or len(self.topology.hosts) > 1:
            yield None
            return
        answer = self.block(8 + 16 * self.topology.size).address
        self._call("regions", "announce", *first, *second)
        self.sync()
        self._call("regions", "locate", *first, *second, answer)
        with self._skipped_if(answer):
            yield None
            self._step(w.JUMP, self._context + w.LOCAL_SIZE, 0)  # never zero, so always taken
            start = len(self._words)
        yield [(Span(answer + 8 + 16 * r), Span(answer + 16 + 16 * r)) for r in range(self.topology.size)]
        self.sync()  # no rank may reuse its arrays while another still works on them
        self._call("regions", "confirm")
        self._words[start - 1] = 8 * (len(self._words) - start)
