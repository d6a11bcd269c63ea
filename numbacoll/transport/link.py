"""A link carries one rank's bytes to another in order. Its kind is a table of functions.

None of those functions waits, and none needs the GIL. `shm/rings.py`, `tcp/link.py` and `simulated.py` each
fill in one table.
"""

from typing import TYPE_CHECKING

from ..buffers.buffer import Buffer
from ..jit.functions import Function, inline
from ..jit.lists import ListItem
from ..jit.structs import Atomic, Inline, Struct

if TYPE_CHECKING:
    from .state import Transport, Waiter

COLLECTIVES, MESSAGES = PURPOSES = range(2)  # each pair of ranks has a link each way for either purpose
LINK_BYTES = 192  # for a `Link`, with the fields that its kind adds


class LinkKind(Struct):
    open: Function[["Transport", "Link"], None]  # completes a link that has its own fields, on first use
    send: Function[["Transport", "Transfer"], int]  # moves some bytes, and gives 0 only if none could
    receive: Function[["Transport", "Transfer"], int]
    watch: Function[["Waiter", "Transfer"], None]  # tells a waiter what to sleep on for that transfer
    has_caller: Function[["Transport", int], bool]  # tells whether that peer may have sent messages
    detach: Function[["Link"], None]  # lets go of the caller's memory, once its transfer is given up
    in_place: bool  # its bytes can be written and read where they lie; see `shm/rings.py`


class Link(Struct):
    """One direction between this rank and a peer. Only one thread at a time uses it."""

    kind: LinkKind  # null until it is first used
    peer: int
    purpose: int
    sends: bool
    posted: int  # transfers, which move in the order of their posting
    finished: int


class Preamble(Struct):
    """It goes ahead of a payload where the receiver must learn something first."""

    signature: int
    length: int
    source_address: int  # the payload's, if the receiver is to read it there; with the bits below


TIMED = 1 << 62  # the receiver is to report how long its copy took
EVICT = 1 << 61  # it is to take the lines that it reads out of the sender's cache
ADDRESS = EVICT - 1


class Batch(Struct):
    """Transfers that are waited for together."""

    posted: int
    finished: Inline[Atomic]


class Transfer(ListItem):
    """A preamble and a payload, either of which may be empty, on their way over a link."""

    link: Link
    batch: Batch
    ticket: int  # its place among the link's transfers
    preamble: Preamble
    preamble_end: int  # more may go ahead than a `Preamble`
    preamble_left: int
    buffer: Buffer
    offset: int  # with no buffer, an address; and if that is 0, what arrives is dropped
    left: int
    is_new: bool  # its link has not seen it yet
    is_urgent: bool  # it must finish without the receiver's help
    is_busy: bool  # its sender has copies of its own to make meanwhile
    non_temporal: bool  # this end writes past the cache
    has_ended: bool  # its connection has, if that is for messages; only a call that needs the peer then fails

    # For the link's own use
    step: int
    own_preamble: Inline[Preamble]


@inline
def lead_with(transfer: Transfer, preamble: Preamble, size: int = Preamble.BYTES) -> None:
    transfer.preamble, transfer.preamble_end, transfer.preamble_left = preamble, preamble.address + size, size


@inline
def is_finished(transfer: Transfer) -> bool:
    return not transfer.left and not transfer.preamble_left


@inline
def count_off(transfer: Transfer, count: int) -> None:
    """Note that so many of a transfer's bytes have moved, those of the preamble first."""
    ahead = min(count, transfer.preamble_left)
    assert 0 <= count - ahead <= transfer.left
    transfer.preamble_left -= ahead
    transfer.left -= count - ahead
    if transfer.buffer or transfer.offset:
        transfer.offset += count - ahead
