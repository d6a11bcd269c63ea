"""Binds isend, irecv and their forms for objects, and keeps the list of those that are posted.

Any thread may make these calls, and none of them waits for a started call. All of it needs the GIL.
"""

from typing import Any

from ...buffers.buffer import NO_BUFFER, Buffer
from ...jit.functions import callback, compiled, inline
from ...jit.intrinsics import address_of, atomic_load, call_at, unwind
from ...jit.structs import PyObject
from ...p2p.blocking import NO_PEER
from ...p2p.protocol import BYTES, OBJECT, RECEIVES, REFUSED
from ...p2p.requests import fill, send_at_once
from ...p2p.state import CANCELLED, MISMATCHED, Request
from ...pyobjects import capi as py
from ...pyobjects.arena import adopt, allocate
from ...pyobjects.describe import OUT, X, describe, writeable
from ...system import locks
from ..call import OPEN, OUTSIDE, REQUEST, Call, CommState, argument, is_foreign, operation
from . import objects
from .addressing import dst_of, make_room, src_of, tag_of

_CALL_BYTES = 4096  # about what a posted call holds besides its array


# GPU arrays, which go by way of the host


@callback
def stage(call: Call, buffer: Buffer, receives: bool) -> Any:
    return call.comm_state.router.value.stage(buffer, receives)


@callback
def buffer_of(staged: Any) -> Buffer:
    return staged.buffer


@callback
def _upload(staged: Any) -> None:
    staged.upload()


@compiled
def _unstage(call: Call) -> None:
    _upload(call.staged)


@compiled
def on_own_links(call: Call, buffer: Buffer, receives: bool) -> Buffer:
    """Give what stands for an array that a blocking call would hand to another library."""
    call.staged = adopt(call.arena, stage(call, buffer, receives))
    if call.staged == py.NONE:
        return buffer
    if receives:
        call.finish = address_of(_unstage)
    return buffer_of(call.staged)


# The binders


@inline
def add_request(call: Call, buffer: Buffer, peer: int, tag: int, flags: int) -> Request:
    if is_foreign(call, buffer) and not flags & OBJECT:
        buffer = on_own_links(call, buffer, flags & RECEIVES != 0)
    request = Request(allocate(call.arena, Request.BYTES))
    fill(request, buffer, peer, tag, flags)
    call.argument, call.first_buffer = request.address, buffer
    return request


@compiled
def bind_isend(call: Call) -> None:
    """Bind a send. A call on the stack only tries to send at once, and gives whether that was enough."""
    dst, tag = dst_of(call), tag_of(call, True)
    source = (
        NO_BUFFER
        if dst == NO_PEER
        else describe(call.arena, argument(call, call.operation.x), X, only_moves=True)
    )
    if source and call.is_on_heap:
        add_request(call, source, dst, tag, 0)
    elif not call.is_on_heap:
        call.stage, call.first_buffer = OPEN, source
        is_over = not source or (not is_foreign(call, source) and send_at_once(call.engine, source, dst, tag))
        call.result = py.TRUE if is_over else py.FALSE


@compiled
def bind_isend_object(call: Call) -> None:
    dst, tag, flags = dst_of(call), tag_of(call, True), objects.message_flags(call)
    if dst != NO_PEER:
        add_request(call, objects.encode(call, argument(call, call.operation.x)), dst, tag, flags)


@compiled
def bind_irecv(call: Call) -> None:
    """Bind a receive of an array or of an object. With no `out`, it makes room once its envelope has come."""
    src, tag, call.result = src_of(call), tag_of(call, False), argument(call, call.operation.out)
    flags = RECEIVES | (objects.message_flags(call) if call.operation.pickle else 0)
    if src != NO_PEER and call.result == py.NONE:
        request = add_request(call, NO_BUFFER, src, tag, flags)
        request.make_room, request.owner = address_of(make_room), call.address
    elif src != NO_PEER:
        add_request(call, writeable(describe(call.arena, call.result, OUT, only_moves=True)), src, tag, flags)


@compiled
def _bind_refusal(call: Call) -> None:
    """Take a bad message's place. For the array, it has the reason as bytes."""
    receives, reason = call.operation.src != 0, argument(call, call.operation.x)
    flags = REFUSED | (RECEIVES if receives else 0)
    request = add_request(
        call, NO_BUFFER, src_of(call) if receives else dst_of(call), tag_of(call, not receives), flags
    )
    request.text, request.text_bytes = py.bytes_start(reason), py.bytes_size(reason)


REFUSED_SEND = operation("a refused isend", _bind_refusal, REQUEST, OUTSIDE, ["x", "dst", "tag"])
REFUSED_RECEIVE = operation("a refused irecv", _bind_refusal, REQUEST, OUTSIDE, ["x", "src", "tag"])


# Results


@inline
def has_succeeded(request: Request) -> bool:
    return not request or (atomic_load(request.done) != 0 and request.match != MISMATCHED)


@inline
def deliver(call: Call) -> None:
    """Take a receive's payload to its GPU array, once, if it has come."""
    if call and call.finish and has_succeeded(Request(call.argument)):
        finish, call.finish = call.finish, 0
        if Request(call.argument).match != CANCELLED:
            call_at(finish, call)


@compiled
def deliver_arrived(call: Call) -> None:
    deliver(call)


@inline
def take_result(call: Call) -> None:
    """Set the result of a call that has succeeded, and let only its handle keep it."""
    request = Request(call.argument)
    if call.is_listed:
        forget(call)
    if not request or call.is_taken:
        return
    if request.match == CANCELLED:
        call.result = py.NONE
    elif request.make_room:
        buffer, is_encoded = request.buffer, request.flags & BYTES == OBJECT
        call.result = objects.decode(call, buffer.data, buffer.size) if is_encoded else buffer.given
    call.is_taken = True


# The list of posted calls, which keeps their arenas. No Python code runs while it is being changed.


@inline
def _lock(comm_state: CommState) -> None:
    if py.IS_FREE_THREADED:
        locks.acquire(comm_state.posted_lock)


@inline
def _unlock(comm_state: CommState) -> None:
    if py.IS_FREE_THREADED:
        locks.release(comm_state.posted_lock)


@inline
def remember(call: Call) -> None:
    comm_state, request = call.comm_state, Request(call.argument)
    address_of(forget)  # `close` must work with no descriptor to spare
    address_of(list_posted)
    py.incref(call.arena.held)
    call.weight = _CALL_BYTES + (request.buffer.size if request.buffer and not request.make_room else 0)
    _lock(comm_state)
    call.next, call.is_listed = comm_state.posted, True
    if comm_state.posted:
        comm_state.posted.previous = call
    comm_state.posted = call
    comm_state.posted_bytes += call.weight
    comm_state.posted_receives += request.flags & RECEIVES != 0
    _unlock(comm_state)


@compiled
def forget(call: Call) -> None:
    """Take a call whose request has finished off the list."""
    comm_state = call.comm_state
    _lock(comm_state)
    was_listed, call.is_listed = call.is_listed, False
    if was_listed:
        comm_state.posted_bytes -= call.weight
        comm_state.posted_receives -= Request(call.argument).flags & RECEIVES != 0
        if call.previous:
            call.previous.next = call.next
        else:
            comm_state.posted = call.next
        if call.next:
            call.next.previous = call.previous
    _unlock(comm_state)
    if was_listed:
        py.decref(call.arena.held)


@compiled
def list_posted(comm_state: CommState, found: PyObject) -> None:
    """Add what keeps each posted call alive to a Python list, the newest first."""
    _lock(comm_state)
    call = comm_state.posted
    while call and py.try_append(found, call.arena.held) == 0:
        call = call.next
    _unlock(comm_state)
    if call:
        unwind()
