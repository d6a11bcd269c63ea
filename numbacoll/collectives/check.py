"""The check is the exchange that opens every collective. Its pattern depends on the communicator alone.

It compares the ranks' calls, and small payloads go piggyback to every rank. A host's ranks meet in their
slots; between hosts, their first ranks run Bruck's allgather in log2(hosts) rounds. A disagreement spreads
along the same paths, so all ranks find it.
"""

from typing import NoReturn

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import copy_memory
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import Struct
from ..transport import callbacks, transfers
from ..transport.link import Batch, Preamble
from ..transport.progress import wait
from ..transport.shm.layout import SLOT_BYTES
from ..transport.shm.slots import announced_length, inbox, local_rank, outbox, swap_slots
from ..transport.steps import MESSAGE, PYTHON, Step, run
from .engine import Engine

OVERHEAD = 32  # at most, for each payload between hosts


class Disagreement(Exception):
    """The ranks' signatures differ. All of them raise this, before any has written a result."""


class _Record(Struct):
    """Between hosts, this precedes each payload that is not empty."""

    rank: int
    length: int


@callback
def _disagree() -> NoReturn:
    raise Disagreement


@inline
def can_piggyback(engine: Engine, posters: int, length: int) -> bool:
    """Tell whether that many ranks may each publish that many bytes."""
    return length == 0 or posters * (length + OVERHEAD) <= engine.piggyback_bytes


@inline
def _after(record: _Record) -> int:
    return record.address + _Record.BYTES + ((record.length + 15) & -16)


@inline
def _first_rank(engine: Engine, hosts_on: int) -> int:
    return engine.members[engine.host_starts[(engine.host + hosts_on) % engine.host_count]]


@compiled
def _collect(engine: Engine, agreed: bool) -> int:
    """Gather all payloads in the outbox, host by host from this one. Their size; -1 if ranks differ."""
    start = end = outbox(engine)
    for index in range(engine.local_size if agreed else 0):
        record, length = _Record(end), announced_length(engine, index)
        if length:
            record.rank, record.length = local_rank(engine, index), length
            copy_memory(end + _Record.BYTES, inbox(engine, index, length), length)
            end = _after(record)

    mine, theirs, heard, rest = on_stack(Preamble), on_stack(Preamble), on_stack(Batch), on_stack(Batch)
    distance = 1
    while distance < engine.host_count:
        hosts, stop = min(distance, engine.host_count - distance), start
        while (
            agreed
            and stop < end
            and (engine.host_of[_Record(stop).rank] - engine.host) % engine.host_count < hosts
        ):
            stop = _after(_Record(stop))
        mine.signature, peer = engine.signature if agreed else 0, _first_rank(engine, distance)
        transfers.send(engine, rest, _first_rank(engine, -distance), NO_BUFFER, start, stop - start, mine)
        transfers.receive_preamble(engine, heard, peer, theirs)
        wait(engine, heard)
        agreed = agreed and theirs.signature == engine.signature
        if agreed and not 0 <= theirs.length <= start + SLOT_BYTES - end:
            callbacks.broken(engine, peer, 0)
        transfers.receive(engine, rest, peer, NO_BUFFER, end if agreed else 0, theirs.length, preamble=theirs)
        wait(engine, rest)
        end += theirs.length if agreed else 0
        distance *= 2
    return end - start if agreed else -1


@compiled
def _agree_between_hosts(engine: Engine, agreed: bool) -> bool:
    size = _collect(engine, agreed) if engine.index == 0 else 0
    if not swap_slots(engine, engine.signature if size >= 0 else 0, size):
        return False
    record = _Record(inbox(engine, 0))
    end = record.address + announced_length(engine, 0)
    while record.address < end:
        engine.posts[record.rank] = record.address + _Record.BYTES
        record = _Record(_after(record))
    return True


@inline
def publish(engine: Engine, length: int) -> None:
    """Check, and show every rank what this one has put in `outbox(engine, length)`.

    It must fit on the check.
    """
    agreed = swap_slots(engine, engine.signature, length)
    if engine.host_count > 1:
        agreed = _agree_between_hosts(engine, agreed)
    if not agreed:
        _disagree()
    engine.checked = True


@inline
def posted(engine: Engine, rank: int) -> int:
    """Give the address at which that rank's payload can be read, until the next host barrier."""
    if engine.host_count > 1:
        return engine.posts[rank]
    return inbox(engine, rank, announced_length(engine, rank))


@inline
def check(engine: Engine) -> None:
    if not engine.checked:
        publish(engine, 0)


@inline
def host_barrier(engine: Engine) -> None:
    """Meet the ranks of this host.

    If that is the only one, the first meeting is the check; otherwise `check` first.
    """
    if not swap_slots(engine, engine.signature):
        _disagree()
    engine.checked = True


@inline
def are_brief(engine: Engine, step: Step) -> bool:
    """Tell whether the steps from this one on are brief, to judge by their buffers, but for waiting."""
    size = 0
    while step and size < engine.piggyback_bytes and step.kind != PYTHON and step.kind != MESSAGE:
        size += step.source.size if step.source else step.target.size if step.target else 0
        step = step.next
    return not step and size < engine.piggyback_bytes and engine.host_count == 1


@inline
def run_checked(engine: Engine, step: Step, signature: int) -> None:
    """Run steps as a collective. The first that involves other ranks opens with the check."""
    engine.signature, engine.checked = signature, False
    run(engine, step)
    check(engine)
