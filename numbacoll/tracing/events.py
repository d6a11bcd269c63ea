"""`Track`: a ring of finished calls, which one thread fills and another turns into lines of the trace."""

from ..jit.functions import compiled, constant, inline
from ..jit.intrinsics import atomic_load, atomic_release, copy_bytes, on_stack
from ..jit.structs import Array, Atomic, Inline, PyObject, Struct, UInt8, Words
from ..pyobjects import capi as py

EVENTS = 4096  # a power of two. They and their text stay in the L2 cache.
LINE_BYTES = 384  # more than one of them takes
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
    algorithm: PyObject  # its name, or null


class Track(Struct):
    lock: Inline[Atomic]  # for the writers
    written: Inline[Atomic]  # its store releases the event to the reader
    taken: Inline[Atomic]  # and this one's gives the place back
    events: Array[Inline[Event]]
    flush: PyObject
    opening: PyObject  # the bytes that each of its lines starts with
    last_end: int  # in the trace's time


def _piece(characters: bytes) -> PyObject:
    """Make a piece of a line, whose first byte is its length.

    All have one size, since a copy of a known size is a single store.
    """
    return constant(f"trace {characters.hex()}", bytes([len(characters)]) + characters.ljust(_PIECE_BYTES))


_PIECE_BYTES = 32
_BEGAN, _LENGTH, _SIZE = _piece(b'","ts":'), _piece(b',"dur":'), _piece(b',"args":{"bytes":')
_NUMBER, _WAITED, _PEER = _piece(b',"n":'), _piece(b',"waited":'), _piece(b',"for":')
_ALGORITHM, _QUOTE = _piece(b',"algorithm":"'), _piece(b'"')
_FAILED, _CLOSING = _piece(b',"failed":true'), _piece(b"}}")
_TRIPLES = constant("trace digits", b"".join(b".%03d" % number for number in range(1001)))


# Each of these writes at an address, and gives the one after. It may write some way past that.


@inline
def _put_text(at: int, start: int, size: int) -> int:
    copy_bytes(at, start, size)
    return at + size


@inline
def _put(at: int, piece: PyObject) -> int:
    copy_bytes(at, py.bytes_start(piece) + 1, _PIECE_BYTES)
    return at + Characters(py.bytes_start(piece))[0]


@inline
def _put_end_of_triple(at: int, value: int, count: int) -> int:
    """Write the last `count` characters of a point and three digits, and give the address after them."""
    copy_bytes(at, py.bytes_start(_TRIPLES) + 4 * value + 4 - count, 4)
    return at + count


@inline
def _put_whole(at: int, value: int) -> int:
    triples, count = on_stack(Words, 7), 0
    while value >= 1000:
        triples[count], value, count = value % 1000, value // 1000, count + 1
    at = _put_end_of_triple(at, max(value, 0), 1 + (value >= 10) + (value >= 100))
    for index in range(count - 1, -1, -1):
        at = _put_end_of_triple(at, triples[index], 3)
    return at


@inline
def _put_microseconds(at: int, nanoseconds: int) -> int:
    return _put_end_of_triple(_put_whole(at, nanoseconds // 1000), nanoseconds % 1000, 4)


@compiled
def take_lines(track: Track, offset: int, at: int) -> int:
    """Write a buffer's events as lines, with the GIL.

    `offset` leads to the trace's time; a change of it never makes two events overlap.
    """
    written, length = atomic_load(track.written), on_stack(Words, 1)
    for index in range(atomic_load(track.taken), written):
        event = track.events[index & (EVENTS - 1)]
        began, name = max(event.began + offset, track.last_end), py.as_utf8(event.name, length)
        track.last_end = began + event.ended - event.began
        at = _put_text(at, py.bytes_start(track.opening), py.bytes_size(track.opening))
        at = _put_microseconds(_put(_put_text(at, name, length[0]), _BEGAN), began)
        at = _put_microseconds(_put(at, _LENGTH), event.ended - event.began)
        at = _put_whole(_put(at, _SIZE), event.size)
        if event.number:
            at = _put_whole(_put(at, _NUMBER), event.number)
        if event.algorithm:
            name = py.as_utf8(event.algorithm, length)
            at = _put(_put_text(_put(at, _ALGORITHM), name, length[0]), _QUOTE)
        if event.waited:
            at = _put_microseconds(_put(at, _WAITED), event.waited)
        if event.waited and event.peer != NO_PEER:
            at = _put_whole(_put(at, _PEER), event.peer)
        at = _put(_put(at, _FAILED) if event.failed else at, _CLOSING)
    atomic_release(track.taken, written)
    return at
