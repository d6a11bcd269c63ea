"""Puts requests and headers into words, for `probe`, for errors and for stalls."""

import ctypes
from typing import NamedTuple

from ..arrays import dtype_text, intake
from ..arrays.device import DeviceArray, kind_of
from ..buffers import views
from ..buffers.buffer import OPAQUE
from ..numerics import dtypes
from ..numerics.dtypes import DType
from .protocol import (
    ANY_SOURCE,
    ANY_TAG,
    BYTES,
    NO_ELEMENT,
    OBJECT,
    PICKLED,
    RECEIVES,
    REFUSED,
    Header,
    shape_and_text,
)
from .state import Request


class Envelope(NamedTuple):
    """The sender, tag, shape and dtype of a message. An object has neither shape nor dtype."""

    src: int
    tag: int
    shape: tuple[int, ...] | None
    dtype: DType | None


def _text_in(header: Header) -> str:
    return ctypes.string_at(shape_and_text(header)[1], header.text_bytes).decode(errors="replace")


def dtype_in(header: Header) -> DType:
    is_opaque = header.element == OPAQUE
    return dtype_text.decode(_text_in(header)) if is_opaque else dtypes.named(dtypes.NAMES[header.element])


def envelope_of(src: int, header: Header) -> Envelope:
    if header.element == NO_ELEMENT:
        return Envelope(src, header.tag, None, None)
    return Envelope(src, header.tag, shape_and_text(header)[0], dtype_in(header))


def _describe(flags: int, array: str, peer: int, tag: int) -> str:
    what = f"an object{' (pickle=True)' * bool(flags & PICKLED)}" if flags & OBJECT else array
    who = "any rank" if peer == ANY_SOURCE else f"rank {peer}"
    text = f"receives {what} from {who}" if flags & RECEIVES else f"sends {what} to {who}"
    return text + (" with any tag" if tag == ANY_TAG else f" with tag {tag}" * (tag > 0))


def text_of(request: Request) -> str:
    if request.flags & REFUSED:
        return ctypes.string_at(request.text, request.text_bytes).decode(errors="replace")
    if request.signature == BYTES:
        size = (
            f"{'up to ' * bool(request.flags & RECEIVES)}{request.buffer.size} bytes"
            if request.buffer
            else ""
        )
        return _describe(request.flags & RECEIVES, size or "an object", request.peer, request.tag)
    has_array = request.buffer and not request.flags & OBJECT
    array = views.text_of(request.buffer) if has_array else "a NumPy array"
    return _describe(request.flags, array, request.peer, request.tag)


def text_of_peers(header: Header, rank: int) -> str:
    """Describe the request in a header that has come to that rank."""
    if header.flags & REFUSED:
        return _text_in(header)
    if header.signature == BYTES:
        return _describe(header.flags & RECEIVES, f"{header.length} bytes", rank, header.tag)
    _, _, shape, dtype = envelope_of(0, header)
    array = "a NumPy array"
    if shape is not None and dtype is not None:
        array = intake.describe(DeviceArray(None, 0, shape, None, dtype, (kind_of(header.device), 0)))
    return _describe(header.flags, array, rank, header.tag)


def text_of_wait(requests: list[Request], awaits_any: bool) -> str:
    if requests[0].is_probe:
        return f"a probe for what it {_describe(RECEIVES, 'next', requests[0].peer, requests[0].tag)}"
    listing = (" or " if awaits_any else " and ").join(map(text_of, requests[:4]))
    return f"a call that {listing}{' or more' * (len(requests) > 4)}"
