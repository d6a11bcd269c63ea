"""Both sides of the mutual proof that opens every connection. No I/O; the key never travels.

listener: {nonce, salt}        dialler: {nonce, role, proof, tls}        listener: {proof, tls}

The dialler chooses whether to encrypt, and its proof covers that choice. TLS's own handshake rides in the
`tls` fields, with a key for this connection alone, and everything after it is in records.
"""

import functools
import hashlib
import hmac
import os
from typing import TYPE_CHECKING

from .protocol import Message, ProtocolError, Refused, accepted, field

if TYPE_CHECKING:
    from .tls import Session

NONCE_SIZE = 16
WORKER = "worker"  # the one role whose key is not a token that a user has chosen
WORKER_RING_BYTES = 132 << 10  # any of its connections may become a data socket


class WrongKey(Refused):
    """The dialler does not have the listener's key."""


def world_key(token: str, world: bytes) -> bytes:
    """Give the key that the ranks of one world demand of each other. Only they know the world's id."""
    return hmac.digest(token.encode(), b"world" + world, "sha256")


@functools.lru_cache(16)
def stretched(token: bytes, salt: bytes) -> bytes:
    """Make each guess at a token costly for whoever has recorded a handshake."""
    return token and hashlib.scrypt(token, salt=salt, n=1 << 14, r=8, p=1, dklen=32)


def _random(message: Message, name: str) -> bytes:
    if len(value := field(message, name, bytes)) != NONCE_SIZE:
        raise ProtocolError(f"a {name} has the wrong length")
    return value


class _Secrets:
    """What both sides derive. `name` is the listener's, so that no other holder of the key passes for it."""

    def __init__(
        self, key: bytes, role: str, name: bytes, challenge: Message, nonce: bytes, encrypts: bool
    ) -> None:
        if encrypts and role != WORKER:
            key = stretched(key, _random(challenge, "salt"))
        subject = _random(challenge, "nonce") + nonce + bytes([encrypts]) + role.encode() + name
        self.of_dialler, self.of_listener, self._for_tls = (
            hmac.digest(key, side + subject, "sha256") for side in (b"D", b"L", b"T")
        )
        self._role = role

    def session(self, dials: bool) -> "Session":
        from . import tls  # only now, so that a job on one host loads none of it

        return tls.Session(
            self._for_tls, dials, WORKER_RING_BYTES if self._role == WORKER else tls.SMALL_RING
        )


class Challenger:
    """The listener's side. One `salt` for all its connections has the token stretched only once."""

    def __init__(self, salt: bytes = bytes(NONCE_SIZE), nonce: bytes | None = None) -> None:
        self.challenge: Message = {"nonce": nonce or os.urandom(NONCE_SIZE), "salt": salt}
        self.session: Session | None = None

    def verify(self, key: bytes, role: str, response: Message, name: bytes = b"") -> Message:
        nonce, hello = _random(response, "nonce"), field(response, "tls", bytes, None)
        if field(response, "role", str) != role:
            raise Refused(f"this port belongs to a numbacoll {role}")
        secrets = _Secrets(key, role, name, self.challenge, nonce, hello is not None)
        if not hmac.compare_digest(field(response, "proof", bytes), secrets.of_dialler):
            raise WrongKey(
                "another worker listens there"
                if role == WORKER
                else "wrong token; NUMBACOLL_TOKEN or token= must be the one that the tracker has"
            )
        if hello is None:
            return {"proof": secrets.of_listener}
        self.session = secrets.session(dials=False)
        return {"proof": secrets.of_listener, "tls": self.session.greet(hello)}


class Responder:
    """The dialler's side. `role` is what it expects to have reached, such as a tracker or a worker."""

    def __init__(self, key: bytes, role: str, challenge: Message, encrypts: bool, name: bytes = b"") -> None:
        nonce = os.urandom(NONCE_SIZE)
        self._secrets = _Secrets(key, role, name, accepted(challenge), nonce, encrypts)
        self.session = self._secrets.session(dials=True) if encrypts else None
        self.response: Message = {"nonce": nonce, "role": role, "proof": self._secrets.of_dialler}
        if self.session:
            self.response["tls"] = self.session.greet()

    def verify(self, reply: Message) -> None:
        if not hmac.compare_digest(field(accepted(reply), "proof", bytes), self._secrets.of_listener):
            raise Refused("the listener could not prove that it has the token")
        if self.session:
            self.session.accept(field(reply, "tls", bytes))
