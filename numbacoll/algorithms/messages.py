"""One round of send and receive.

Each end sends its peer one frame: what it offers, what it wants, and the offered bytes. A frame
that is not wanted is drained, so the stream stays in step whatever the two ends asked for.
"""

from typing import NamedTuple

from ..transport.fabric import MESSAGES
from ..transport.memory import Words
from ..transport.native import words as w
from ..transport.schedule import Builder, Span, Transfer

REFUSAL = -1  # offered and wanted by an end with a bad argument; no real signature is negative


class Half(NamedTuple):
    peer: int
    signature: int
    span: Span
    length: int


def converse(b: Builder, note: str, send: Half | None, receive: Half | None) -> dict[int, Words]:
    """Lay the round out, and give the header that will come from each peer."""
    nothing = Half(-1, 0, b.absolute(0), 0)
    sends, receives, replies = [], [], {}
    if receive:
        b.receiving([receive.span], receive.length)
    for peer in {half.peer for half in (send, receive) if half}:
        offer, want = (half if half and half.peer == peer else nothing for half in (send, receive))
        header, replies[peer] = b.block(w.MESSAGE_HEADER_BYTES), b.block(w.MESSAGE_HEADER_BYTES)
        header[w.OFFER], header[w.FRAME_LENGTH], header[w.WANT] = (
            offer.signature,
            offer.length,
            want.signature,
        )
        text = note.encode(errors="replace")[: w.MESSAGE_HEADER_BYTES - w.NOTE]
        header.array.view("u1")[w.NOTE : w.NOTE + len(text)] = memoryview(text)
        sends.append(Transfer(peer, offer.span, offer.length, header))
        receives.append(Transfer(peer, want.span, want.length, replies[peer], want.signature))
    b.exchange(sends, receives, MESSAGES)
    for half, field in ((send, w.WANT), (receive, w.OFFER)):
        if half:
            b.expect(replies[half.peer].address + field, half.signature)
    b.verdict()
    return replies


def note_of(header: Words) -> str:
    return header.array.tobytes()[w.NOTE :].rstrip(b"\0").decode(errors="replace")
