"""`Lane`: a ring of finished calls, which one thread fills and another turns into lines of the trace."""

from ..jit import cpython as py
from ..jit.functions import compiled, constant, inline
from ..jit.intrinsics import atomic_load, atomic_release, copy_bytes, on_stack
from ..jit.structs import Array, Atomic, Inline, PyObject, Struct, UInt8, Words

EVENTS = 2048  # a power of two. They and their text stay in the L2 cache.
LINE_BYTES = 320  # at most, for one of them
NO_PEER = -1

Characters = Array[UInt8]


class Event(Struct):
    name: PyObject  # a constant of ours, which needs no escaping
    began: int
    ended: int
    size: int
    number: int  # of a collective; otherwise 0
    waited: int  # by a message, most of it for that `peer`
    peer: int
    failed: bool


class Lane(Struct):
    written: Inline[Atomic]  # its store releases the event to the reader
    taken: Inline[Atomic]  # and this one's gives the place back
    events: Array[Inline[Event]]
    flush: PyObject
    opening: PyObject  # the bytes that each of its lines starts with
    last_end: int  # in the trace's time


def _piece(characters: bytes) -> PyObject:
    return constant(f"trace {characters.hex()}", characters)


_BEGAN, _LENGTH, _SIZE = _piece(b'","ts":'), _piece(b',"dur":'), _piece(b',"args":{"bytes":')
_NUMBER, _WAITED, _PEER = _piece(b',"n":'), _piece(b',"waited":'), _piece(b',"for":')
_FAILED, _CLOSING = _piece(b',"failed":true'), _piece(b"}}")
_ZERO, _POINT = b"0."


# Each of these writes at an address, and gives the one after.


@inline
def _put(at: int, piece: PyObject) -> int:
    copy_bytes(at, py.bytes_start(piece), py.bytes_size(piece))
    return at + py.bytes_size(piece)


@inline
def _put_digits(at: int, value: int, count: int) -> int:
    for place in range(count - 1, -1, -1):
        Characters(at)[place], value = _ZERO + value % 10, value // 10
    return at + count


@inline
def _put_whole(at: int, value: int) -> int:
    count, limit = 1, 10
    while value >= limit and count < 18:
        count, limit = count + 1, limit * 10
    return _put_digits(at, value, count)


@inline
def _put_microseconds(at: int, nanoseconds: int) -> int:
    at = _put_whole(at, nanoseconds // 1000)
    Characters(at)[0] = _POINT
    return _put_digits(at + 1, nanoseconds % 1000, 3)


@compiled
def take_lines(lane: Lane, offset: int, at: int) -> int:
    """With the GIL. `offset` leads to the trace's time; a change of it never makes two events overlap."""
    written, length = atomic_load(lane.written), on_stack(Words, 1)
    for index in range(atomic_load(lane.taken), written):
        event = lane.events[index & (EVENTS - 1)]
        began, name = max(event.began + offset, lane.last_end), py.as_utf8(event.name, length)
        lane.last_end = began + event.ended - event.began
        at = _put(at, lane.opening)
        copy_bytes(at, name, length[0])
        at = _put_microseconds(_put(at + length[0], _BEGAN), began)
        at = _put_microseconds(_put(at, _LENGTH), event.ended - event.began)
        at = _put_whole(_put(at, _SIZE), event.size)
        if event.number:
            at = _put_whole(_put(at, _NUMBER), event.number)
        if event.waited:
            at = _put_microseconds(_put(at, _WAITED), event.waited)
        if event.waited and event.peer != NO_PEER:
            at = _put_whole(_put(at, _PEER), event.peer)
        at = _put(_put(at, _FAILED) if event.failed else at, _CLOSING)
    atomic_release(lane.taken, written)
    return at
