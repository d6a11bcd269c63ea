"""Binds send, recv and sendrecv. All three take `x, dst, out, src`."""

import contextlib
from typing import NoReturn

from .. import errors
from ..algorithms import messages, steps
from ..algorithms.messages import NO_PEER, MessageStep
from ..algorithms.steps import add_copy, add_step
from ..arrays.buffers import NO_BUFFER, Buffer, signature_of
from ..arrays.describe import OUT, X, describe, require_one_device, writeable
from ..jit import cpython as py
from ..jit.functions import callback, compiled, inline, text
from ..jit.intrinsics import address_of
from .binding import protected
from .call import MESSAGE, OUTSIDE, Call, checked_peer, method, peer

_DST, _SRC = text("dst"), text("src")


@callback
def _waits_for_itself(rank: int) -> NoReturn:
    raise ValueError(f"rank {rank} would wait for itself; use sendrecv with both dst and src as itself")


@callback
def _unlike_itself(call: Call, step: MessageStep) -> NoReturn:
    name = call.shared.owner.value.channel.node.name(step.dst)
    raise errors.MismatchError(f"{name} {messages.text_of(step)}", [step.dst])


@inline
def _add_message(call: Call, source: Buffer, dst: int, target: Buffer, src: int) -> MessageStep:
    run = address_of(messages.exchange)
    step = MessageStep(add_step(call, steps.MESSAGE, run, source, target, MessageStep.BYTES).address)
    step.dst, step.src = dst, src
    return step


@compiled
def _sendrecv(call: Call) -> None:
    args, me = call.args, call.engine.rank
    dst = NO_PEER if args[1] == py.NONE else peer(call, args[1], _DST)
    src = NO_PEER if args[3] == py.NONE else peer(call, args[3], _SRC)
    if (dst == me) != (src == me):
        _waits_for_itself(me)
    source = NO_BUFFER if dst == NO_PEER else describe(call.arena, args[0], X, only_moves=True)
    target = NO_BUFFER if src == NO_PEER else writeable(describe(call.arena, args[2], OUT, only_moves=True))
    call.subject, call.result = source if source else target, args[2]
    call.has_scalars = bool(source) and source.is_scalar
    if source and target:
        require_one_device(source, target)
        source = protected(call, source, target)
    if dst != me:
        _add_message(call, source, dst, target, src)
    elif signature_of(source) == signature_of(target):
        add_copy(call, target, source)
    else:
        _unlike_itself(call, _add_message(call, source, dst, target, src))


@compiled
def _refusal(call: Call) -> None:
    args = call.args
    _add_message(call, NO_BUFFER, py.as_word(args[0]), NO_BUFFER, py.as_word(args[1])).refusal = args[2]


def waiting_peers(call: Call) -> list[int]:
    """The `dst` and `src` of a call that turned out bad, if they are other ranks."""
    peers = [NO_PEER, NO_PEER]
    for i, given in enumerate((call.args[1].value, call.args[3].value)):
        with contextlib.suppress(TypeError, ValueError):
            rank = checked_peer(given, "", call.engine.size)
            peers[i] = NO_PEER if rank == call.engine.rank else rank
    return peers


SEND = method("send", _sendrecv, MESSAGE, OUTSIDE)
RECV = method("recv", _sendrecv, MESSAGE, OUTSIDE)
SENDRECV = method("sendrecv", _sendrecv, MESSAGE)
REFUSAL = method("refusal", _refusal, MESSAGE)  # takes `dst, src, text`
