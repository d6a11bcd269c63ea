"""Binds the blocking messages, which all take `x, dst, out, src, tag`, and probe."""

import contextlib
from typing import Any, NoReturn

from ... import errors
from ...buffers.buffer import NO_BUFFER, Buffer, signature_of
from ...jit.functions import callback, compiled, inline, text
from ...jit.intrinsics import address_of
from ...p2p import blocking
from ...p2p.blocking import NO_PEER, MessageStep
from ...p2p.diagnostics import envelope_of
from ...p2p.requests import ProbeStep, probe
from ...p2p.state import ANY_SOURCE, ANY_TAG, AWAITS, OBJECT, OWN_TAG, PICKLED, REFUSED, matcher_of
from ...pyobjects import capi as py
from ...pyobjects import serialization
from ...pyobjects.arena import adopt
from ...pyobjects.describe import OUT, X, describe, require_one_device, writeable
from ...pyobjects.dlpack import ON_CUDA
from ...pyobjects.work import add_copy, add_step
from ...transport import steps
from .. import addressing
from ..addressing import ANY, checked_tag, dst_of, src_of, tag_of
from ..call import MESSAGE, OUTSIDE, PICKLE, RECORDED, REQUEST, Call, checked_peer, flag, method
from .objects import pickled, unpickled
from .steps import protected

_WAIT = text("wait")
_REFUSAL_BYTES = 512


@callback
def _waits_for_itself(rank: int) -> NoReturn:
    raise ValueError(f"rank {rank} would wait for itself; use sendrecv with both dst and src as itself")


@callback
def _unlike_itself(call: Call, step: MessageStep) -> NoReturn:
    name = call.comm_state.owner.value.channel.node.name(step.dst)
    raise errors.MismatchError(f"{name} {blocking.text_of(step)}", [step.dst])


@callback
def _not_recordable() -> NoReturn:
    raise TypeError("a receive with nc.ANY, or without its out, cannot be recorded")


@callback
def _needs_out() -> NoReturn:
    raise TypeError(
        "with GPU arrays or another library's back end, a receive needs its out, and sendrecv a rank for "
        "src; probe() tells the sender, shape and dtype"
    )


@inline
def add_message(call: Call, source: Buffer, dst: int, target: Buffer, src: int, tag: int) -> MessageStep:
    run = address_of(blocking.exchange)
    step = MessageStep(add_step(call, steps.MESSAGE, run, source, target, MessageStep.BYTES).address)
    step.dst, step.src, step.sender, step.tag, step.flags = dst, src, src, tag, AWAITS
    call.argument = step.address
    return step


@inline
def has_requests_for_itself(call: Call) -> bool:
    """Whether anything has ever been posted that a message from or to this rank might meet."""
    matcher = matcher_of(call.engine)
    return (
        bool(matcher.by_rank[call.engine.rank])
        or bool(matcher.wildcards.first)
        or bool(matcher.deferred.first)
    )


@inline
def _can_be_posted(buffer: Buffer) -> bool:
    return not buffer.device or buffer.device == ON_CUDA


@inline
def _make_room_later(call: Call, step: MessageStep, finish: int) -> None:
    step.make_room, step.owner, call.finish = address_of(addressing.make_room), call.address, finish


@compiled
def _give_new_array(call: Call) -> None:
    call.result = MessageStep(call.argument).received.given


@compiled
def _bind_arrays(call: Call, tag: int) -> None:
    args, me = call.args, call.engine.rank
    dst, src = dst_of(call, args[1]), src_of(call, args[3])
    is_alone = (dst == me or src == me) and (call.mode == RECORDED or not has_requests_for_itself(call))
    if is_alone and dst != src and src != ANY_SOURCE:
        _waits_for_itself(me)
    source = NO_BUFFER if dst == NO_PEER else describe(call.arena, args[0], X, only_moves=True)
    makes_room = src != NO_PEER and args[2] == py.NONE
    has_target = src != NO_PEER and not makes_room
    target = writeable(describe(call.arena, args[2], OUT, only_moves=True)) if has_target else NO_BUFFER
    call.first_buffer, call.result = source if source else target, args[2]
    call.has_scalars = bool(source) and source.is_scalar
    via_backend = call.comm_state.has_backend or (bool(call.first_buffer) and call.first_buffer.device != 0)
    if call.mode == RECORDED and (makes_room or src == ANY_SOURCE or tag == ANY_TAG):
        _not_recordable()
    if via_backend and (makes_room or (src == ANY_SOURCE and dst != NO_PEER)):
        _needs_out()
    call.keeps_gil = not via_backend
    if source and target:
        require_one_device(source, target)
        source = protected(call, source, target)
    if dst == me and src == me and has_target and (is_alone or not _can_be_posted(source)):
        if signature_of(source) != signature_of(target):
            _unlike_itself(call, add_message(call, source, dst, target, src, tag))
        add_copy(call, target, source)
    elif makes_room:
        _make_room_later(call, add_message(call, source, dst, target, src, tag), address_of(_give_new_array))
    else:
        add_message(call, source, dst, target, src, tag)


@compiled
def _sendrecv(call: Call) -> None:
    _bind_arrays(call, tag_of(call.args[4], call.args[1] != py.NONE))


@compiled
def _swap(call: Call) -> None:
    dst, src = dst_of(call, call.args[1]), src_of(call, call.args[3])
    source = NO_BUFFER if dst == NO_PEER else describe(call.arena, call.args[0], X)
    target = NO_BUFFER if src == NO_PEER else describe(call.arena, call.args[2], OUT)
    add_message(call, source, dst, target, src, OWN_TAG)


# Objects. These take `pickle` too.


@inline
def _object_flags(call: Call) -> int:
    """They are part of the signature, so a rank that does not ask for it never sees a pickle."""
    call.pickles = flag(call.args[5], PICKLE)
    return OBJECT | (PICKLED if call.pickles else 0)


@compiled
def _send_object(call: Call) -> None:
    dst, tag, flags = dst_of(call, call.args[1]), tag_of(call.args[4], True), _object_flags(call)
    if dst != NO_PEER:
        value = adopt(call.arena, pickled(call.args[0])) if call.pickles else call.args[0]
        add_message(call, serialization.encode(call.arena, value), dst, NO_BUFFER, NO_PEER, tag).flags = flags


@compiled
def _decode(call: Call) -> None:
    received = MessageStep(call.argument).received
    call.result = serialization.decode(call.arena, received.data, received.size)
    if call.pickles:
        call.result = adopt(call.arena, unpickled(call.result))


@compiled
def _recv_object(call: Call) -> None:
    src, tag, flags = src_of(call, call.args[3]), tag_of(call.args[4], False), _object_flags(call)
    if src != NO_PEER:
        step = add_message(call, NO_BUFFER, NO_PEER, NO_BUFFER, src, tag)
        step.flags = flags
        _make_room_later(call, step, address_of(_decode))


# Probing


@callback
def _envelope(step: ProbeStep) -> Any:
    return envelope_of(step.src, step.found)


@compiled
def _give_envelope(call: Call) -> None:
    step = ProbeStep(call.first.address)
    if step.found:
        call.result = adopt(call.arena, _envelope(step))


@compiled
def _probe(call: Call) -> None:
    src, tag, waits = src_of(call, call.args[0]), tag_of(call.args[1], False), flag(call.args[2], _WAIT)
    if src != NO_PEER:
        run = address_of(probe)
        step = ProbeStep(add_step(call, steps.MESSAGE, run, NO_BUFFER, NO_BUFFER, ProbeStep.BYTES).address)
        step.src, step.tag, step.waits, call.finish = src, tag, waits, address_of(_give_envelope)


# A call that turned out bad


@inline
def _word(call: Call, index: int) -> int:
    return py.as_word(call.args[index])


@compiled
def _refusal(call: Call) -> None:
    """It takes what `refusal_of` gives."""
    step, reason = (
        add_message(call, NO_BUFFER, _word(call, 0), NO_BUFFER, _word(call, 1), _word(call, 2)),
        call.args[4],
    )
    step.flags, step.text, step.text_bytes = _word(call, 3), py.bytes_start(reason), py.bytes_size(reason)


def refusal_of(call: Call, reason: str) -> tuple[int, int, int, int, bytes]:
    """Its `dst`, `src` and tag, if they say which other ranks are waiting for it; its traits, and why."""
    _, dst, _, src, given_tag = (argument.value for argument in call.args.first(5))
    peers, tag = [NO_PEER, NO_PEER], 0
    for i, given in enumerate((dst, src)):
        with contextlib.suppress(TypeError, ValueError):
            tag = ANY_TAG if given_tag is ANY and dst is None else checked_tag(given_tag)
            rank = checked_peer(given, "", call.engine.size)
            peers[i] = NO_PEER if rank == call.engine.rank else rank
    flags = REFUSED | AWAITS * (call.method.address != SEND_OBJECT)
    return peers[0], peers[1], tag, flags, reason.encode(errors="replace")[:_REFUSAL_BYTES]


SEND = method("send", _sendrecv, MESSAGE, OUTSIDE)
RECV = method("recv", _sendrecv, MESSAGE, OUTSIDE)
SENDRECV = method("sendrecv", _sendrecv, MESSAGE)
SEND_OBJECT = method("send_object", _send_object, MESSAGE, OUTSIDE)
RECV_OBJECT = method("recv_object", _recv_object, MESSAGE, OUTSIDE)
PROBE = method("probe", _probe, REQUEST, OUTSIDE)  # takes `src, tag, wait`
SWAP = method("swap", _swap, MESSAGE)  # a sendrecv of NumPy arrays, apart from the user's messages
REFUSAL = method("refusal", _refusal, MESSAGE)
