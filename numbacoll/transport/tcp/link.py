"""The link between hosts: a stream of chunks on a TCP socket, which a world's communicators share.

A chunk's header has its length, and the context by which the receiver knows the communicator. A reader that
meets another communicator's chunk holds it for that one. Whichever thread has a socket's lock finishes the
chunk that is being written, so a communicator that fails or closes never blocks the others.
"""

import errno
import select

from ...buffers.copies import address_in, read, write
from ...jit import lists
from ...jit.functions import Function, callback, code_of, compiled, inline
from ...jit.intrinsics import address_of, atomic_load, call_at, copy_bytes, fails, on_stack, unwind
from ...jit.lists import LinkedList, ListItem
from ...jit.structs import Array, Atomic, Inline, Int32, Struct
from ...system import locks
from ...system.linux import (
    NO_SIGPIPE,
    IoVector,
    IoVectors,
    SocketMessage,
    free,
    last_error,
    prefer_bbr,
    realloc,
    recv,
    sendmsg,
    should_retry,
)
from .. import callbacks
from ..link import LINK_BYTES, MESSAGES, Link, LinkKind, Transfer, count_off
from ..state import MAX_POLLS, STAGING_BYTES, Transport, Waiter

UNOPENED, CONNECTING, LOST = 0, -1, -2
_CHUNK_BYTES = 1 << 20  # of payload, so that one direction does not starve the other
_PREAMBLE_BYTES = 64 << 10  # in one chunk
_AHEAD_BYTES = 16 << 10  # read along with a header, so that a small transfer takes one system call
_JOINED_BYTES = 15 << 10  # of payload, which is copied to share an encrypted record with its header
_BURST_BYTES = 32 << 10  # a transfer that is longer takes an idle connection several round trips
BUFFER_BYTES = _AHEAD_BYTES + _PREAMBLE_BYTES + _CHUNK_BYTES + 64
_READABLE, _WRITABLE = select.POLLIN, select.POLLOUT
_CLOSED = -(1 << 16)  # as a result, beside the negative of an `errno`


class _ChunkHeader(Struct):
    context: Int32
    length: Int32
    unused: int  # the kernel copies faster if the payload keeps NumPy's alignment of 16 bytes


class _Held(ListItem):
    """Bytes that were read on behalf of another communicator. They follow this struct."""

    context: int
    start: int
    left: int


class Layer(Struct):
    """What stands between a socket and the kernel's calls, and gives their results. `records.py` has one."""

    send: Function[["Layer", int, IoVectors], int]  # from two vectors
    receive: Function[["Layer", int, int, int], int]
    received: int  # plain bytes in all
    needs_input: bool  # it has given all that it has


class Socket(Struct):
    state: Inline[Atomic]  # one of those above, or else its descriptor plus 1
    layer: Layer  # null for plain text
    buffer: int  # BUFFER_BYTES: for reading ahead, and then for the chunk that is being written

    send_lock: Inline[Atomic]
    awaits_bulk: bool  # it is to take BBR then
    head: Inline[IoVector]  # what is left of that chunk: in the buffer,
    body: Inline[IoVector]  # and in the caller's memory
    queued: int  # bytes of all chunks so far
    sent: int
    send_result: int  # a count of bytes, or if negative, why the connection has ended

    receive_lock: Inline[Atomic]
    ahead: Inline[IoVector]
    chunk_context: int
    chunk_left: int
    held: Inline[LinkedList]
    receive_result: int


Sockets = Array[Inline[Socket]]  # by rank in the world, and then by purpose


class Stream(Link):
    socket: Socket
    context: int  # the receiver's
    chunk_end: int  # the socket's `queued` after this stream's last chunk
    uncounted: int  # the bytes of that chunk, until they have been counted off its transfer


assert Stream.BYTES <= LINK_BYTES


@inline
def _socket_for(transport: Transport, peer: int, purpose: int) -> Socket:
    return Sockets(transport.remote_state)[2 * transport.world_ranks[peer] + purpose]


@compiled
def _open(transport: Transport, link: Link) -> None:
    stream = Stream(link.address)
    stream.socket = _socket_for(transport, link.peer, link.purpose)
    stream.context = transport.contexts[link.peer if link.sends else transport.rank]


@compiled
def _has_caller(transport: Transport, peer: int) -> bool:
    return atomic_load(_socket_for(transport, peer, MESSAGES).state) > UNOPENED


@compiled
def _watch(waiter: Waiter, transfer: Transfer) -> None:
    link = Stream(transfer.link.address)
    state, lock = (
        atomic_load(link.socket.state),
        link.socket.send_lock if link.sends else link.socket.receive_lock,
    )
    if transfer.has_ended:
        return
    if state > UNOPENED and waiter.polls and waiter.socket_count < MAX_POLLS:
        entry = waiter.polls[waiter.socket_count]
        entry.descriptor, entry.events = state - 1, _WRITABLE if link.sends else _READABLE
    waiter.socket_count += state > UNOPENED
    waiter.must_poll |= state <= UNOPENED or atomic_load(lock) != 0


@inline
def result_of(count: int) -> int:
    """Give a socket's result for what a system call has returned."""
    return count if count > 0 else _CLOSED if count == 0 else 0 if should_retry() else -last_error()


@inline
def _give(socket: Socket) -> int:
    descriptor, message = socket.state.value - 1, on_stack(SocketMessage)
    if socket.layer:
        return call_at(code_of(socket.layer.send), socket.layer, descriptor, socket.head.address)
    message.vectors, message.vector_count = IoVectors(socket.head.address), 2
    return result_of(sendmsg(descriptor, message, NO_SIGPIPE))


@inline
def _take(socket: Socket, target: int, most: int) -> int:
    if socket.layer:
        return call_at(code_of(socket.layer.receive), socket.layer, socket.state.value - 1, target, most)
    return result_of(recv(socket.state.value - 1, target, most, 0))


# Sending


@inline
def _queue_chunk(stream: Stream, transfer: Transfer) -> None:
    socket, leading = stream.socket, min(transfer.preamble_left, _PREAMBLE_BYTES)
    header, payload = _ChunkHeader(socket.buffer + _AHEAD_BYTES), address_in(transfer.buffer, transfer.offset)
    if socket.layer and transfer.left <= _JOINED_BYTES:
        payload = 0
    length = (
        min(transfer.left, _CHUNK_BYTES if payload else STAGING_BYTES)
        if leading == transfer.preamble_left
        else 0
    )
    header.context, header.length, size = stream.context, leading + length, _ChunkHeader.BYTES + leading
    copy_bytes(header.address + _ChunkHeader.BYTES, transfer.preamble_end - transfer.preamble_left, leading)
    if length and not payload:
        read(transfer.buffer, transfer.offset, header.address + size, length)
    socket.head.start, socket.head.length = header.address, size if payload else size + length
    socket.body.start, socket.body.length = payload, length if payload else 0
    socket.queued += size + length
    stream.chunk_end, stream.uncounted = socket.queued, leading + length


@inline
def _take_bbr_for_bulk(transport: Transport, socket: Socket, transfer: Transfer) -> None:
    """Switch to BBR, which keeps its rate when packets are lost, once there is more than the check carries.

    Until it has seen a path full, it paces a burst over much of a round trip, which would delay small calls.
    """
    if transfer.left > _BURST_BYTES or (transfer.link.purpose != MESSAGES and transport.checked):
        socket.awaits_bulk = False
        prefer_bbr(socket.state.value - 1)


@inline
def _skip(vector: IoVector, count: int) -> None:
    vector.start += count
    vector.length -= count


@compiled
def _write_some(transport: Transport, transfer: Transfer) -> None:
    stream = Stream(transfer.link.address)
    socket, result = stream.socket, 0
    if not stream.uncounted and socket.sent == socket.queued:
        if socket.awaits_bulk:
            _take_bbr_for_bulk(transport, socket, transfer)
        _queue_chunk(stream, transfer)
    if socket.sent < socket.queued:
        result = _give(socket)
    if result > 0:
        socket.sent += result
        _skip(socket.body, max(result - socket.head.length, 0))
        _skip(socket.head, min(result, socket.head.length))
    if stream.uncounted and socket.sent >= stream.chunk_end:
        count_off(transfer, stream.uncounted)
        stream.uncounted, result = 0, max(result, 1)
    socket.send_result = result


@compiled
def _detach(link: Link) -> None:
    socket = Stream(link.address).socket
    locks.acquire(socket.send_lock)
    if socket.sent < Stream(link.address).chunk_end:
        copy_bytes(socket.head.start + socket.head.length, socket.body.start, socket.body.length)
        socket.head.length, socket.body.length = socket.head.length + socket.body.length, 0
    locks.release(socket.send_lock)


# Receiving


@inline
def _wanted(transfer: Transfer) -> int:
    return transfer.preamble_left if transfer.preamble_left else transfer.left


@compiled
def _deliver(transfer: Transfer, start: int, most: int) -> int:
    """Give a transfer what it wants of those bytes, and count them."""
    count = min(_wanted(transfer), most)
    if transfer.preamble_left:
        copy_bytes(transfer.preamble_end - transfer.preamble_left, start, count)
    elif transfer.buffer or transfer.offset:
        write(transfer.buffer, transfer.offset, start, count)
    count_off(transfer, count)
    return count


@inline
def _take_held(stream: Stream, transfer: Transfer) -> int:
    held = _Held(stream.socket.held.first.address)
    while held and held.context != stream.context:
        held = _Held(held.next.address)
    if not held:
        return 0
    count = _deliver(transfer, held.start, held.left)
    held.start, held.left = held.start + count, held.left - count
    if not held.left:
        lists.remove(stream.socket.held, held)
        free(held.address)
    return count


@inline
def _read_header(socket: Socket) -> int:
    """Begin the next chunk. The result is positive once that has worked."""
    while socket.ahead.length < _ChunkHeader.BYTES:
        known = socket.ahead.length
        copy_bytes(socket.buffer, socket.ahead.start, known)
        socket.ahead.start = socket.buffer
        result = _take(socket, socket.buffer + known, _AHEAD_BYTES - known)
        if result <= 0:
            return result
        socket.ahead.length += result
    header = _ChunkHeader(socket.ahead.start)
    if header.length <= 0:
        return -errno.EPROTO
    socket.chunk_context, socket.chunk_left = header.context, header.length
    _skip(socket.ahead, _ChunkHeader.BYTES)
    return 1


@inline
def _read_chunk(socket: Socket, target: int, most: int) -> int:
    """Take some of the present chunk's bytes to an address, and give the result."""
    count = min(most, socket.chunk_left)
    if socket.ahead.length:
        count = min(count, socket.ahead.length)
        copy_bytes(target, socket.ahead.start, count)
        _skip(socket.ahead, count)
    else:
        count = _take(socket, target, count)
    socket.chunk_left -= max(count, 0)
    return count


@inline
def _hold(socket: Socket) -> int:
    most = min(socket.chunk_left, socket.ahead.length if socket.ahead.length else STAGING_BYTES)
    held = _Held(realloc(0, _Held.BYTES + most))
    if not held:
        return -errno.ENOMEM
    result = _read_chunk(socket, held.address + _Held.BYTES, most)
    if result <= 0:
        free(held.address)
        return result
    held = _Held(realloc(held.address, _Held.BYTES + result))  # shrinking cannot fail
    held.context, held.start, held.left = socket.chunk_context, held.address + _Held.BYTES, result
    lists.append(socket.held, held)
    return result


@inline
def _read_own(transport: Transport, socket: Socket, transfer: Transfer) -> int:
    has_preamble = transfer.preamble_left != 0
    target = (
        transfer.preamble_end - transfer.preamble_left
        if has_preamble
        else address_in(transfer.buffer, transfer.offset)
    )
    staging = transport.staging + transfer.link.purpose * STAGING_BYTES
    most = _wanted(transfer) if target else min(transfer.left, STAGING_BYTES)
    result = _read_chunk(socket, target if target else staging, most)
    if result > 0 and target:
        count_off(transfer, result)
    elif result > 0:
        _deliver(transfer, staging, result)
    return result


@compiled
def _read_some(transport: Transport, transfer: Transfer) -> None:
    stream = Stream(transfer.link.address)
    socket, result = stream.socket, _take_held(stream, transfer)
    if not result:
        result = 1 if socket.chunk_left else _read_header(socket)
        if result > 0:
            is_own, was_ahead = socket.chunk_context == stream.context, socket.ahead.length != 0
            result = _read_own(transport, socket, transfer) if is_own else _hold(socket)
            # A pass takes a whole chunk, as it gives one. Otherwise the sockets fill, and outgrow the cache.
            if is_own and was_ahead and socket.chunk_left and transfer.left and not transfer.preamble_left:
                result += max(_read_own(transport, socket, transfer), 0)
    socket.receive_result = result


@callback
def _is_open(transport: Transport, context: int) -> bool:
    return transport.owner.value.channel.node.server.is_open(context)


@compiled
def drop_held(transport: Transport, socket: Socket) -> None:
    """Free what is held for communicators that have closed. The caller has the `receive_lock`."""
    held = _Held(socket.held.first.address)
    while held:
        after = _Held(held.next.address)
        if not _is_open(transport, held.context):
            lists.remove(socket.held, held)
            free(held.address)
        held = after


# Either direction


@callback
def _connect(transport: Transport, peer: int, purpose: int) -> None:
    transport.owner.value.fabric.connector.open(transport.world_ranks[peer], purpose)


@inline
def _end(transport: Transport, transfer: Transfer, error: int) -> None:
    if transfer.link.purpose != MESSAGES or error == errno.EBADMSG:
        callbacks.broken(transport, transfer.link.peer, error)
    callbacks.check_shortage(transport, error)
    transfer.has_ended = True


@compiled
def _advance(transport: Transport, transfer: Transfer) -> int:
    link = Stream(transfer.link.address)
    socket, state = link.socket, atomic_load(link.socket.state)  # which acquires the socket's buffer
    if state == UNOPENED:
        _connect(transport, link.peer, link.purpose)
    elif state == LOST:
        _end(transport, transfer, 0)
    body = address_of(_write_some) if link.sends else address_of(_read_some)
    lock = socket.send_lock if link.sends else socket.receive_lock
    if state <= UNOPENED or not locks.try_acquire(lock):
        return 0
    raised = fails(body, transport, transfer)
    result = socket.send_result if link.sends else socket.receive_result
    locks.release(lock)
    if raised:
        unwind()
    if result < 0:
        _end(transport, transfer, 0 if result == _CLOSED else -result)
    return max(result, 0)


KIND = LinkKind.new()
KIND.open, KIND.send, KIND.receive = _open.pointer, _advance.pointer, _advance.pointer
KIND.watch, KIND.has_caller, KIND.detach = _watch.pointer, _has_caller.pointer, _detach.pointer
