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
def drop_gil(transport: Transport) -> None:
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
def next_poll(transport: Transport) -> int:
    return transport.last_poll + atomic_load(transport.status.tick)


@early
@compiled
def poll_events(transport: Transport, peer: int) -> int:
    """Give the time. Once in a tick, let Python raise if the call cannot go on; `peer` is holding it up."""
    moment = now()
    drop_gil(transport)
    if not transport.last_poll:
        transport.last_poll = moment
    elif moment >= next_poll(transport):
        _attend(transport, peer)
        moment = transport.last_poll = now()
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
def single_copy_refused(transport: Transport) -> None:
    text = "Linux no longer lets the ranks read each other's memory, so large blocks are copied twice"
    transport.owner.value.channel.job.warn_once("cross memory", text)


@callback
def abandoned(transport: Transport) -> NoReturn:
    raise transport.owner.value.channel.blame("another rank of this host gave up")


@callback
def connect(transport: Transport, purpose: int, peer: int) -> None:
    transport.owner.value.open_socket(purpose, peer)
