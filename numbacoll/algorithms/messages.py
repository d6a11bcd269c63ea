"""send, recv and sendrecv, on links of their own.

Each end sends its peer one frame: what it offers and what it wants, with the offered bytes behind it. So
both ends reach the same verdict. Bytes that are not wanted are dropped, which keeps the link in step.
"""

import ctypes
from typing import NoReturn

import numpy as np

from ..arrays import views
from ..arrays.buffers import NO_BUFFER, Buffer, signature_of
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import on_stack
from ..jit.structs import Inline, PyObject, Struct, Words
from ..jit.system import SECOND
from ..kernels.cpu.copies import STREAM_BYTES
from ..transport import transfers
from ..transport.shm.lending import IDLES, RECEIVES
from ..transport.state import MESSAGES, Batch, Frame
from ..transport.waiting import FOR_EVER, wait, wait_until
from .engine import HELD_BYTES, Engine
from .steps import Step, long_copy

NO_PEER = -1
_REFUSAL = -1  # offered and wanted by an end with a bad argument; no real signature is negative
_NOTE_BYTES = 512
_NOTES_WORDS = 2 * _NOTE_BYTES // 8


class MessageStep(Step):
    """A half that has a peer but no buffer is a refusal, and `refusal` says why."""

    dst: int
    src: int
    refusal: PyObject
    carrier: PyObject  # if another library moves the data: a `Carrier`


class MessageDisagreement(Exception):
    """Its argument has what this rank, and each peer that it did not match, was doing."""


class _Talk(Struct):
    """One round with one peer."""

    peer: int
    mine: Inline[Frame]
    theirs: Inline[Frame]
    heard: Inline[Batch]
    judged: bool
    sent: bool  # the peer wants what was offered
    received: bool  # and offers what is wanted
    failed: bool
    notes: int  # room for this end's, and then the peer's


class _Message(Struct):
    step: MessageStep
    rest: Inline[Batch]  # all transfers but the peers' frames
    held: int  # where the payload waits, if it came before the send's verdict


def text_of(step: MessageStep) -> str:
    if step.refusal:
        return step.refusal.value
    halves = [f"sends {views.text_of(step.source)} to rank {step.dst}"] if step.source else []
    halves += [f"receives {views.text_of(step.target)} from rank {step.src}"] if step.target else []
    return " and ".join(halves)


@callback
def _write_note(step: MessageStep, address: int) -> None:
    note = text_of(step).encode(errors="replace")[:_NOTE_BYTES]
    ctypes.memmove(address, note.ljust(_NOTE_BYTES, b"\0"), _NOTE_BYTES)


@callback
def _disagree(engine: Engine, step: MessageStep, first: _Talk, second: _Talk) -> NoReturn:
    notes = {engine.rank: text_of(step)}
    for talk in (first, second):
        if talk.failed:
            note = ctypes.string_at(talk.notes + _NOTE_BYTES, _NOTE_BYTES)
            notes[talk.peer] = note.rstrip(b"\0").decode(errors="replace")
    raise MessageDisagreement(notes)


@inline
def _signature(buffer: Buffer) -> int:
    return signature_of(buffer) & (FOR_EVER - 1) | 1 if buffer else _REFUSAL


@compiled
def _open(engine: Engine, message: _Message, talk: _Talk, peer: int, sends: bool, receives: bool) -> None:
    step = message.step
    talk.peer, talk.judged = peer, False
    talk.mine.offer = _signature(step.source) if sends else 0
    talk.mine.want = _signature(step.target) if receives else 0
    length = step.source.size if sends and step.source and not step.carrier else 0
    meanwhile = RECEIVES if step.target else IDLES
    transfers.send(engine, message.rest, peer, step.source, 0, length, talk.mine, MESSAGES, meanwhile)
    transfers.receive_frame(engine, talk.heard, peer, talk.theirs, MESSAGES)


@inline
def _take(engine: Engine, message: _Message, talk: _Talk, buffer: Buffer, offset: int) -> None:
    """Receive what follows the peer's frame."""
    length = talk.theirs.length
    transfers.receive(
        engine, message.rest, talk.peer, buffer, offset, length, length >= STREAM_BYTES, talk.theirs, MESSAGES
    )


@compiled
def _judge(engine: Engine, message: _Message, talk: _Talk) -> None:
    """A half that the peer does not have yet is no failure if the other half matches: it may come next."""
    mine, theirs = talk.mine, talk.theirs
    talk.judged = True
    talk.sent = mine.offer > 0 and theirs.want == mine.offer
    talk.received = mine.want > 0 and theirs.offer == mine.want
    clash = (mine.offer and theirs.want and not talk.sent) or (
        mine.want and theirs.offer and not talk.received
    )
    talk.failed = clash or not (talk.sent or talk.received)
    if talk.failed:
        talk.sent = talk.received = False
    if not talk.received:
        _take(engine, message, talk, NO_BUFFER, 0)
    if talk.failed:
        _write_note(message.step, talk.notes)
        transfers.send(engine, message.rest, talk.peer, NO_BUFFER, talk.notes, _NOTE_BYTES, purpose=MESSAGES)
        theirs_at = talk.notes + _NOTE_BYTES
        transfers.receive(
            engine, message.rest, talk.peer, NO_BUFFER, theirs_at, _NOTE_BYTES, purpose=MESSAGES
        )


@callback
def _spill(engine: Engine, size: int) -> int:
    """Room for a payload, or with size 0 none. The engine's owner keeps it, in case the call breaks off."""
    engine.owner.value.spill = room = np.empty(size, np.uint8)
    return room.ctypes.data


@inline
def _hold(engine: Engine, message: _Message, talk: _Talk) -> None:
    """Take the payload aside, since the target must stay as it is if the send fails."""
    size = talk.theirs.length
    message.held = engine.held if size <= HELD_BYTES else _spill(engine, size)
    _take(engine, message, talk, NO_BUFFER, message.held)


@inline
def _has_news(talk: _Talk) -> bool:
    return not talk.judged and talk.heard.finished.value == talk.heard.posted


@compiled
def _round(engine: Engine, message: _Message, out: _Talk, into: _Talk) -> None:
    """See the talks through. They are one and the same if there is only one peer."""
    step, taken = message.step, False
    while not (out.judged and into.judged):
        if _has_news(out) or _has_news(into):
            _judge(engine, message, out if _has_news(out) else into)
        elif into.judged and into.received and not taken and not step.carrier:
            # The sender may have to go on before the send's peer can come. Wait as long as a few copies take.
            size = into.theirs.length
            patience = size if size <= HELD_BYTES else max(size, SECOND)
            if not wait_until(engine, out.heard.finished, out.heard.posted, patience=patience):
                _hold(engine, message, into)
                taken = True
        else:
            wait_until(engine, engine.completed, engine.completed.value + 1)
    postponed = out == into and into.mine.offer != 0 and not into.sent
    if into.received and not taken:
        if postponed:
            _hold(engine, message, into)
        else:
            _take(engine, message, into, NO_BUFFER if out.failed else step.target, 0)
    wait(engine, message.rest)
    if step.carrier and (out.sent or into.received):
        _carry(step, out.sent, into.received, postponed or out.failed)


@callback
def _carry(step: MessageStep, sends: bool, receives: bool, holds: bool) -> None:
    step.carrier.value.carry(sends, receives, holds)


@callback
def _deliver_carried(step: MessageStep) -> None:
    step.carrier.value.deliver()


@compiled
def exchange(engine: Engine, step: MessageStep) -> None:
    """Both halves. A peer that sends and then receives meets them one at a time, in two rounds."""
    message, first, second = on_stack(_Message), on_stack(_Talk), on_stack(_Talk)
    first.notes, second.notes = on_stack(Words, _NOTES_WORDS).address, on_stack(Words, _NOTES_WORDS).address
    message.step, engine.in_message = step, True
    sends, receives = step.dst != NO_PEER, step.src != NO_PEER
    while sends or receives:
        into = second if sends and receives and step.dst != step.src else first
        _open(engine, message, first, step.dst if sends else step.src, sends, receives and into == first)
        if into == second:
            _open(engine, message, second, step.src, False, True)
        _round(engine, message, first, into)
        if first.failed or second.failed:
            break
        sends, receives = sends and not first.sent, receives and not into.received
    failed = first.failed or second.failed
    if message.held and not failed:
        if step.carrier:
            _deliver_carried(step)
        else:
            long_copy(engine, step.target, 0, NO_BUFFER, message.held, step.target.size, False)
    if message.held and message.held != engine.held:
        _spill(engine, 0)
    engine.in_message = False
    if failed:
        _disagree(engine, step, first, second)
