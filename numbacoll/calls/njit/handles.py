"""isend, irecv and wait for compiled callers. A handle is a number, which is safe to drop or to use twice.

It is 0 for a message that was over at once, and then its `wait` does not come here.
"""

from typing import NoReturn

from ... import errors
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import address_of, atomic_load, call_c, copy_bytes, on_stack, zero_bytes
from ...jit.structs import Words
from ...p2p import blocking, requests
from ...p2p.blocking import NO_PEER
from ...p2p.protocol import RECEIVES
from ...p2p.requests import await_some, fill, send_at_once
from ...p2p.state import MISMATCHED, Request, Requests
from ...p2p.state import allocate as allocate_memory
from ...pyobjects.arena import Arena, allocate
from ...pyobjects.describe import OUT, X
from ...system.linux import free
from ..bind import posted
from ..call import IN_STEP, Call
from ..handles import add_wait
from ..transaction import run_phases
from . import abi
from .abi import SCALAR, Arguments
from .binders import BAD, describe, peer_of, tag_of
from .state import BUFFER_BYTES, MAX_SLOTS, Context, PostedMessage


@inline
def _give_back(context: Context, slot: PostedMessage) -> None:
    slot.number, slot.next_free, context.free_slot = 0, context.free_slot, slot
    if slot.owner:
        call_c(context.release, slot.owner)


@compiled
def _reclaim(context: Context) -> None:
    """Free the slots whose messages have succeeded. A wait for one of them then finds nothing left to do."""
    for i in range(context.slot_count):
        if context.slots[i].number and posted.has_succeeded(context.slots[i].request):
            _give_back(context, context.slots[i])


@compiled
def clear(context: Context) -> int:
    """Free all slots at the close, and count the messages that are unfinished, or whose mismatch nobody has
    heard of.
    """
    lost = 0
    for i in range(context.slot_count):
        slot = context.slots[i]
        if slot.number:
            lost += not posted.has_succeeded(slot.request)
            _give_back(context, slot)
        free(slot.address)
    context.slot_count = 0
    return lost


@callback
def _too_many() -> NoReturn:
    raise errors.Error(
        f"compiled code has {MAX_SLOTS} posted messages that are unfinished; wait for some first"
    )


@compiled
def _add_slot(context: Context, call: Call) -> None:
    """Give a call a slot.

    Where many are in use, look for finished ones first; at each doubling, so that it costs little.
    """
    count = context.slot_count
    if count >= 16 and not count & (count - 1):
        _reclaim(context)
    if not context.free_slot and count == MAX_SLOTS:
        call.stage = IN_STEP
        _too_many()
    if not context.free_slot:
        address_of(clear)  # the close must work with no descriptor to spare
        slot = context.slots[count] = context.free_slot = PostedMessage(
            allocate_memory(PostedMessage.BYTES + BUFFER_BYTES)
        )
        slot.index, slot.number, slot.next_free, context.slot_count = count, 0, PostedMessage(0), count + 1


@compiled
def post(context: Context, call: Call, given: Arguments) -> bool:
    """Bind an isend or irecv, and post it."""
    sends = given.method == abi.ISEND
    peer, tag = peer_of(call, given.rank if sends else given.src, not sends), tag_of(given.tag, not sends)
    if peer == BAD or tag == BAD or peer == NO_PEER:
        return peer == NO_PEER and tag != BAD
    if not context.free_slot:
        _add_slot(context, call)
    slot, arena, operand = context.free_slot, on_stack(Arena), given.x if sends else given.out
    arena.free, arena.end = (
        slot.address + PostedMessage.BYTES,
        slot.address + PostedMessage.BYTES + BUFFER_BYTES,
    )
    buffer = call.first_buffer = describe(context, arena, operand, X if sends else OUT)
    if not sends and not buffer.writeable:
        return False
    if sends and send_at_once(call.engine, buffer, peer, tag):
        return True
    if operand.form >= SCALAR:
        buffer.data = allocate(arena, buffer.size)
        copy_bytes(buffer.data, operand.data, buffer.size)
    zero_bytes(slot.request.address, Request.BYTES)
    fill(slot.request, buffer, peer, tag, 0 if sends else RECEIVES)
    context.handles += 1
    context.free_slot, context.release, slot.owner = slot.next_free, given.runtime.release, operand.owner
    slot.number = Words(given.result.data)[0] = context.handles * MAX_SLOTS + slot.index
    if slot.owner:
        call_c(given.runtime.acquire, slot.owner)
    requests.post(call.engine, slot.request)
    return True


@compiled
def wait(context: Context, call: Call, given: Arguments) -> None:
    slot, awaited = context.slots[given.rank & (MAX_SLOTS - 1)], on_stack(Requests, 1)
    if slot.number != given.rank:
        return
    if not atomic_load(slot.request.done):
        awaited[0] = slot.request
        add_wait(call, address_of(await_some), awaited, 1)
        run_phases(call)
    _give_back(context, slot)
    if slot.request.match == MISMATCHED:  # the slot still describes it
        blocking.disagree(call.waiter, slot.request, Request(0))
