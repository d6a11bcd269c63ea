"""TLS records under a data socket. OpenSSL does the cryptography in two rings, and the system calls are ours.

So one call carries several records, and nothing is copied on its way to or from the kernel.
"""

import ctypes
import errno

from numbacoll_tracker import tls
from numbacoll_tracker.handshake import WORKER_RING_BYTES
from numbacoll_tracker.protocol import RECORD_BYTES
from numbacoll_tracker.tls import ONE_WAY, WANTS_INPUT

from ...jit.functions import compiled, inline
from ...jit.intrinsics import call_c, on_stack
from ...jit.structs import Atomic, Inline, Words
from ...system import locks
from ...system.linux import NO_SIGPIPE, IoVectors, recv, send
from .link import Layer, result_of

_STEP_BYTES = WORKER_RING_BYTES - 4096  # of plain text for one system call; the rest is for the records' own
_FUNCTIONS = {
    "write": "SSL_write",
    "read": "SSL_read",
    "want": "SSL_want",
    "renew_key": "SSL_key_update",
    "peek_output": "BIO_nread0",
    "take_output": "BIO_nread",
    "find_room": "BIO_nwrite0",
    "fill_room": "BIO_nwrite",
    "clear_errors": "ERR_clear_error",
}


class Cipher(Layer):
    lock: Inline[Atomic]  # the two directions share OpenSSL's state
    ssl: int
    network: int
    sealed: int  # the plain bytes whose records have yet to leave the ring
    records_left: int  # until the key is renewed
    records_for_a_key: int
    is_damaged: bool

    # The addresses of `_FUNCTIONS`
    write: int
    read: int
    want: int
    renew_key: int
    peek_output: int
    take_output: int
    find_room: int
    fill_room: int
    clear_errors: int


@inline
def _note_damage(cipher: Cipher) -> None:
    call_c(cipher.clear_errors)
    cipher.is_damaged = True


@inline
def _seal(cipher: Cipher, vectors: IoVectors) -> None:
    if cipher.records_left <= 0:
        call_c(cipher.renew_key, cipher.ssl, ONE_WAY)
        cipher.records_left = cipher.records_for_a_key
    for i in range(2):
        count = min(vectors[i].length, _STEP_BYTES - cipher.sealed)
        if count and call_c(cipher.write, cipher.ssl, vectors[i].start, count) != count:
            _note_damage(cipher)
        cipher.sealed += count
        cipher.records_left -= (count + RECORD_BYTES - 1) // RECORD_BYTES


@inline
def _flush(cipher: Cipher, descriptor: int) -> int:
    place = on_stack(Words, 1)
    while True:
        pending = call_c(cipher.peek_output, cipher.network, place.address)
        if pending <= 0:
            sealed, cipher.sealed = cipher.sealed, 0
            return sealed
        result = result_of(send(descriptor, place[0], pending, NO_SIGPIPE))
        if result > 0:
            call_c(cipher.take_output, cipher.network, place.address, result)
        if result < pending:
            return min(result, 0)


@compiled
def _send(layer: Layer, descriptor: int, vectors: IoVectors) -> int:
    """Count bytes as sent only once the kernel has their records, so that none is left in the ring."""
    cipher = Cipher(layer.address)
    locks.acquire(cipher.lock)
    if not cipher.sealed and not cipher.is_damaged:
        _seal(cipher, vectors)
    result = -errno.EBADMSG if cipher.is_damaged else _flush(cipher, descriptor)
    locks.release(cipher.lock)
    return result


@inline
def _fill(cipher: Cipher, descriptor: int) -> int:
    place = on_stack(Words, 1)
    room = call_c(cipher.find_room, cipher.network, place.address)
    assert room > 0
    result = result_of(recv(descriptor, place[0], room, 0))
    if result > 0:
        call_c(cipher.fill_room, cipher.network, place.address, result)
        cipher.needs_input = False
    return result


@inline
def _open(cipher: Cipher, descriptor: int, target: int, most: int) -> int:
    done = 0
    while not cipher.is_damaged:
        result = _fill(cipher, descriptor) if cipher.needs_input else 1
        if result <= 0:
            return done if done else result
        count = call_c(cipher.read, cipher.ssl, target + done, most - done)
        if count > 0:
            done += count
            if done == most or count < RECORD_BYTES:  # a short record is the last of its write
                return done
        elif call_c(cipher.want, cipher.ssl) == WANTS_INPUT:
            cipher.needs_input = True
        else:
            _note_damage(cipher)
    return done if done else -errno.EBADMSG


@compiled
def _receive(layer: Layer, descriptor: int, target: int, most: int) -> int:
    cipher = Cipher(layer.address)
    locks.acquire(cipher.lock)
    result = _open(cipher, descriptor, target, most)
    cipher.received += max(result, 0)
    locks.release(cipher.lock)
    return result


def load() -> None:
    """Load the code now, since a rank that runs short of descriptors later could not."""
    _send.load()
    _receive.load()


def layer_for(session: tls.Session) -> Cipher:
    """Take a session over from Python. The caller keeps both for as long as the socket is in use."""
    cipher = Cipher.new()
    cipher.send, cipher.receive = _send.pointer, _receive.pointer
    cipher.ssl, cipher.network = session.ssl, session.network
    cipher.records_for_a_key = tls.RECORDS_FOR_A_KEY
    cipher.records_left = cipher.records_for_a_key - session.records
    for name, symbol in _FUNCTIONS.items():
        setattr(cipher, name, ctypes.cast(getattr(tls.library(), symbol), ctypes.c_void_p).value)
    return cipher
