"""The two slot arrays of a host, each with a slot for every rank, and the barrier that swaps them."""

from ...jit.functions import compiled, inline, preloaded
from ...jit.intrinsics import atomic_load, atomic_store
from ...jit.structs import LINE
from ..callbacks import poll_events
from ..progress import wait_until
from ..state import Transport
from .event_count import notify
from .layout import INLINE_BYTES, SLOT_BYTES, SLOT_STRIDE, Slot


@inline
def _slot(transport: Transport, slot_array: int, epoch: int, index: int) -> int:
    """Give a slot's address.

    Two ranks swap slots at each use of a slot array, so each writes the lines that it has read last. An
    exchange of 16 KiB took a fifth less time.
    """
    return slot_array + (index ^ (epoch >> 1 & transport.is_pair)) * SLOT_STRIDE


@inline
def _payload(slot: int, length: int) -> int:
    return slot + (Slot.BYTES if length <= INLINE_BYTES else LINE)


@inline
def outbox(transport: Transport, length: int = SLOT_BYTES) -> int:
    """Give the address at which to put that many bytes for the next host barrier to publish."""
    return _payload(_slot(transport, transport.next_slots, transport.epoch + 1, transport.index), length)


@inline
def inbox(transport: Transport, index: int, length: int = SLOT_BYTES) -> int:
    """Give the address of the bytes that a rank published at the last host barrier.

    They can be read until the next one.
    """
    return _payload(_slot(transport, transport.last_slots, transport.epoch, index), length)


@inline
def announced_length(transport: Transport, index: int) -> int:
    """Give the length that a rank passed to the last host barrier."""
    return Slot(_slot(transport, transport.last_slots, transport.epoch, index)).length


@inline
def local_rank(transport: Transport, index: int) -> int:
    return transport.members[transport.host_starts[transport.host] + index]


@preloaded
@compiled
def swap_slots(transport: Transport, signature: int, length: int = 0) -> bool:
    """Publish this rank's slot, wait for the host's other ranks, and say whether all have this signature.

    The slot arrays then swap. A rank writes a slot array again only after the next barrier, which every other
    rank enters only once it has finished reading that slot array.
    """
    epoch, slot_array = transport.epoch + 1, transport.next_slots
    mine = Slot(_slot(transport, slot_array, epoch, transport.index))
    mine.signature, mine.length = signature, length
    atomic_store(mine.epoch, epoch)  # releases the rest of the slot
    agreed, last = signature != 0, True
    for index in range(transport.local_size):
        slot = Slot(_slot(transport, slot_array, epoch, index))
        if index != transport.index:
            if atomic_load(slot.epoch) < epoch:  # acquires it
                last = False
                wait_until(transport, slot.epoch, epoch, local_rank(transport, index))
            agreed &= slot.signature == signature
    if last:  # the stores have one order, and whoever made the last of them saw all the others
        notify(transport.segment.event)
    transport.epoch, transport.progress = epoch, transport.progress + 1
    transport.next_slots, transport.last_slots = transport.last_slots, slot_array
    if epoch & 63 == 0:  # so that Ctrl-C is heard in a long call too
        poll_events(transport, transport.rank)
    return agreed
