"""The exchange step: any number of sends and receives, over rings and sockets, all progressing at once."""

import errno
import select
import socket
import sys

import numba

from ...kernels.cpu.machine import (
    atomic_add,
    atomic_load,
    external,
    peek,
    poke,
    relax,
    stack_words,
)
from ...numerics.elements import inlined
from . import words as w
from .engine import address_of
from .rings import advance_ring
from .strides import move
from .waiting import YIELD_NANOSECONDS, now, sched_yield, sleep_on

_SOCKET_STEP = 1 << 20  # for one system call, so that one direction does not starve the other
_MAX_POLLED = 32
_SEND_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))
_AGAIN, _INTERRUPTED = errno.EAGAIN, errno.EINTR
_READABLE, _WRITABLE = select.POLLIN, select.POLLOUT

_sendmsg, _recv, _poll = external("sendmsg"), external("recv"), external("poll", numba.int32)
_errno_address = external("__error" if sys.platform == "darwin" else "__errno_location")


@inlined
def _socket_result(count: int) -> int:
    """Bytes moved, 0 for none yet, or BROKEN."""
    if count > 0:
        return count
    error = peek(_errno_address(())) & 0xFFFFFFFF
    return 0 if count < 0 and (error == _AGAIN or error == _INTERRUPTED) else w.BROKEN  # noqa: SIM109


@inlined
def _advance(context: int, transfer: int) -> int:
    """Move what can be moved without waiting: the header first, then the payload."""
    done, header, header_bytes = (
        peek(transfer + w.PROGRESS),
        peek(transfer + w.HEADER),
        peek(transfer + w.HEADER_BYTES),
    )
    sends, link, capacity = peek(transfer + w.SENDS), peek(transfer + w.LINK), peek(transfer + w.CAPACITY)
    header_left, skip = max(header_bytes - done, 0), max(done - header_bytes, 0)
    left, wanted = peek(transfer + w.LENGTH) - skip, True
    if header_bytes and not sends:  # the frame says how long it is
        left = 0 if header_left else peek(header + w.FRAME_LENGTH) - skip
        wanted = peek(header + w.OFFER) == peek(transfer + w.WANTED) and left + skip == peek(
            transfer + w.LENGTH
        )

    if capacity:
        way = peek(transfer + w.WAY)
        count = advance_ring(context, transfer, header + done, header_left, skip, left, wanted)
        if peek(transfer + w.WAY) != way:
            return 1  # progress, though not of the payload
    else:
        descriptor = atomic_load(link)  # the control thread stores it once the socket is ready
        if descriptor < 0:
            return 0 if descriptor == w.LINK_PENDING else w.UNLINKED if descriptor == w.NO_LINK else w.BROKEN
        staged = peek(transfer + w.WALK) != 0 or not wanted
        flat = peek(context + w.STAGING) if staged else address_of(context, transfer) + skip
        size = min(left, w.STAGING_BYTES if staged else _SOCKET_STEP)
        if sends:
            if staged:
                move(context, transfer, skip, flat, size, 0)
            message = stack_words()  # a struct msghdr, then its two struct iovec
            for i, word in enumerate(
                (0, 0, message + 56, 2, 0, 0, 0, header + done, header_left, flat, size)
            ):
                poke(message + 8 * i, word)
            count = _socket_result(_sendmsg((descriptor, message, _SEND_FLAGS)))
        elif header_left:
            count = _socket_result(_recv((descriptor, header + done, header_left, 0)))
        else:
            count = _socket_result(_recv((descriptor, flat, size, 0)))
            if staged and wanted and count > 0:
                move(context, transfer, skip, flat, count, 1)

    if count > 0:
        done += count
        length = peek(header + w.FRAME_LENGTH) if header_bytes else peek(transfer + w.LENGTH)
        poke(transfer + w.PROGRESS, -1 if done >= header_bytes and done == header_bytes + length else done)
    return count


def exchange(context: int, first: int) -> int:
    """A step: the number of transfers, then the transfers."""
    transfers = range(first + 8, first + 8 + peek(first) * w.TRANSFER_BYTES, w.TRANSFER_BYTES)
    if not peek(context + w.EXCHANGING):
        poke(context + w.EXCHANGING, 1)
        for transfer in transfers:
            poke(transfer + w.PROGRESS, 0)
            poke(transfer + w.WAY, w.UNDECIDED)
    bell = peek(context + w.SEGMENT) + w.RANK_BELLS + peek(context + w.LOCAL_RANK) * w.LINE
    polled = stack_words()
    began = idle_since = idle_passes = passes = rung = 0
    drowsy = False
    while True:
        moved = rings = sockets = unpolled = 0
        for transfer in transfers:
            behind = peek(transfer + w.BEHIND)
            if peek(transfer + w.PROGRESS) < 0 or (behind and peek(transfer - behind + w.PROGRESS) >= 0):
                continue
            count = _advance(context, transfer)
            moved += max(count, 0)
            if peek(transfer + w.PROGRESS) < 0:
                continue
            poke(context + w.AWAITED, peek(transfer + w.PEER))
            if count < 0:
                moved = count
                break
            descriptor = peek(peek(transfer + w.LINK))
            if peek(transfer + w.CAPACITY):
                rings += 1
            elif descriptor < 0 or sockets == _MAX_POLLED:
                unpolled += 1
            else:  # a struct pollfd
                poke(
                    polled + 8 * sockets,
                    descriptor | (_WRITABLE if peek(transfer + w.SENDS) else _READABLE) << 32,
                )
                sockets += 1

        if drowsy:  # this pass was the last check before sleeping; see `sleep_on`
            if moved == 0:
                # No one call waits for both rings and sockets, so then nap, longer as the wait grows.
                waited = now() - idle_since
                nap = max(w.PAUSE_NANOSECONDS - waited, 0)
                if unpolled or (rings and sockets):
                    nap = min(nap, waited // 4)
                if sockets and (nap > 1_000_000 or not rings):
                    _poll((polled, sockets, nap // 1_000_000 + 1))
                elif rings:
                    sleep_on(bell, rung, nap)
                else:
                    _poll((polled, 0, 1))
            atomic_add(bell + w.SLEEPERS, -1)
            drowsy = False

        if moved < 0:
            return moved
        poke(context + w.MOVED, peek(context + w.MOVED) + moved)
        if rings + sockets + unpolled == 0:
            poke(context + w.EXCHANGING, 0)
            return w.DONE
        if moved:
            idle_passes = idle_since = 0
            passes += 1
            if passes % 32 == 0:  # so that Ctrl-C is heard in a long transfer too
                began = began or now()
                if now() - began > w.PAUSE_NANOSECONDS:
                    return w.PAUSED
        elif idle_passes < peek(context + w.SPINS) and not sockets:
            idle_passes += 1
            relax()
        else:
            moment = now()
            idle_since = idle_since or moment
            if moment - idle_since < YIELD_NANOSECONDS:
                sched_yield(())
            elif moment - idle_since < w.PAUSE_NANOSECONDS:
                rung, drowsy = atomic_load(bell + w.BELL), True
                atomic_add(bell + w.SLEEPERS, 1)
            else:
                return w.PAUSED
