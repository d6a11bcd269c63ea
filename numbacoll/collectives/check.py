"""The check is the exchange that opens every collective. Its pattern depends on the communicator alone.

It compares the ranks' calls, and small payloads go piggyback. A host's ranks meet in their slots. Their first
ranks then make one round at each level, in which each hears from all of its servers at once. A disagreement
spreads along the same paths, so all ranks find it.
"""

from typing import NoReturn

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import copy_memory
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import Struct
from ..transport import callbacks, transfers
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.layout import SLOT_BYTES
from ..transport.shm.slots import announced_length, inbox, local_rank, outbox, swap_slots
from ..transport.steps import MESSAGE, PYTHON, Step, run
from .engine import Engine, Round

OVERHEAD = 32  # at most, for each payload between hosts
_MOST_PAYLOAD = 1 << 40  # of one message; a length past this is damage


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
def _tell(engine: Engine, this_round: Round, batch: Batch, signature: int, start: int, length: int) -> None:
    for i in range(this_round.client_count):
        engine.told[i].signature = signature
        transfers.send(engine, batch, this_round.clients[i], NO_BUFFER, start, length, engine.told[i])


@inline
def tell_of_disagreement(engine: Engine, this_round: Round, batch: Batch) -> None:
    _tell(engine, this_round, batch, 0, 0, 0)


@compiled
def hear(engine: Engine, this_round: Round, batch: Batch, agreed: bool) -> bool:
    """Await the servers' preambles, and tell whether all have `agreed` so far.

    If so, the caller receives their payloads. Otherwise this posts receives that drop them.
    """
    heard = on_stack(Batch)
    for i in range(this_round.server_count):
        transfers.receive_preamble(engine, heard, this_round.servers[i], engine.heard[i])
    wait(engine, heard)
    for i in range(this_round.server_count):
        agreed = agreed and engine.heard[i].signature == engine.signature
        if not 0 <= engine.heard[i].length <= _MOST_PAYLOAD:
            callbacks.broken(engine, this_round.servers[i], 0)
    for i in range(0 if agreed else this_round.server_count):
        transfers.receive(engine, batch, this_round.servers[i], NO_BUFFER, 0, engine.heard[i].length)
    return agreed


@compiled
def _collect(engine: Engine, agreed: bool) -> int:
    """Gather all payloads in the outbox, and give their size; or -1 if the ranks differ."""
    start = end = outbox(engine)
    for index in range(engine.local_size if agreed else 0):
        record, length = _Record(end), announced_length(engine, index)
        if length:
            record.rank, record.length = local_rank(engine, index), length
            copy_memory(end + _Record.BYTES, inbox(engine, index, length), length)
            end = _after(record)

    batch = on_stack(Batch)
    for number in range(engine.round_count):
        this_round = engine.rounds[number]
        _tell(
            engine, this_round, batch, engine.signature if agreed else 0, start, end - start if agreed else 0
        )
        agreed = hear(engine, this_round, batch, agreed)
        for i in range(this_round.server_count if agreed else 0):
            if engine.heard[i].length > start + SLOT_BYTES - end:
                callbacks.broken(engine, this_round.servers[i], 0)
            transfers.receive(engine, batch, this_round.servers[i], NO_BUFFER, end, engine.heard[i].length)
            end += engine.heard[i].length
        wait(engine, batch)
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
def conclude(engine: Engine, agreed: bool) -> None:
    if not agreed:
        _disagree()
    engine.checked = True


@inline
def publish(engine: Engine, length: int) -> None:
    """Check, and show every rank what this one has put in `outbox(engine, length)`.

    It must fit on the check.
    """
    agreed = swap_slots(engine, engine.signature, length)
    if engine.host_count > 1:
        agreed = _agree_between_hosts(engine, agreed)
    conclude(engine, agreed)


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
    conclude(engine, swap_slots(engine, engine.signature))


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
