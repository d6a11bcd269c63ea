"""Both sides of the mutual proof that opens every connection. No I/O; the key never travels.

listener: {nonce}        dialler: {nonce, role, proof}        listener: {proof}
"""

import hmac
import os

from .protocol import Message, ProtocolError, Refused, accepted, field

NONCE_SIZE = 16


def world_key(token: str, world: bytes) -> bytes:
    """Give the key that the ranks of one world demand of each other."""
    return hmac.digest(token.encode(), b"world" + world, "sha256")


def _proof(key: bytes, side: bytes, nonces: bytes, role: str) -> bytes:
    return hmac.digest(key, side + nonces + role.encode(), "sha256")


def _nonce(message: Message) -> bytes:
    nonce = field(message, "nonce", bytes)
    if len(nonce) != NONCE_SIZE:
        raise ProtocolError("a nonce has the wrong length")
    return nonce


class Challenger:
    """The listener's side."""

    def __init__(self) -> None:
        self._nonce = os.urandom(NONCE_SIZE)

    def challenge(self) -> Message:
        return {"nonce": self._nonce}

    def verify(self, key: bytes, role: str, response: Message) -> Message:
        nonces = self._nonce + _nonce(response)
        if field(response, "role", str) != role:
            raise Refused(f"this port belongs to a numbacoll {role}")
        if not hmac.compare_digest(field(response, "proof", bytes), _proof(key, b"D", nonces, role)):
            raise Refused("wrong token; NUMBACOLL_TOKEN or token= must be the one that the tracker has")
        return {"proof": _proof(key, b"L", nonces, role)}


class Responder:
    """The dialler's side. `role` is what it expects to have reached: a tracker or a worker."""

    def __init__(self, key: bytes, role: str, challenge: Message) -> None:
        nonce = os.urandom(NONCE_SIZE)
        nonces = _nonce(accepted(challenge)) + nonce
        self.response = {"nonce": nonce, "role": role, "proof": _proof(key, b"D", nonces, role)}
        self._expected = _proof(key, b"L", nonces, role)

    def verify(self, reply: Message) -> None:
        if not hmac.compare_digest(field(accepted(reply), "proof", bytes), self._expected):
            raise Refused("the listener could not prove that it has the token")
