"""What compiled code asks of Python while it waits. Python also runs its signal handlers then."""

from typing import NoReturn

from ..control.channel import TICK
from ..jit.functions import callback, compiled, early
from ..jit.system import SECOND, now
from .state import Transport

TICK_NANOSECONDS = int(TICK * SECOND)


@callback
def _attend(transport: Transport, peer: int) -> None:
    transport.owner.value.attend(peer)


@early
@compiled
def look_around(transport: Transport, peer: int) -> int:
    """Give the time. Once in a tick, let Python raise if the call cannot go on; `peer` is holding it up."""
    moment = now()
    if not transport.next_look:
        transport.next_look = moment + TICK_NANOSECONDS
    elif moment >= transport.next_look:
        _attend(transport, peer)
        moment = now()
        transport.next_look = moment + TICK_NANOSECONDS
    return moment


@callback
def broken(transport: Transport, peer: int) -> NoReturn:
    raise transport.owner.value.channel.cause(peer)


@callback
def abandoned(transport: Transport) -> NoReturn:
    raise transport.owner.value.channel.blame("another rank of this host gave up")


@callback
def connect(transport: Transport, purpose: int, peer: int) -> None:
    transport.owner.value.open_socket(purpose, peer)
