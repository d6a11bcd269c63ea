"""The C library and the kernel, as compiled code calls them."""

import errno
import mmap
import platform
import sys
import time

from .functions import external, inline
from .intrinsics import on_stack
from .structs import Array, Atomic, Inline, Int32, Struct, UInt16, Words

_SYS_FUTEX = {"x86_64": 202, "ppc64le": 221, "s390x": 238}.get(platform.machine(), 98)
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_CLOCK = time.CLOCK_MONOTONIC
_AGAIN, _INTERRUPTED = errno.EAGAIN, errno.EINTR
_PAGEMAP_SCAN, _PAGE_IS_HUGE, _PAGE = 0xC0606610, 1 << 6, mmap.PAGESIZE
SECOND = 1_000_000_000


class Timespec(Struct):
    seconds: int
    nanoseconds: int


class IoVector(Struct):
    start: int
    length: int


IoVectors = Array[Inline[IoVector]]


class SocketMessage(Struct):
    name: int
    name_length: int
    vectors: IoVectors
    vector_count: int
    control: int
    control_length: int
    flags: int


class PollEntry(Struct):
    descriptor: Int32
    events: UInt16
    happened: UInt16


class _PageScan(Struct):
    size: int
    flags: int
    start: int
    end: int
    walk_end: int
    regions: Words
    region_count: int
    most_pages: int
    inverted: int
    required: int
    any_of: int
    reported: int


@external("ioctl")
def _ioctl(descriptor: Int32, request: int, argument: int) -> Int32: ...


@external("clock_gettime")
def _clock_gettime(clock: Int32, moment: Timespec) -> Int32: ...


@external("syscall")
def _futex(number: int, word: Atomic, operation: int, value: int, timeout: Timespec) -> int: ...


@external("ppoll")
def _ppoll(entries: Array[Inline[PollEntry]], count: int, timeout: Timespec, signals: int) -> Int32: ...


@external("__error" if sys.platform == "darwin" else "__errno_location")
def _errno() -> Array[Int32]: ...


@external("sched_yield")
def yield_core() -> Int32: ...


@external("sendmsg")
def sendmsg(descriptor: Int32, message: SocketMessage, flags: Int32) -> int: ...


@external("recv")
def recv(descriptor: Int32, target: int, length: int, flags: Int32) -> int: ...


@external("process_vm_readv")
def read_process(
    pid: Int32, here: IoVector, count: int, there: IoVector, their_count: int, flags: int
) -> int: ...


@inline
def last_error() -> int:
    return _errno()[0]


@inline
def should_retry() -> bool:
    """After a call on a non-blocking socket has failed."""
    return last_error() == _AGAIN or last_error() == _INTERRUPTED


@inline
def is_in_a_huge_page(page_map: int, address: int) -> bool:
    """It takes a microsecond. False before Linux 6.7, or without a descriptor of `/proc/self/pagemap`."""
    scan = on_stack(_PageScan)
    scan.size, scan.start, scan.end = _PageScan.BYTES, address & -_PAGE, (address & -_PAGE) + _PAGE
    scan.regions, scan.region_count, scan.required = on_stack(Words, 3), 1, _PAGE_IS_HUGE
    return _ioctl(page_map, _PAGEMAP_SCAN, scan.address) > 0


@inline
def now() -> int:
    """In nanoseconds."""
    moment = on_stack(Timespec)
    _clock_gettime(_CLOCK, moment)
    return moment.seconds * SECOND + moment.nanoseconds


@inline
def poll(entries: Array[Inline[PollEntry]], count: int, nanoseconds: int) -> None:
    """For less than a second."""
    timeout = on_stack(Timespec)
    timeout.nanoseconds = nanoseconds
    _ppoll(entries, count, timeout, 0)


@inline
def futex_wait(word: Atomic, seen: int, nanoseconds: int) -> None:
    """Sleep, unless the word's low half is no longer that of `seen`."""
    timeout = on_stack(Timespec)
    timeout.seconds, timeout.nanoseconds = nanoseconds // SECOND, nanoseconds % SECOND
    _futex(_SYS_FUTEX, word, _FUTEX_WAIT, seen & 0xFFFFFFFF, timeout)


@inline
def futex_wake(word: Atomic) -> None:
    _futex(_SYS_FUTEX, word, _FUTEX_WAKE, 0x7FFFFFFF, Timespec(0))
