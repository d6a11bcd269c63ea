"""What can go wrong on the path between two workers that may both be well, and the words for it."""

import os
from collections.abc import Mapping

from numbacoll_tracker.protocol import Damaged, plain

_CHECK = "check the firewalls and routes between them"


class LinkError(OSError):
    """A connection has failed. Its text completes "the link between A and B"."""


def stalled(seconds: float, mtu: int) -> LinkError:
    return LinkError(
        f"has carried nothing for {seconds:g} s; {_CHECK}, "
        f"and that packets of {mtu} bytes, the MTU, get through"
    )


def cut() -> LinkError:
    return LinkError("was closed, though both are running; check the firewalls and proxies between them")


def damaged() -> LinkError:
    return LinkError(
        "has changed, dropped or repeated bytes, which were not used; check what lies between them"
    )


class Unreachable(OSError):
    def __init__(self, errors: Mapping[str, BaseException]) -> None:
        """`errors` has what came of each address that was dialled."""
        super().__init__("; ".join(f"{address}: {_reason(error)}" for address, error in errors.items()))


def _reason(error: BaseException) -> str:
    number = getattr(error, "errno", None)
    return os.strerror(number) if number else plain(str(error)) or "no answer"


def describe(error: BaseException | None, own: str, peer: str) -> tuple[str, bool]:
    """Word the loss of a peer, and tell whether this rank is as much a part of it."""
    if isinstance(error, LinkError | Damaged):
        return f"the link between {own} and {peer} {damaged() if isinstance(error, Damaged) else error}", True
    if isinstance(error, Unreachable):
        remedy = f"{_CHECK}, or choose its address with NUMBACOLL_INTERFACE"
        return f"{peer} cannot be reached from {own} at {error}; {remedy}", False
    if isinstance(error, OSError) and not isinstance(error, ConnectionError):
        remedy = f"if its host is up, {_CHECK}, or allow longer outages with NUMBACOLL_SILENCE"
        return f"{peer} cannot be reached from {own}; {remedy}", False
    return f"{peer} died, or exited without close()", False
