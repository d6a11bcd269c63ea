"""Room for a message whose receive gave none. It is made once the envelope has come, in whatever call."""

from ..arrays.arena import adopt
from ..arrays.buffers import OPAQUE, Buffer, Element, element_at, element_of, raw_bytes
from ..arrays.results import new_array
from ..jit import cpython as py
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of, on_stack
from ..transport.mail.post import dtype_in
from ..transport.mail.state import NO_ELEMENT, OBJECT, Header, Request, shape_in
from .call import Call


@callback
def _opaque_element(header: Header) -> Element:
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


@compiled
def _make(request: Request, header: Header) -> None:
    """With none, the two ends do not match."""
    if request.traits & OBJECT:
        if request.signature == header.signature:
            _make_bytes(request, header)
    elif header.element != NO_ELEMENT and not header.device:
        _make_array(request, header)


@compiled
def make_room(request: Request, header: Header) -> None:
    """The request's `owner` is its call."""
    py.with_gil(address_of(_make), request.address, header.address)
