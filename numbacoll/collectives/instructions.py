"""Finds a schedule's cells in a call's arrays, and carries out its instructions. It needs no GIL."""

from ..buffers import copies
from ..buffers.buffer import NO_BUFFER, Buffer
from ..jit.functions import compiled, inline
from ..jit.intrinsics import call_at
from ..jit.structs import Array, Inline, Struct, Words
from ..kernels.cpu.wire_formats import BLOCK
from ..transport import steps, transfers
from ..transport.link import Batch, Preamble
from ..transport.shm.slots import inbox, outbox
from ..transport.steps import Step
from . import schedule as s
from .engine import Engine
from .schedule import CellPlace, Instruction, RankSchedule, Stage
from .tree_reduce import ReduceStep, convert, deliver, result_width, set_value, tree_reduce

_NO_DIVISION = -1  # as the whole number of ranks, which no partial result reaches


class Flow(Struct):
    """A step's run through a schedule. Lengths are in elements, which are bytes where nothing is combined."""

    engine: Engine
    step: ReduceStep  # only a reduction's has more than a `Step`'s fields
    schedule: RankSchedule
    narrow: int  # the bytes of an element, by a place's width
    wide: int
    result: int
    granule: int  # that cuts are multiples of
    length: int  # of the array; or if cells go by rank, of the longest part
    chunk_length: int  # of the same
    rows: int  # which `np.array_split` deals out to the ranks
    row_length: int
    source_start: int  # where an array that holds only this rank's part begins, within the whole
    target_start: int
    cell_bytes: int  # of scratch


class Chunk(Struct):
    flow: Flow
    offsets: Words  # of each cell in the whole array, in this rank's order
    starts: Words  # the lengths of the cells before each
    scratch: int
    sent: Inline[Batch]
    received: Array[Inline[Batch]]  # by stage


@inline
def combines(step: Step) -> bool:
    return steps.REDUCE <= step.kind <= steps.SCAN


@inline
def _part_start(flow: Flow, rank: int) -> int:
    size = flow.engine.size
    return flow.row_length * (flow.rows // size * rank + min(rank, flow.rows % size))


@compiled
def begin(flow: Flow, engine: Engine, step: ReduceStep, schedule: RankSchedule) -> None:
    """Describe a step's arrays in a flow that is all zeros. The caller then chooses the chunks' length."""
    flow.engine, flow.step, flow.schedule = engine, step, schedule
    flow.narrow, flow.wide, flow.result, flow.granule = 1, 1, 1, 64
    flow.length = step.source.size if step.source else step.target.size
    if combines(step):
        element, flow.length = step.reduction.element, step.count
        flow.narrow, flow.wide, flow.result = element.size, element.wide_size, result_width(step)
        flow.granule = BLOCK if step.wire_format else flow.granule
    if schedule.by_rank:
        flow.rows = step.rows if step.kind == steps.REDUCE_SCATTER else engine.size
        flow.row_length = flow.length if step.kind == steps.GATHER else flow.length // max(flow.rows, 1)
        flow.length = _part_start(flow, 1)
        flow.source_start = _part_start(flow, engine.rank) if step.kind == steps.GATHER else 0
        flow.target_start = _part_start(flow, engine.rank) if step.kind == steps.REDUCE_SCATTER else 0


@inline
def rounded_up(length: int, power_of_two: int) -> int:
    return (length + power_of_two - 1) & -power_of_two


@inline
def _head_bytes(schedule: RankSchedule) -> int:
    return rounded_up(Chunk.BYTES + schedule.stage_count * Batch.BYTES + 16 * schedule.cell_count + 8, 64)


@inline
def set_chunk_length(flow: Flow, length: int) -> int:
    """Give the bytes of memory that a chunk of that length needs."""
    flow.chunk_length, schedule = length, flow.schedule
    longest = length if schedule.by_rank else min(length, length // schedule.ways + flow.granule)
    flow.cell_bytes = rounded_up(longest, flow.granule) * flow.wide
    return _head_bytes(schedule) + schedule.rooms * flow.cell_bytes


@compiled
def open_chunk(flow: Flow, chunk: Chunk, number: int) -> None:
    """Lay a chunk out in its memory, and work out where its cells lie."""
    schedule, first = flow.schedule, number * flow.chunk_length
    chunk.flow, chunk.scratch = flow, chunk.address + _head_bytes(schedule)
    chunk.received = _Batches(chunk.address + Chunk.BYTES)
    chunk.offsets = Words(chunk.received.address + schedule.stage_count * Batch.BYTES)
    chunk.starts = Words(chunk.offsets.address + 8 * schedule.cell_count)
    chunk.starts[0] = chunk.sent.posted = chunk.sent.finished.value = 0
    for stage in range(schedule.stage_count):
        chunk.received[stage].posted = chunk.received[stage].finished.value = 0
    length = min(flow.length - first, flow.chunk_length)
    for i in range(schedule.cell_count):
        index, ways = schedule.cells[i].index, schedule.cells[i].ways
        if schedule.by_rank:
            part, end = _part_start(flow, index), _part_start(flow, index + 1)
            start = min(part + first, end)
            end = min(start + length, end)
        else:
            start = first + min(length, rounded_up(length * index // ways, flow.granule))
            end = first + min(length, rounded_up(length * (index + 1) // ways, flow.granule))
        chunk.offsets[i], chunk.starts[i + 1] = start, chunk.starts[i] + end - start


_Batches = Array[Inline[Batch]]


@inline
def _width(flow: Flow, place: CellPlace) -> int:
    return flow.narrow if place.width == s.NARROW else flow.result if place.width == s.RESULT else flow.wide


@inline
def _bytes(chunk: Chunk, place: CellPlace, first: int, end: int) -> int:
    """Give the bytes of a span. Only one cell of a chunk may end within a block, and that takes all of it."""
    flow = chunk.flow
    if place.width == s.CODED:
        blocks = (rounded_up(chunk.starts[end], BLOCK) - rounded_up(chunk.starts[first], BLOCK)) // BLOCK
        return blocks * flow.step.wire_format.block_bytes
    return (chunk.starts[end] - chunk.starts[first]) * _width(flow, place)


@inline
def _buffer(flow: Flow, place: CellPlace) -> Buffer:
    step = flow.step
    return step.source if place.area == s.SOURCE else step.target if place.area == s.TARGET else NO_BUFFER


@compiled
def _offset(chunk: Chunk, place: CellPlace) -> int:
    """Give where a place begins in its buffer; or if it has none, its address."""
    flow, area = chunk.flow, place.area
    if area == s.RESIDUAL:
        return flow.step.residual + chunk.offsets[place.first] * flow.wide
    if area == s.SOURCE or area == s.TARGET:
        start = flow.source_start if area == s.SOURCE else flow.target_start
        return (chunk.offsets[place.first] - start) * flow.narrow
    if area == s.SCRATCH:
        room = chunk.scratch + place.base * flow.cell_bytes
    else:
        room = inbox(flow.engine, place.base) if area == s.INBOX else outbox(flow.engine)
    return room + _bytes(chunk, place, place.origin, place.first)


@inline
def _address(chunk: Chunk, place: CellPlace) -> int:
    address = copies.address_in(_buffer(chunk.flow, place), _offset(chunk, place))
    assert address
    return address


@inline
def _place(chunk: Chunk, instruction: Instruction, index: int) -> CellPlace:
    return chunk.flow.schedule.places[instruction.first + index]


@compiled
def _combine(chunk: Chunk, instruction: Instruction, length: int) -> None:
    flow, target, first = chunk.flow, _place(chunk, instruction, 0), _place(chunk, instruction, 1)
    reduction, result, width = flow.step.reduction, _address(chunk, target), _width(flow, target)
    if instruction.count == 2:
        return convert(reduction, result, width, _address(chunk, first), _width(flow, first), length)
    for i in range(1, instruction.count):
        operand = _place(chunk, instruction, i)
        set_value(flow.engine, i - 1, _address(chunk, operand), operand.ranks)
    whole = flow.step.ranks if instruction.kind == s.FINISH else _NO_DIVISION
    return tree_reduce(flow.engine, reduction, instruction.count - 1, length, result, width, 0, whole)


@compiled
def _recode(chunk: Chunk, instruction: Instruction, length: int) -> None:
    step, kernels = chunk.flow.step, chunk.flow.step.wire_format
    target, source = (
        _address(chunk, _place(chunk, instruction, 0)),
        _address(chunk, _place(chunk, instruction, 1)),
    )
    if instruction.kind == s.ENCODE:
        call_at(kernels.encode, target, source, length, _address(chunk, _place(chunk, instruction, 2)))
    elif instruction.kind == s.ACCUMULATE:
        call_at(kernels.accumulate, target, source, length)
    else:
        call_at(kernels.decode, target, source, length, step.ranks if step.reduction.op.averages else 1)


@compiled
def work(chunk: Chunk, stage: Stage) -> None:
    """Do a stage's work on a chunk."""
    flow = chunk.flow
    for i in range(stage.work, stage.sends):
        instruction = flow.schedule.instructions[i]
        target, source = _place(chunk, instruction, 0), _place(chunk, instruction, 1)
        length = chunk.starts[target.end] - chunk.starts[target.first]
        if not length:
            continue
        if instruction.kind == s.COPY:
            copies.copy(
                _buffer(flow, target),
                _offset(chunk, target),
                _buffer(flow, source),
                _offset(chunk, source),
                length * flow.narrow,
            )
        elif instruction.kind == s.DELIVER:
            start = chunk.offsets[target.first] - flow.target_start
            deliver(flow.engine, flow.step, start, length, _address(chunk, source))
        elif instruction.kind == s.COMBINE or instruction.kind == s.FINISH:
            _combine(chunk, instruction, length)
        else:
            _recode(chunk, instruction, length)


@compiled
def post(chunk: Chunk, instruction: Instruction, batch: Batch, preamble: Preamble) -> int:
    """Post a send or a receive, and give its bytes."""
    flow, place = chunk.flow, _place(chunk, instruction, 0)
    buffer, offset, size = (
        _buffer(flow, place),
        _offset(chunk, place),
        _bytes(chunk, place, place.first, place.end),
    )
    if instruction.kind == s.SEND:
        transfers.send(flow.engine, batch, instruction.peer, buffer, offset, size, preamble)
    else:
        transfers.receive(flow.engine, batch, instruction.peer, buffer, offset, size)
    return size


@inline
def post_all(chunk: Chunk, first: int, end: int, batch: Batch) -> None:
    for i in range(first, end):
        post(chunk, chunk.flow.schedule.instructions[i], batch, transfers.NO_PREAMBLE)
