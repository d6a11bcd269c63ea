"""Moving a transfer on through a socket."""

import select

from ...buffers.copies import address_in, read, write
from ...jit.functions import compiled, inline
from ...jit.intrinsics import atomic_load, on_stack
from ...system.linux import NO_SIGPIPE, IoVectors, SocketMessage, last_error, recv, sendmsg, should_retry
from .. import callbacks
from ..link import LOST, MESSAGES, UNOPENED, Transfer
from ..state import PADDING_BYTES, STAGING_BYTES, Transport

_SOCKET_STEP = 1 << 20  # for one system call, so that one direction does not starve the other
_PADDED_BYTES = 128 << 10
_READABLE, _WRITABLE = select.POLLIN, select.POLLOUT


@inline
def pad(transport: Transport, transfer: Transfer) -> None:
    """At both ends of a transfer with no frame: a long one has half a page of zeros ahead.

    Linux puts what is sent at the start of a page, and a large NumPy array `is_just_past` one. Over loopback
    on Zen 3, that doubled the time of an allreduce.
    """
    if transfer.left >= _PADDED_BYTES:
        transfer.frame_end, transfer.frame_left = transport.padding + PADDING_BYTES, PADDING_BYTES


@inline
def _send(transport: Transport, transfer: Transfer, descriptor: int) -> int:
    message, vectors = on_stack(SocketMessage), on_stack(IoVectors, 2)
    vectors[0].start = transfer.frame_end - transfer.frame_left
    vectors[0].length = transfer.frame_left
    vectors[1].start = address_in(transfer.buffer, transfer.offset)
    vectors[1].length = min(transfer.left, _SOCKET_STEP)
    if transfer.left and not vectors[1].start:
        vectors[1].start, vectors[1].length = transport.staging, min(transfer.left, STAGING_BYTES)
        read(transfer.buffer, transfer.offset, transport.staging, vectors[1].length)
    message.vectors, message.vector_count = vectors, 2
    return sendmsg(descriptor, message, NO_SIGPIPE)


@inline
def _receive(transport: Transport, transfer: Transfer, descriptor: int) -> int:
    if transfer.frame_left:
        return recv(descriptor, transfer.frame_end - transfer.frame_left, transfer.frame_left, 0)
    target = address_in(transfer.buffer, transfer.offset)
    if target:
        return recv(descriptor, target, min(transfer.left, _SOCKET_STEP), 0)
    count = recv(descriptor, transport.staging, min(transfer.left, STAGING_BYTES), 0)
    if count > 0 and transfer.buffer:
        write(transfer.buffer, transfer.offset, transport.staging, count)
    return count


@inline
def _end(transport: Transport, transfer: Transfer, error: int) -> None:
    if transfer.purpose != MESSAGES:
        callbacks.broken(transport, transfer.peer, error)
    callbacks.check_shortage(transport, error)
    transfer.has_ended = True


@inline
def note_wait(transport: Transport, transfer: Transfer) -> None:
    state = atomic_load(transfer.link.socket)
    if state > UNOPENED and not transfer.has_ended:
        entry = transport.polls[transport.poll_count]
        entry.descriptor, entry.events = state - 1, _WRITABLE if transfer.sends else _READABLE
        transport.poll_count += 1
    elif not transfer.has_ended:
        transport.must_poll = True


@compiled
def advance(transport: Transport, transfer: Transfer) -> int:
    """Move what can be moved without waiting, and give the count of bytes."""
    state = atomic_load(transfer.link.socket)  # the control thread stores it once the socket is ready
    if state == UNOPENED:
        callbacks.connect(transport, transfer.purpose, transfer.peer)
    elif state == LOST:
        _end(transport, transfer, 0)
    if state <= UNOPENED:
        return 0
    count = (
        _send(transport, transfer, state - 1) if transfer.sends else _receive(transport, transfer, state - 1)
    )
    if count == 0 or (count < 0 and not should_retry()):
        _end(transport, transfer, last_error() if count else 0)
    if count <= 0:
        return 0
    framed = min(count, transfer.frame_left)
    transfer.frame_left -= framed
    transfer.left -= count - framed
    if transfer.buffer or transfer.offset:
        transfer.offset += count - framed
    return count
