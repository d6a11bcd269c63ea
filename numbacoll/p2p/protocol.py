"""The records that pass over a message link. `docs/architecture.md` has the table of their states."""

from ..jit.functions import inline
from ..jit.structs import Int32, UInt8, UInt16, Words
from ..transport.link import Preamble

ANY_SOURCE = -2
ANY_TAG, OWN_TAG = -1, -2  # from the latter down, they are numbacoll's own, which the former does not match
MAX_TAG = 2**31 - 1

EAGER_BYTES = 64 << 10  # up to here, a payload may go with its envelope

# The kinds of record
ENVELOPE = 0  # a message, numbered from 0 on each link
CLEAR_TO_SEND = 1  # the receive that has taken that message
READY_TO_RECEIVE = 2  # the receive that will take it if the tags match; if the signatures do too, that is all
DATA = 3  # the payload of a message that has been cleared, and did not go with its envelope
CREDIT = 4  # what all messages that have been taken so far had cost
DEADLOCK_PROBE = 5  # a blocking request has waited a while, and that many records have passed either way
DEADLOCK_REPLY = 6  # the reply of a request that faces it. These two are not counted among the records.

# The flags of a request
AWAITS = 1  # a send that is not finished until it has been cleared
EAGER = 2  # its payload goes with its envelope
VIA_BACKEND = 4  # another library can move the payload, and does if the other request says so too
TWO_WAY = 8  # its call also has the opposite request, with the same peer
RECEIVES = 16
OBJECT = 32
PICKLED = 64
REFUSED = 128  # its argument was bad, and its text says why
BY_BYTES = 256  # a receive takes any message that fits into it; only the signature carries this one
BYTES = OBJECT | BY_BYTES  # the flags of such a request, and its signature


class Header(Preamble):
    """It opens each record. The rest of the shape follows it, then the text, and then any payload."""

    number: int
    tag: Int32
    text_bytes: Int32  # of an opaque dtype, or of a refusal
    kind: UInt8
    flags: UInt8
    element: UInt8  # NO_ELEMENT if the request has no array
    ndim: UInt8
    device: UInt16
    balance: UInt16
    first_length: int
    second_length: int


NO_ELEMENT = 255
_SHAPE = Header.BYTES - 16


@inline
def shape_in(header: Header) -> Words:
    return Words(header.address + _SHAPE)


@inline
def header_bytes(ndim: int, text_bytes: int) -> int:
    return _SHAPE + 8 * max(ndim, 2) + text_bytes


@inline
def record_bytes(header: Header) -> int:
    """Count the bytes of an envelope, with those of its payload if that comes along."""
    return header_bytes(header.ndim, header.text_bytes) + (header.length if header.flags & EAGER else 0)


@inline
def tags_match(wanted: int, tag: int) -> bool:
    return wanted == tag or (wanted == ANY_TAG and tag >= 0)


def shape_and_text(header: Header) -> tuple[tuple[int, ...], int]:
    """Give a header's shape, and the address of its text."""
    start = header.address + _SHAPE
    return tuple(Words(start).first(header.ndim)), start + 8 * max(header.ndim, 2)
