"""What compiled code asks of Python while it waits. Python also runs its signal handlers then."""

from typing import NoReturn

from ..jit.functions import callback, compiled, early, inline
from ..jit.intrinsics import atomic_load, fails, unwind
from ..system import gil, resources
from ..system.linux import now
from .state import Transport


@callback
def _attend(transport: Transport, peer: int) -> None:
    transport.owner.value.attend(peer)


@inline
def let_go_of_gil(transport: Transport) -> None:
    if transport.has_gil:
        transport.has_gil = False
        gil.release_gil()


@inline
def keeping_gil(transport: Transport, function: int, first: int, second: int = 0, third: int = 0) -> None:
    """`without_gil`, but it lets go only once the call stops spinning, or turns out to be long.

    That saves a small message a tenth of its time. The function must not make a call of its own.
    """
    transport.has_gil = True
    raised = fails(function, first, second, third)
    if transport.has_gil:
        transport.has_gil = False
    else:
        gil.take_gil(gil.this_thread())
    if raised:
        unwind()


@inline
def next_look(transport: Transport) -> int:
    return transport.last_look + atomic_load(transport.standing.tick)


@early
@compiled
def look_around(transport: Transport, peer: int) -> int:
    """Give the time. Once in a tick, let Python raise if the call cannot go on; `peer` is holding it up."""
    moment = now()
    let_go_of_gil(transport)
    if not transport.last_look:
        transport.last_look = moment
    elif moment >= next_look(transport):
        _attend(transport, peer)
        moment = transport.last_look = now()
    return moment


@callback
def check_shortage(transport: Transport, error: int) -> None:
    """`error` is the `errno` of the system call that failed, or 0."""
    try:
        resources.check(error)
    except resources.Shortage as own:
        raise transport.owner.value.channel.abort(str(own)).error() from None


@callback
def broken(transport: Transport, peer: int, error: int) -> NoReturn:
    check_shortage(transport, error)
    raise transport.owner.value.channel.cause(peer)


@callback
def loan_refused(transport: Transport) -> None:
    text = "Linux no longer lets the ranks read each other's memory, so large blocks are copied twice"
    transport.owner.value.channel.job.warn_once("cross memory", text)


@callback
def abandoned(transport: Transport) -> NoReturn:
    raise transport.owner.value.channel.blame("another rank of this host gave up")


@callback
def connect(transport: Transport, purpose: int, peer: int) -> None:
    transport.owner.value.open_socket(purpose, peer)
