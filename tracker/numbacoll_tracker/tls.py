"""TLS 1.3 from OpenSSL, with a key that both ends have already, and so with no certificates. No I/O.

Python's `ssl` has such keys only from 3.13, and compiled code could not call it without the GIL.
"""

import ctypes
import functools
import socket
import weakref
from ctypes import c_char_p, c_int, c_long, c_size_t, c_uint, c_ulong, c_void_p
from typing import Any

from .protocol import RECORD_BYTES, Damaged, Refused, plain

LIBRARY = "libssl.so.3"
RECORDS_FOR_A_KEY = 1 << 22  # AES-GCM allows 2**24.5, and OpenSSL never renews a key by itself
SMALL_RING = RECORD_BYTES + 1024

# AES-GCM is the faster on any CPU that has instructions for it, as servers do.
_SUITES = b"TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256"
_IDENTITY = b"numbacoll\0"
_SET_LEAST_VERSION, _TLS_1_3, _VERIFY_PEER = 123, 0x304, 1
WANTS_INPUT, ONE_WAY = 3, 0  # a result of `SSL_want`, and a kind of `SSL_key_update`

_ClientCallback = ctypes.CFUNCTYPE(c_uint, c_void_p, c_void_p, c_void_p, c_uint, c_void_p, c_uint)
_ServerCallback = ctypes.CFUNCTYPE(c_uint, c_void_p, c_void_p, c_void_p, c_uint)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "TLS_method": (c_void_p,),
    "SSL_CTX_new": (c_void_p, c_void_p),
    "SSL_CTX_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "SSL_CTX_set_ciphersuites": (c_int, c_void_p, c_char_p),
    "SSL_CTX_set_num_tickets": (c_int, c_void_p, c_size_t),
    "SSL_CTX_set_psk_client_callback": (None, c_void_p, _ClientCallback),
    "SSL_CTX_set_psk_server_callback": (None, c_void_p, _ServerCallback),
    "SSL_new": (c_void_p, c_void_p),
    "SSL_free": (None, c_void_p),
    "SSL_set_bio": (None, c_void_p, c_void_p, c_void_p),
    "SSL_set_verify": (None, c_void_p, c_int, c_void_p),
    "SSL_set_connect_state": (None, c_void_p),
    "SSL_set_accept_state": (None, c_void_p),
    "SSL_do_handshake": (c_int, c_void_p),
    "SSL_session_reused": (c_int, c_void_p),
    "SSL_want": (c_int, c_void_p),
    "SSL_key_update": (c_int, c_void_p, c_int),
    "SSL_read": (c_int, c_void_p, c_char_p, c_int),
    "SSL_write": (c_int, c_void_p, c_char_p, c_int),
    "BIO_new_bio_pair": (c_int, c_void_p, c_size_t, c_void_p, c_size_t),
    "BIO_free": (c_int, c_void_p),
    "BIO_ctrl_pending": (c_size_t, c_void_p),
    "BIO_read": (c_int, c_void_p, c_char_p, c_int),
    "BIO_write": (c_int, c_void_p, c_char_p, c_int),
    "ERR_get_error": (c_ulong,),
    "ERR_reason_error_string": (c_char_p, c_ulong),
    "ERR_clear_error": (None,),
}

_keys: dict[int, bytes] = {}  # by the address of a session's `SSL`


def _give_key(ssl: int, identity: int, target: int, room: int) -> int:
    ctypes.memmove(target, _keys[ssl], len(_keys[ssl]))
    return len(_keys[ssl])


def _offer_key(ssl: int, hint: int, identity: int, identity_room: int, target: int, room: int) -> int:
    ctypes.memmove(identity, _IDENTITY, len(_IDENTITY))
    return _give_key(ssl, identity, target, room)


_CALLBACKS = _ClientCallback(_offer_key), _ServerCallback(_give_key)


def _cannot_encrypt(reason: object) -> Refused:
    return Refused(
        f"host {plain(socket.gethostname())} cannot encrypt: {reason}; install OpenSSL 3 there, "
        "or on a network that you trust, set NUMBACOLL_ENCRYPT=0 for all ranks"
    )


@functools.cache
def library() -> ctypes.PyDLL:
    """Load OpenSSL. Its calls keep the GIL, since each is short."""
    try:
        loaded = ctypes.PyDLL(LIBRARY)
        for name, (result, *arguments) in _SIGNATURES.items():
            getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise _cannot_encrypt(error) from None
    return loaded


def _reason() -> str:
    """Give OpenSSL's reason for a failure, and leave none for its other users to find."""
    lib = library()
    text = lib.ERR_reason_error_string(lib.ERR_get_error()) or b"unknown error"
    lib.ERR_clear_error()
    return text.decode()


@functools.cache
def _context() -> int:
    lib = library()
    if not (
        (context := lib.SSL_CTX_new(lib.TLS_method()))
        and lib.SSL_CTX_ctrl(context, _SET_LEAST_VERSION, _TLS_1_3, None)
        and lib.SSL_CTX_set_ciphersuites(context, _SUITES)
        and lib.SSL_CTX_set_num_tickets(context, 0)
    ):
        raise _cannot_encrypt(_reason())
    lib.SSL_CTX_set_psk_client_callback(context, _CALLBACKS[0])
    lib.SSL_CTX_set_psk_server_callback(context, _CALLBACKS[1])
    return context


def _free(lib: ctypes.PyDLL, ssl: int, network: int) -> None:
    del _keys[ssl]
    lib.SSL_free(ssl)
    lib.BIO_free(network)


class Session:
    """One end of a connection. Its records pass through two rings, whose outer end is `network`.

    It raises `Damaged` for anything that the other end has not sent with the key.
    """

    def __init__(self, key: bytes, dials: bool, ring_bytes: int = SMALL_RING) -> None:
        self._lib = lib = library()
        self.records = 0  # sealed with the present key
        inner, outer = c_void_p(), c_void_p()
        self.ssl: int = lib.SSL_new(_context())
        if not (
            self.ssl
            and lib.BIO_new_bio_pair(ctypes.byref(inner), ring_bytes, ctypes.byref(outer), ring_bytes)
        ):
            lib.SSL_free(self.ssl)
            raise MemoryError(_reason())
        self.network, _keys[self.ssl] = outer.value or 0, key
        lib.SSL_set_bio(self.ssl, inner, inner)
        weakref.finalize(self, _free, lib, self.ssl, self.network).atexit = False
        if dials:  # nothing is trusted, so a listener that offers a certificate in place of the key fails
            lib.SSL_set_verify(self.ssl, _VERIFY_PEER, None)
        (lib.SSL_set_connect_state if dials else lib.SSL_set_accept_state)(self.ssl)

    def _has_worked(self, result: int) -> bool:
        if result <= 0 and self._lib.SSL_want(self.ssl) != WANTS_INPUT:
            raise Damaged(_reason())
        return result > 0

    def output(self) -> bytes:
        """Give what is still to be sent. After `Damaged`, that is an alert which tells the other end."""
        room = ctypes.create_string_buffer(self._lib.BIO_ctrl_pending(self.network))
        self._lib.BIO_read(self.network, room, len(room))
        return room.raw

    def feed(self, data: bytes) -> None:
        """Take up to `RECORD_BYTES` from the network, once `read` has nothing more to give."""
        if data and self._lib.BIO_write(self.network, data, len(data)) != len(data):
            raise Damaged("too much has come at once")

    def greet(self, hello: bytes = b"") -> bytes:
        """Give the dialler's hello, or the listener's answer to that."""
        self.feed(hello)
        self._has_worked(self._lib.SSL_do_handshake(self.ssl))
        return self.output()

    def accept(self, answer: bytes) -> None:
        """End the dialler's handshake. Its last message goes ahead of what is sealed first."""
        self.feed(answer)
        if not (
            self._has_worked(self._lib.SSL_do_handshake(self.ssl)) and self._lib.SSL_session_reused(self.ssl)
        ):
            raise Damaged("the handshake is cut short, or does not use the key")

    def seal(self, data: bytes) -> bytes:
        records = [self.output()]
        for start in range(0, len(data), RECORD_BYTES):
            if self.records >= RECORDS_FOR_A_KEY:
                self._lib.SSL_key_update(self.ssl, ONE_WAY)
                self.records = 0
            piece, self.records = data[start : start + RECORD_BYTES], self.records + 1
            if not self._has_worked(self._lib.SSL_write(self.ssl, piece, len(piece))):
                raise Damaged("the handshake has not ended")
            records.append(self.output())
        return b"".join(records)

    def read(self, most: int) -> bytes:
        """Give some plain text, or none if more must be fed first."""
        room = ctypes.create_string_buffer(min(most, RECORD_BYTES))
        count = self._lib.SSL_read(self.ssl, room, len(room))
        return ctypes.string_at(room, count) if self._has_worked(count) else b""

    def open(self, data: bytes) -> bytes:
        """Feed any amount, and give all the plain text that there is."""
        pieces: list[bytes] = []
        for start in range(0, len(data), RECORD_BYTES):
            self.feed(data[start : start + RECORD_BYTES])
            pieces += iter(functools.partial(self.read, RECORD_BYTES), b"")
        return b"".join(pieces)
