"""isend, irecv and wait for compiled callers. A handle is a number, which is safe to drop or to use twice.

It is 0 for a message that was over at once, and then its `wait` does not come here.
"""

from typing import NoReturn

from ... import errors
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import address_of, atomic_load, call_c, copy_bytes, on_stack, zero_bytes
from ...jit.structs import Words
from ...p2p import blocking, peers
from ...p2p.blocking import NO_PEER
from ...p2p.requests import await_some
from ...p2p.state import MISMATCHED, RECEIVES, Request, Requests
from ...pyobjects.arena import Arena, allocate
from ...pyobjects.describe import OUT, X
from ...system.linux import free
from .. import posting
from ..call import IN_STEP, Call
from . import abi
from .abi import SCALAR, Arguments
from .binders import BAD, BUFFER_BYTES, MAX_SLOTS, Door, Slot, describe, peer_of, tag_of


@inline
def _give_back(door: Door, slot: Slot) -> None:
    slot.number, slot.next_free, door.free_slot = 0, door.free_slot, slot
    if slot.owner:
        call_c(door.release, slot.owner)


@compiled
def _reclaim(door: Door) -> None:
    """Those whose messages have succeeded. A wait for one of them then finds nothing left to do."""
    for i in range(door.slot_count):
        if door.slots[i].number and posting.has_succeeded(door.slots[i].request):
            _give_back(door, door.slots[i])


@compiled
def clear(door: Door) -> int:
    """At the close. It counts the messages that are unfinished, or whose mismatch nobody has heard of."""
    lost = 0
    for i in range(door.slot_count):
        slot = door.slots[i]
        if slot.number:
            lost += not posting.has_succeeded(slot.request)
            _give_back(door, slot)
        free(slot.address)
    door.slot_count = 0
    return lost


@callback
def _too_many() -> NoReturn:
    raise errors.Error(
        f"compiled code has {MAX_SLOTS} posted messages that are unfinished; wait for some first"
    )


@compiled
def _add_slot(door: Door, call: Call) -> None:
    """Where many are in use, look for finished ones first; at each doubling, so that it costs little."""
    count = door.slot_count
    if count >= 16 and not count & (count - 1):
        _reclaim(door)
    if not door.free_slot and count == MAX_SLOTS:
        call.stage = IN_STEP
        _too_many()
    if not door.free_slot:
        address_of(clear)  # the close must work with no descriptor to spare
        slot = door.slots[count] = door.free_slot = Slot(peers.allocate(Slot.BYTES + BUFFER_BYTES))
        slot.index, slot.number, slot.next_free, door.slot_count = count, 0, Slot(0), count + 1


@compiled
def post(door: Door, call: Call, given: Arguments) -> bool:
    """As a binder."""
    sends = given.method == abi.ISEND
    peer, tag = peer_of(call, given.rank if sends else given.src, not sends), tag_of(given.tag, not sends)
    if peer == BAD or tag == BAD or peer == NO_PEER:
        return peer == NO_PEER and tag != BAD
    if not door.free_slot:
        _add_slot(door, call)
    slot, arena, operand = door.free_slot, on_stack(Arena), given.x if sends else given.out
    arena.free, arena.end = slot.address + Slot.BYTES, slot.address + Slot.BYTES + BUFFER_BYTES
    buffer = call.subject = describe(door, arena, operand, X if sends else OUT)
    if not sends and not buffer.writeable:
        return False
    if sends and posting.send_at_once(call.shared, buffer, peer, tag):
        return True
    if operand.form >= SCALAR:
        buffer.data = allocate(arena, buffer.size)
        copy_bytes(buffer.data, operand.data, buffer.size)
    zero_bytes(slot.request.address, Request.BYTES)
    blocking.fill(slot.request, buffer, peer, tag, 0 if sends else RECEIVES)
    door.handles += 1
    door.free_slot, door.release, slot.owner = slot.next_free, given.runtime.release, operand.owner
    slot.number = Words(given.result.data)[0] = door.handles * MAX_SLOTS + slot.index
    if slot.owner:
        call_c(given.runtime.acquire, slot.owner)
    posting.post(call.shared, slot.request)
    return True


@compiled
def wait(door: Door, call: Call, given: Arguments) -> None:
    slot, requests = door.slots[given.rank & (MAX_SLOTS - 1)], on_stack(Requests, 1)
    if slot.number != given.rank:
        return
    if not atomic_load(slot.request.done):
        requests[0] = slot.request
        posting.add_wait(call, address_of(await_some), requests, 1)
        posting.attend(call)
    _give_back(door, slot)
    if slot.request.verdict == MISMATCHED:  # the slot still describes it
        blocking.disagree(call.engine, slot.request, Request(0))
