"""Runs a step by its schedule: in one chunk that the check carries, or in many after it. It needs no GIL."""

from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import mix, on_stack
from ..jit.structs import Words
from ..transport import steps, transfers
from ..transport.callbacks import poll_events
from ..transport.link import Batch
from ..transport.progress import wait, wait_until
from ..transport.shm.slots import swap_slots
from . import instructions
from . import schedule as s
from .check import check, conclude, hear, tell_of_disagreement
from .engine import Engine, Round
from .instructions import Chunk, Flow, combines, rounded_up
from .schedule import RankSchedule, Stage
from .tree_reduce import ReduceStep

# What a schedule depends on, beside the algorithm and the root
ORDERED, HALF, EXCLUSIVE, READS_IN_PLACE, WRITES_IN_PLACE = FLAGS = tuple(1 << bit for bit in range(5))

_MOST_STAGES = 40  # two for each level, or one for each bit of a rank
_CHUNKS = 16  # so that filling and draining the pipeline is a small part of the time


@callback
def _write_schedule(engine: Engine, step: ReduceStep, flags: int) -> RankSchedule:
    return engine.planner.value.schedule_for(engine.algorithm.value, step, flags)


@callback
def _grow_scratch(engine: Engine, size: int) -> None:
    engine.planner.value.grow_scratch(size)


@inline
def _flags_of(engine: Engine, step: ReduceStep) -> int:
    if not combines(step):
        return READS_IN_PLACE
    element, writes = step.reduction.element, bool(step.target) and step.target.contiguous and not step.update
    return (
        (0 if step.reduction.is_order_free else ORDERED)
        | (HALF if step.wire_format and element.wide_size != element.size else 0)
        | (EXCLUSIVE if step.kind == steps.SCAN and step.ranks == engine.rank else 0)
        | (READS_IN_PLACE if step.source.contiguous else 0)
        | (WRITES_IN_PLACE if writes else 0)
    )


@compiled
def _schedule_for(engine: Engine, step: ReduceStep) -> RankSchedule:
    flags, schedule = _flags_of(engine, step), RankSchedule(engine.schedules)
    key = mix(engine.algorithm.address, step.root << 16 | step.kind << 8 | flags)
    while schedule and schedule.key != key:
        schedule = schedule.next
    if not schedule:
        schedule = _write_schedule(engine, step, flags)
        schedule.key, schedule.next, engine.schedules = key, RankSchedule(engine.schedules), schedule.address
    return schedule


@inline
def _scratch(engine: Engine, size: int) -> int:
    if size > engine.scratch_bytes:
        _grow_scratch(engine, size)
    return engine.scratch


# With the check


@compiled
def _round(chunk: Chunk, stage: Stage, this_round: Round, agreed: bool) -> bool:
    """Make a round of the check, whose messages carry a stage's transfers, and tell whether all agree."""
    engine, batch, peers, last = chunk.flow.engine, on_stack(Batch), 0, -1
    if not agreed:
        tell_of_disagreement(engine, this_round, batch)
    for i in range(stage.sends, stage.receives if agreed else 0):
        instruction = chunk.flow.schedule.instructions[i]
        if instruction.peer == last:
            engine.told[peers - 1].length += instructions.post(
                chunk, instruction, batch, transfers.NO_PREAMBLE
            )
        else:
            engine.told[peers].signature, last = engine.signature, instruction.peer
            instructions.post(chunk, instruction, batch, engine.told[peers])
            peers += 1
    assert not agreed or peers == this_round.client_count
    agreed = hear(engine, this_round, batch, agreed)
    if agreed:
        instructions.post_all(chunk, stage.receives, stage.end, batch)
    wait(engine, batch)
    return agreed


@compiled
def with_the_check(engine: Engine, step: ReduceStep) -> None:
    """Run a schedule whose first hops are the check's own. Until all agree, it writes only scratch."""
    flow, schedule, agreed, rounds = on_stack(Flow), _schedule_for(engine, step), True, 0
    instructions.begin(flow, engine, step, schedule)
    chunk = Chunk(_scratch(engine, instructions.set_chunk_length(flow, flow.length)))
    instructions.open_chunk(flow, chunk, 0)
    for number in range(schedule.stage_count):
        stage = schedule.stages[number]
        if agreed:
            instructions.work(chunk, stage)
        if stage.kind == s.BARRIER:
            agreed = swap_slots(engine, engine.signature if agreed else 0)
        elif stage.kind == s.ROUND:
            agreed, rounds = _round(chunk, stage, engine.rounds[rounds], agreed), rounds + 1
        elif agreed:
            instructions.post_all(chunk, stage.sends, stage.end, chunk.sent)
            wait(engine, chunk.sent)
    conclude(engine, agreed)


# After the check


@inline
def _chunk_length(flow: Flow) -> int:
    """Choose it, in the same way on every rank."""
    schedule = flow.schedule
    unit = flow.narrow * (flow.engine.size if schedule.by_rank else 1)
    least, most = schedule.least_chunk // unit, schedule.most_chunk // unit
    count = max(1, flow.length // max(1, min(max(flow.length // _CHUNKS, least), most)))
    return rounded_up(max(1, (flow.length + count - 1) // count), flow.granule)


@inline
def _is_finished(batch: Batch) -> bool:
    return batch.finished.value == batch.posted


@inline
def _may_send(stage: Stage, number: int, turns: Words, done: Words, count: int) -> bool:
    """Tell whether a stage's next chunk is also the next on the links that it shares with its twin."""
    twin = stage.twin
    if twin == s.NO_STAGE or done[twin] == count:
        return True
    return done[number] + turns[number] < done[twin] + turns[twin] + (number < twin)


@compiled
def pipelined(engine: Engine, step: ReduceStep) -> None:
    """Run a schedule on chunk after chunk, with enough of them under way to keep every link full.

    Stage `i` of chunk `c` belongs to turn `c + turns[i]`, and transfers go over a link in the order of their
    turns, which both ends know. Receives are posted as far ahead as there is scratch. A stage works as soon
    as its data is there, so a window that is too large costs only memory.
    """
    check(engine)
    flow, schedule = on_stack(Flow), _schedule_for(engine, step)
    instructions.begin(flow, engine, step, schedule)
    stride = instructions.set_chunk_length(flow, _chunk_length(flow))
    count, last = (flow.length + flow.chunk_length - 1) // flow.chunk_length, schedule.stage_count - 1
    chunk_bytes = flow.chunk_length * flow.narrow * (engine.size if schedule.by_rank else 1)
    turns, done, depth = on_stack(Words, _MOST_STAGES), on_stack(Words, _MOST_STAGES), 0
    for number in range(last + 1):
        turns[number], done[number] = depth, 0
        depth += 1 + schedule.stages[number].window // chunk_bytes
    slots = min(depth, count)
    scratch, turn, retired = _scratch(engine, slots * stride), 0, 0

    while retired < count:
        while turn < retired + depth:
            if turn < count:
                instructions.open_chunk(flow, Chunk(scratch + turn % slots * stride), turn)
            for number in range(last):
                if 0 <= turn - turns[number] < count:
                    chunk = Chunk(scratch + (turn - turns[number]) % slots * stride)
                    stage = schedule.stages[number]
                    instructions.post_all(chunk, stage.receives, stage.end, chunk.received[number])
            turn += 1

        finished, is_idle = engine.finished.value, True
        for number in range(last, -1, -1):
            stage, chunk = schedule.stages[number], Chunk(scratch + done[number] % slots * stride)
            if number:
                is_ready = done[number] < min(done[number - 1], turn - turns[number - 1])
                is_ready = is_ready and _is_finished(chunk.received[number - 1])
            else:
                is_ready = done[0] < min(turn, count)
            if is_ready and _may_send(stage, number, turns, done, count):
                instructions.work(chunk, stage)
                instructions.post_all(chunk, stage.sends, stage.receives, chunk.sent)
                if stage.sends < stage.receives:
                    transfers.advance(engine)
                done[number], is_idle = done[number] + 1, False

        if retired < done[last] and _is_finished(Chunk(scratch + retired % slots * stride).sent):
            retired += 1
            engine.progress += 1
            poll_events(engine, engine.awaited)
        elif is_idle:
            wait_until(engine, engine.finished, finished + 1)
