"""Reads a message's peers and tag, and makes room for one whose receive gave none."""

import enum
import operator
from typing import Any, NoReturn

from ...buffers.buffer import OPAQUE, Buffer, ElementType, element_of
from ...jit.functions import callback, compiled, constant, inline, text
from ...jit.intrinsics import address_of, on_stack
from ...p2p.blocking import NO_PEER
from ...p2p.descriptions import dtype_in
from ...p2p.protocol import ANY_SOURCE, ANY_TAG, MAX_TAG, NO_ELEMENT, OBJECT, Header, shape_in
from ...p2p.state import Request
from ...pyobjects import capi as py
from ...pyobjects.arena import adopt, element_at, raw_bytes
from ...pyobjects.results import new_array
from ...system import gil
from ..call import Call, argument, peer
from ..njit import abi


class Wildcard(enum.IntEnum):
    """It is an integer so that Numba takes it, and one that no mistake would give."""

    ANY = abi.ANY

    def __repr__(self) -> str:
        return "nc.ANY"


ANY = Wildcard.ANY
_ANY, _DST, _SRC = constant("ANY", ANY), text("dst"), text("src")


@callback
def checked_tag(value: Any) -> int:
    if value is ANY:
        raise ValueError("a send needs a tag of its own; only a receive takes nc.ANY")
    try:
        tag = operator.index(value)
    except TypeError:
        raise TypeError(f"tag must be an integer, not {type(value).__name__}") from None
    if not 0 <= tag <= MAX_TAG:
        raise ValueError(f"tag={tag} is out of range; tags are 0 to {MAX_TAG}, and nc.ANY receives any")
    return tag


@inline
def tag_of(call: Call, sends: bool) -> int:
    value = argument(call, call.operation.tag)
    if value == _ANY and not sends:
        return ANY_TAG
    tag = py.as_natural(value)
    return tag if 0 <= tag <= MAX_TAG else checked_tag(value)


@callback
def _not_to_any() -> NoReturn:
    raise ValueError("dst must be a rank; only src can be nc.ANY")


@inline
def dst_of(call: Call) -> int:
    value = argument(call, call.operation.dst)
    if value == _ANY:
        _not_to_any()
    return NO_PEER if value == py.NONE else peer(call, value, _DST)


@inline
def src_of(call: Call) -> int:
    value = argument(call, call.operation.src)
    return NO_PEER if value == py.NONE else ANY_SOURCE if value == _ANY else peer(call, value, _SRC)


@callback
def _opaque_element(header: Header) -> ElementType:
    return element_of(dtype_in(header))


@inline
def _make_array(request: Request, header: Header) -> None:
    element = _opaque_element(header) if header.element == OPAQUE else element_at(header.element)
    arena = Call(request.owner).arena
    request.buffer = new_array(arena, on_stack(Buffer), element, header.ndim, shape_in(header))
    request.signature = header.signature


@inline
def _make_bytes(request: Request, header: Header) -> None:
    arena = Call(request.owner).arena
    room = adopt(arena, py.new_bytearray(0, header.length))
    request.buffer = raw_bytes(arena, py.bytearray_start(room), header.length)
    request.buffer.given = room


@compiled
def _make(request: Request, header: Header) -> None:
    """Allocate a receive's target for the message that came.

    If none can be made, the two ends do not match.
    """
    if request.flags & OBJECT:
        if request.signature == header.signature:
            _make_bytes(request, header)
    elif header.element != NO_ELEMENT and not header.device:
        _make_array(request, header)


@compiled
def make_room(request: Request, header: Header) -> None:
    """Take the GIL, and allocate the target of a receive whose `owner` is its call."""
    gil.with_gil(address_of(_make), request.address, header.address)
