"""All that is particular to Linux: its calls as compiled code makes them, and then as Python does.

Nothing here is looked up before its first use, so that other systems get as far as `check`.
"""

import contextlib
import ctypes
import errno
import fcntl
import ipaddress
import mmap
import os
import platform
import socket
import struct
import sys
import termios
import time
from pathlib import Path

from ..errors import Error
from ..jit.functions import external, inline
from ..jit.intrinsics import atomic_claim, on_stack
from ..jit.structs import Array, Atomic, Inline, Int32, Struct, UInt16, Words

_SYS_FUTEX = {"x86_64": 202, "ppc64le": 221, "s390x": 238}.get(platform.machine(), 98)
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_CLOCK, _COARSE_CLOCK = time.CLOCK_MONOTONIC, 6
_AGAIN, _INTERRUPTED = errno.EAGAIN, errno.EINTR
_PAGE, _REMOVE = mmap.PAGESIZE, 9
_LINK_SCOPE = 0x20
_INTERFACE_ADDRESS = 0x8915
_TCP, _CONGESTION, _BBR = 6, 13, int.from_bytes(b"bbr".ljust(8, b"\0"), sys.byteorder)
_MIN_RTT = struct.Struct("=148xI")  # within `tcp_info`, in microseconds
SECOND = 1_000_000_000
NO_SIGPIPE = 0x4000

# A Python that was built for an old C library lacks these names, and `os.memfd_create`.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEALS, _SEAL_SHRINK = 1033, 1, 2


def check() -> None:
    if sys.platform != "linux":
        raise Error(f"numbacoll's communicators need Linux, not {sys.platform}; use a Linux container or VM")


# For compiled code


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


@external("mincore")
def _mincore(start: int, length: int, flags: Words) -> Int32: ...


@external("clock_gettime")
def _clock_gettime(clock: Int32, moment: Timespec) -> Int32: ...


@external("syscall")
def _futex(number: int, word: Atomic, operation: int, value: int, timeout: Timespec) -> int: ...


@external("ppoll")
def _ppoll(entries: Array[Inline[PollEntry]], count: int, timeout: Timespec, signals: int) -> Int32: ...


@external("__errno_location")
def _errno() -> Array[Int32]: ...


@external("realloc")
def realloc(start: int, size: int) -> int: ...


@external("free")
def free(start: int) -> None: ...


@external("sched_yield")
def yield_core() -> Int32: ...


@external("setsockopt")
def _set_option(descriptor: Int32, level: Int32, name: Int32, value: Words, length: Int32) -> Int32: ...


@external("sendmsg")
def sendmsg(descriptor: Int32, message: SocketMessage, flags: Int32) -> int: ...


@external("send")
def send(descriptor: Int32, source: int, length: int, flags: Int32) -> int: ...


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
    """Tell whether a failed call on a non-blocking socket may be tried again."""
    return last_error() == _AGAIN or last_error() == _INTERRUPTED


@inline
def prefer_bbr(descriptor: int) -> None:
    """Give a TCP socket BBR as its congestion control, unless the system lacks or forbids that."""
    name = on_stack(Words, 1)
    name[0] = _BBR
    _set_option(descriptor, _TCP, _CONGESTION, name, 3)


@inline
def is_resident(address: int) -> bool:
    flags = on_stack(Words, 1)
    flags[0] = 0
    return _mincore(address & -_PAGE, _PAGE, flags) == 0 and flags[0] != 0


@inline
def _read_clock(clock: int) -> int:
    moment = on_stack(Timespec)
    _clock_gettime(clock, moment)
    return moment.seconds * SECOND + moment.nanoseconds


@inline
def now() -> int:
    """Give the monotonic time in nanoseconds."""
    return _read_clock(_CLOCK)


@inline
def roughly_now() -> int:
    """Give `now()` to a few milliseconds, in a quarter of the time."""
    return _read_clock(_COARSE_CLOCK)


@inline
def poll(entries: Array[Inline[PollEntry]], count: int, nanoseconds: int) -> None:
    """Wait on sockets for less than a second."""
    timeout = on_stack(Timespec)
    timeout.nanoseconds = nanoseconds
    _ppoll(entries, count, timeout, 0)


@inline
def lock(word: Atomic) -> None:
    """Take a spin lock, for a few instructions. `atomic_release(word, 0)` unlocks it."""
    while not atomic_claim(word, 1):
        yield_core()


@inline
def futex_wait(word: Atomic, seen: int, nanoseconds: int) -> None:
    """Sleep, unless the word's low half is no longer that of `seen`."""
    timeout = on_stack(Timespec)
    timeout.seconds, timeout.nanoseconds = nanoseconds // SECOND, nanoseconds % SECOND
    _futex(_SYS_FUTEX, word, _FUTEX_WAIT, seen & 0xFFFFFFFF, timeout)


@inline
def futex_wake(word: Atomic) -> None:
    _futex(_SYS_FUTEX, word, _FUTEX_WAKE, 0x7FFFFFFF, Timespec(0))


# For Python

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_Long = ctypes.c_int64


def create_shared(size: int) -> int:
    """Give a descriptor of new, nameless memory.

    It cannot leak, and sealed, it cannot shrink under a reader.
    """
    if (descriptor := _libc.memfd_create(b"numbacoll", _CLOSE_ON_EXEC | _ALLOW_SEALING)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SEALS | _SEAL_SHRINK)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def grow_shared(descriptor: int, size: int) -> None:
    """Make such memory at least that long. Pages that are never touched cost nothing."""
    with contextlib.suppress(PermissionError):  # it is longer already
        os.ftruncate(descriptor, size)


def discard(address: int, size: int) -> None:
    """Give the pages of a shared mapping back to the system."""
    _libc.madvise(_Long(address), _Long(size), _REMOVE)


def map_memory(size: int, descriptor: int, offset: int) -> int:
    """Map memory, and give its address. It is private if the descriptor is negative."""
    flags = mmap.MAP_SHARED if descriptor >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = _libc.mmap(
        None, _Long(size), mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, _Long(offset)
    )
    if address == -1:
        raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return address


def forbid(address: int, size: int) -> None:
    """Make any access to those pages a segmentation fault."""
    _libc.mprotect(_Long(address), _Long(size), 0)


def unmap_memory(address: int, size: int) -> None:
    _libc.munmap(_Long(address), _Long(size))


def word_of_process(pid: int, address: int) -> int:
    """Read a word of another process, or give 0 if it cannot be read."""
    found = _Long()
    here, there = (_Long * 2)(ctypes.addressof(found), 8), (_Long * 2)(address, 8)
    _libc.process_vm_readv(pid, here, _Long(1), there, _Long(1), _Long(0))
    return found.value


def can_read(address: int) -> bool:
    """Tell whether this process may read the byte at an address, without the risk of a crash."""
    reading, writing = os.pipe()
    try:
        return _libc.write(writing, _Long(address), _Long(1)) == 1
    finally:
        os.close(reading)
        os.close(writing)


def boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def namespace(kind: str) -> int:
    """Give the number of this thread's namespace of that kind."""
    return os.stat(f"/proc/thread-self/ns/{kind}").st_ino


def about_process(pid: int | str, name: str) -> str:
    """Read one of a process's files in `/proc`. It is empty if the process is gone, or hides it."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def cores_of(pid: int) -> set[int]:
    """Give the cores that a process may run on."""
    return os.sched_getaffinity(pid) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def user_of_peer(sock: socket.socket) -> int:
    return struct.unpack("3I", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]


def unread_bytes(sock: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.FIONREAD, bytes(4)), sys.byteorder)


def unsent_bytes(sock: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def shortest_round_trip(sock: socket.socket) -> float:
    """Give the seconds of the shortest round trip that a TCP connection has seen."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    return _MIN_RTT.unpack(info)[0] / 1e6


def rate_at(address: str) -> int:
    """Give the bytes a second of the interface that has this address, or 0 if it does not tell."""
    for _, name in socket.if_nameindex():
        if address in addresses_of_interface(name):
            with contextlib.suppress(OSError):
                return max(0, int(Path("/sys/class/net", name, "speed").read_text())) * 125_000
    return 0


def addresses_of_interface(name: str) -> list[str]:
    """List an interface's first IPv4 address, and then those of IPv6 that need no zone."""
    found = []
    with socket.socket() as probe, contextlib.suppress(OSError):
        reply = fcntl.ioctl(probe, _INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
        found.append(socket.inet_ntoa(reply[20:24]))
    with contextlib.suppress(FileNotFoundError):  # the kernel has no IPv6
        for line in Path("/proc/thread-self/net/if_inet6").read_text(errors="replace").splitlines():
            digits, _, _, scope, _, owner = line.split()
            if owner == name and int(scope, 16) != _LINK_SCOPE:
                found.append(socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits)))
    return found


def addresses_of_this_host() -> list[str]:
    """List those at which another host may reach it."""
    found = (
        ipaddress.ip_address(own) for _, name in socket.if_nameindex() for own in addresses_of_interface(name)
    )
    return list(dict.fromkeys(str(own) for own in found if not (own.is_loopback or own.is_link_local)))


def unix_sockets() -> str:
    """Give a line for each Unix socket of this network namespace, which ends in its name."""
    return Path("/proc/net/unix").read_text(errors="replace")
