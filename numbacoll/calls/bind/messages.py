"""Binds the blocking messages, and probe. It needs the GIL."""

import contextlib
from typing import Any, NoReturn

from ... import errors
from ...buffers.buffer import NO_BUFFER, Buffer, signature_of
from ...jit.functions import callback, compiled, inline, text
from ...jit.intrinsics import address_of
from ...p2p import blocking
from ...p2p.blocking import NO_PEER, MessageStep
from ...p2p.descriptions import envelope_of
from ...p2p.protocol import ANY_SOURCE, ANY_TAG, AWAITS, OWN_TAG, REFUSED
from ...p2p.requests import ProbeStep, probe
from ...p2p.state import matcher_of
from ...pyobjects import capi as py
from ...pyobjects.arena import adopt
from ...pyobjects.describe import OUT, X, describe, require_one_device, writeable
from ...pyobjects.dlpack import ON_CUDA
from ...pyobjects.work import add_copy, add_step
from ...system.linux import free
from ...transport import steps
from ..call import MESSAGE, RECORDED, Call, argument, checked_peer, flag, operation
from . import objects
from .addressing import ANY, checked_tag, dst_of, make_room, src_of, tag_of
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
    """Tell whether anything has ever been posted that a message from or to this rank might meet."""
    matcher = matcher_of(call.engine)
    return bool(matcher.by_rank[call.engine.rank]) or bool(matcher.wildcards.first)


@inline
def _can_be_posted(buffer: Buffer) -> bool:
    return not buffer.device or buffer.device == ON_CUDA


@inline
def _make_room_later(call: Call, step: MessageStep, finish: int) -> None:
    step.make_room, step.owner, call.finish = address_of(make_room), call.address, finish


@compiled
def _give_new_array(call: Call) -> None:
    call.result = MessageStep(call.argument).received.given


@compiled
def bind_arrays(call: Call) -> None:
    tag = tag_of(call, argument(call, call.operation.dst) != py.NONE)
    dst, src, me = dst_of(call), src_of(call), call.engine.rank
    x, out = argument(call, call.operation.x), argument(call, call.operation.out)
    is_alone = (dst == me or src == me) and (call.mode == RECORDED or not has_requests_for_itself(call))
    if is_alone and dst != src and src != ANY_SOURCE:
        _waits_for_itself(me)
    source = NO_BUFFER if dst == NO_PEER else describe(call.arena, x, X, only_moves=True)
    makes_room = src != NO_PEER and out == py.NONE
    has_target = src != NO_PEER and not makes_room
    target = writeable(describe(call.arena, out, OUT, only_moves=True)) if has_target else NO_BUFFER
    call.first_buffer, call.result = source if source else target, out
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
def _bind_swap(call: Call) -> None:
    dst, src, operation = dst_of(call), src_of(call), call.operation
    source = NO_BUFFER if dst == NO_PEER else describe(call.arena, argument(call, operation.x), X)
    target = NO_BUFFER if src == NO_PEER else describe(call.arena, argument(call, operation.out), OUT)
    add_message(call, source, dst, target, src, OWN_TAG)


# Objects


@compiled
def bind_send_object(call: Call) -> None:
    dst, tag, flags = dst_of(call), tag_of(call, True), objects.message_flags(call)
    if dst != NO_PEER:
        add_message(
            call, objects.encode(call, argument(call, call.operation.x)), dst, NO_BUFFER, NO_PEER, tag
        ).flags = flags


@compiled
def _decode(call: Call) -> None:
    received = MessageStep(call.argument).received
    call.result = objects.decode(call, received.data, received.size)


@compiled
def bind_recv_object(call: Call) -> None:
    src, tag, flags = src_of(call), tag_of(call, False), objects.message_flags(call)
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
        free(step.found.address)


@compiled
def bind_probe(call: Call) -> None:
    src, tag, waits = src_of(call), tag_of(call, False), flag(argument(call, call.operation.wait), _WAIT)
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
    """Bind the notice that takes a refused message's place. The arguments are what `refusal_of` gives."""
    step, reason = (
        add_message(call, NO_BUFFER, _word(call, 0), NO_BUFFER, _word(call, 1), _word(call, 2)),
        call.args[4],
    )
    step.flags, step.text, step.text_bytes = _word(call, 3), py.bytes_start(reason), py.bytes_size(reason)


def refusal_of(call: Call, reason: str) -> tuple[int, int, int, int, bytes]:
    """Give a refused message's `dst`, `src` and tag, if they say which ranks are waiting for it; its flags;
    and the reason.
    """
    places = call.operation.dst, call.operation.src, call.operation.tag
    dst, src, given_tag = (call.args[place - 1].value if place else None for place in places)
    peers, tag = [NO_PEER, NO_PEER], 0
    for i, given in enumerate((dst, src)):
        with contextlib.suppress(TypeError, ValueError):
            tag = ANY_TAG if given_tag is ANY and dst is None else checked_tag(given_tag)
            rank = checked_peer(given, "", call.engine.size)
            peers[i] = NO_PEER if rank == call.engine.rank else rank
    flags = REFUSED | AWAITS * (not call.operation.pickle)
    return peers[0], peers[1], tag, flags, reason.encode(errors="replace")[:_REFUSAL_BYTES]


# A sendrecv of NumPy arrays, apart from the user's messages
SWAP = operation("swap", _bind_swap, MESSAGE, parameters=["x", "dst", "out", "src"])
REFUSAL = operation("refusal", _refusal, MESSAGE)
