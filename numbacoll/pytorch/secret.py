"""Gives a process group's ranks a secret that whoever reads their store does not learn.

Between hosts, rank 0 makes a TLS handshake with each rank through the store, and sends the secret in that.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numbacoll_tracker.handshake import Challenger, Responder, WrongKey
from numbacoll_tracker.protocol import ProtocolError, Refused, plain

from ..errors import RendezvousError

_ROLE = "process group"
TOKEN_REMEDY = "; NUMBACOLL_TOKEN must be the same on all, or unset"

Share = Callable[[str, Any], list[Any]]  # gathers a value from each rank under a name


def through_tls(
    share: Share,
    rank: int,
    names: Sequence[int],
    salt: bytes,
    nonces: Sequence[bytes],
    token: str,
    own: bytes,
) -> bytes:
    """Give rank 0's `own` secret. `names` has the ranks as the user knows them."""

    def turn(name: str, action: Callable[[], Any] | None) -> list[Any]:
        value, problem = None, None
        try:
            value = action and action()
        except WrongKey:
            problem = f"ranks {names[0]} and {names[rank]} differ in token{TOKEN_REMEDY}"
        except (Refused, ProtocolError) as error:
            problem = f"rank {names[rank]} cannot agree on a key: {error}"
        values, problems, _ = zip(*share(name, [value, problem, rank]))
        if first := next(filter(None, problems), None):
            raise RendezvousError(plain(first))
        return list(values)

    challengers, responders = [Challenger(salt, nonce) for nonce in nonces], list[Responder]()
    ours = challengers[rank]

    def greet() -> list[Any]:
        responders.extend(
            Responder(token.encode(), _ROLE, other.challenge, True) for other in challengers[1:]
        )
        return [responder.response for responder in responders]

    def seal() -> list[bytes]:
        for responder, reply in zip(responders, replies[1:]):
            responder.verify(reply)
        return [responder.session.seal(own) for responder in responders if responder.session]

    responses = turn("greeting", None if rank else greet)[0]
    replies = turn(
        "reply", (lambda: ours.verify(token.encode(), _ROLE, responses[rank - 1])) if rank else None
    )
    sealed = turn("secret", None if rank else seal)[0]
    if not rank:
        return own
    try:
        return ours.session.open(sealed[rank - 1]) if ours.session else b""
    except ProtocolError:
        return b""  # which the ranks find when they compare their keys
