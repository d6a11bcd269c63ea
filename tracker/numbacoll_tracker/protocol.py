"""Frames: length-prefixed, versioned msgpack maps, and the limits on them. No I/O."""

import struct
from collections.abc import Iterable
from typing import Any

import msgpack

MAGIC = b"NCOL"
VERSION = 2
HEADER = struct.Struct("!4sHI")

MAX_GREETING = 4 << 10  # a frame from a peer that has not proved itself yet
MAX_REQUEST = 2 << 20  # a frame to the tracker
MAX_FRAME = 32 << 20  # any other frame: the largest lists every rank of a world
RECORD_BYTES = 16 << 10  # of plain text in a TLS record, at most
MAX_WORLD = 65_536
MAX_NAME = 256  # job and host names, in characters

Message = dict[str, Any]


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


class Damaged(ProtocolError):
    """What came over an encrypted connection is not what the peer sent."""


class Refused(Exception):
    """A well-formed request was turned down; the text says why."""


def encode(message: Message) -> bytes:
    body = msgpack.packb(message, unicode_errors="backslashreplace")
    return HEADER.pack(MAGIC, VERSION, len(body)) + body


def body_size(header: bytes, limit: int) -> int:
    """Give the length that a header announces, or refuse it before any of the body is read."""
    magic, version, size = HEADER.unpack(header)
    if magic != MAGIC:
        raise ProtocolError("the peer does not speak the numbacoll protocol")
    if version != VERSION:
        raise ProtocolError(
            f"protocol version {version} cannot talk to protocol version {VERSION}; "
            "install the same numbacoll release everywhere"
        )
    if size > limit:
        raise ProtocolError(f"a frame of {size} bytes is past the limit of {limit}")
    return size


def decode(body: bytes) -> Message:
    try:
        # msgpack allocates a list as soon as it reads its length. Skipping over the body first
        # proves that every announced item is there, which bounds the memory by the frame's size.
        scout = msgpack.Unpacker(max_buffer_size=len(body) + 1)
        scout.feed(body)
        scout.skip()
        message = msgpack.unpackb(body)
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed frame ({type(error).__name__})") from error
    if not isinstance(message, dict):
        raise ProtocolError("a frame must hold a map")
    return message


class FrameReader:
    """Bytes in, messages out."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def is_empty(self) -> bool:
        return not self._buffer

    def next(self) -> Message | None:
        if len(self._buffer) < HEADER.size:
            return None
        end = HEADER.size + body_size(bytes(self._buffer[: HEADER.size]), self.limit)
        if len(self._buffer) < end:
            return None
        body = bytes(self._buffer[HEADER.size : end])
        del self._buffer[:end]
        return decode(body)


def field(message: Message, name: str, *kinds: type | None) -> Any:
    """Give one field of a message, of one of the given types exactly (`None` allows its absence)."""
    value = message.get(name)
    if (None if value is None else type(value)) not in kinds:
        raise ProtocolError(f"field {name!r} is missing or has the wrong type")
    return value


def accepted(reply: Message) -> Message:
    if "error" in reply:
        raise Refused(plain(str(reply["error"])))
    return reply


def plain(text: str) -> str:
    """Somebody else's text, made safe for a log line or a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks as `rank 3`, or `ranks 0-2, 5`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"
