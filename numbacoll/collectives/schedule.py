"""A schedule is one rank's part in an algorithm between hosts, as data. Python writes it once.

An array is cut into chunks, and a chunk into **cells**. A rank keeps cells in an order of its own, in which
those that travel together lie together; a **span** is a range of that order. A schedule is a list of stages
that every chunk goes through. A stage works on what the one before it has received, and then sends and
receives. Nothing in it depends on an array's length or address.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..jit.structs import Array, Inline, Struct, Words

# The memory that cells lie in. The first three are arrays, in which they have their natural places.
SOURCE, TARGET, RESIDUAL, SCRATCH, OUTBOX, INBOX = range(6)

# How elements are stored: as the arrays have them, as partial results, as the result, or in a wire format.
NARROW, WIDE, RESULT, CODED = range(4)

SEND, RECEIVE, COPY, DELIVER, COMBINE, FINISH, ENCODE, DECODE, ACCUMULATE = range(9)

# What follows a stage's work: transfers, a round of the check that carries them, or a host barrier.
TRANSFERS, ROUND, BARRIER = range(3)

NO_STAGE = -1


class CellPlace(Struct):
    """Cells in some memory."""

    area: int
    width: int
    first: int  # of its span
    end: int
    origin: int  # the first of the span that its room holds
    base: int  # the cells of scratch before that room; for an inbox, its rank's index
    ranks: int  # that its elements stand for, when they are combined


class Instruction(Struct):
    kind: int
    peer: int
    first: int  # its places, of which the first is written or sent
    count: int


class Stage(Struct):
    kind: int
    work: int  # where each of its lists of instructions begins
    sends: int
    receives: int
    end: int
    window: int  # the bytes of the array that keep its links full
    twin: int  # the other stage that sends on those links


class Cell(Struct):
    index: int
    ways: int  # that the chunk is cut


class RankSchedule(Struct):
    key: int
    next: "RankSchedule"
    by_rank: bool  # a cell is a piece of a rank's part of the array; otherwise a chunk lies together
    ways: int  # that the chunk is cut, for the cells in the scratch
    rooms: int  # the cells of scratch for a chunk
    least_chunk: int  # in bytes
    most_chunk: int
    cells: Array[Inline[Cell]]
    cell_count: int
    stages: Array[Inline[Stage]]
    stage_count: int
    instructions: Array[Inline[Instruction]]
    places: Array[Inline[CellPlace]]


class Cells(NamedTuple):
    """A `CellPlace`, while its schedule is being written."""

    area: int
    width: int
    span: range
    origin: int = 0
    base: int = 0
    ranks: int = 1

    def part(self, span: range) -> "Cells":
        return self._replace(span=span)


_Line = tuple[int, int, tuple[Cells, ...]]  # an instruction's kind, peer and places


class ScheduleWriter:
    """Collects a schedule's instructions, stage by stage."""

    def __init__(self, cells: Sequence[int], ways: int, by_rank: bool, is_one_chunk: bool) -> None:
        """Begin with the cells in this rank's order. Each is given by its index among that many `ways`."""
        self._cells, self._ways, self._by_rank = [(cell, ways) for cell in cells], ways, by_rank
        self._cells_adjoin, self._rooms = is_one_chunk or not by_rank, 0
        self._lines: list[_Line] = []
        self._stages: list[list[int]] = []
        self._work, self._sends, self._receives = list[_Line](), list[_Line](), list[_Line]()
        self._first_on: dict[int, int] = {}
        self._memory: list[Words] = []
        self.whole = range(len(cells))

    def add_cell(self, index: int, ways: int) -> range:
        """Give the span of a cell of another cut of the chunk, which can only be in an array."""
        self._cells.append((index, ways))
        return range(len(self._cells) - 1, len(self._cells))

    def room(self, span: range, width: int, ranks: int = 1) -> Cells:
        """Give scratch memory for those cells. Where all are equally long, it may be for more than exist."""
        self._rooms += len(span)
        return Cells(SCRATCH, width, span, span.start, self._rooms - len(span), ranks)

    def runs(self, span: range) -> list[range]:
        """Cut a span into those whose cells lie together in an array."""
        cells = self._cells
        cuts = [i for i in span[1:] if not self._cells_adjoin or cells[i][0] != cells[i - 1][0] + 1]
        return [range(*ends) for ends in itertools.pairwise([span.start, *cuts, span.stop]) if span]

    def do(self, kind: int, target: Cells, *operands: Cells) -> Cells:
        if target.span:
            self._work.append((kind, 0, (target, *operands)))
        return target

    def do_by_run(self, kind: int, target: Cells, *operands: Cells) -> Cells:
        """Add work that involves an array, or a wire format, on the target's span.

        All ranks go in the array's own order, so where outputs share memory, the same is written last.
        """
        for run in sorted(self.runs(target.span), key=lambda run: self._cells[run.start]):
            self.do(kind, *(value.part(run) for value in (target, *operands)))
        return target

    def send(self, peer: int, value: Cells) -> None:
        self._sends += [(SEND, peer, (value,))] * bool(value.span)

    def receive(self, peer: int, value: Cells) -> Cells:
        self._receives += [(RECEIVE, peer, (value,))] * bool(value.span)
        return value

    def end_stage(self, kind: int = TRANSFERS, window: int = 0, links: int | None = None) -> None:
        """End a stage. Two that may send on the same links must have the same number for those `links`."""
        lists, number = (self._work, self._sends, self._receives), len(self._stages)
        starts = itertools.accumulate(map(len, lists), initial=len(self._lines))
        self._stages.append([kind, *starts, window, NO_STAGE])
        if links is not None and (twin := self._first_on.setdefault(links, number)) != number:
            self._stages[twin][-1], self._stages[number][-1] = number, twin
        self._lines += itertools.chain(*lists)
        self._work, self._sends, self._receives = [], [], []

    def _address_of(self, rows: Sequence[Sequence[int]]) -> int:
        self._memory.append(Words.of(list(itertools.chain.from_iterable(rows))))
        return self._memory[-1].address

    def finish(self) -> RankSchedule:
        """End the last stage, and give the schedule, which lasts as long as that Python object."""
        self.end_stage()
        schedule, instructions, places = RankSchedule.new(), [], list[tuple[int, ...]]()
        for kind, peer, values in self._lines:
            instructions.append((kind, peer, len(places), len(values)))
            places += [
                (v.area, v.width, v.span.start, v.span.stop, v.origin, v.base, v.ranks) for v in values
            ]
        self._cells += self._cells[:1] * (max((place[3] for place in places), default=0) - len(self._cells))
        schedule.by_rank, schedule.ways, schedule.rooms = self._by_rank, self._ways, self._rooms
        schedule.cell_count, schedule.stage_count = len(self._cells), len(self._stages)
        schedule.cells = Array[Inline[Cell]](self._address_of(self._cells))
        schedule.stages = Array[Inline[Stage]](self._address_of(self._stages))
        schedule.instructions = Array[Inline[Instruction]](self._address_of(instructions))
        schedule.places = Array[Inline[CellPlace]](self._address_of(places))
        vars(schedule)["_tables"] = self._memory
        return schedule
