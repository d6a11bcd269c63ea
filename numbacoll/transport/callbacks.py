"""What compiled code asks of Python while it waits. Python also runs its signal handlers then."""

import errno
from typing import NoReturn

from ..control import paths
from ..jit.functions import callback, compiled, inline, preloaded
from ..jit.intrinsics import atomic_load, fails, unwind
from ..system import gil, resources
from ..system.linux import now
from .state import Transport, Waiter


@inline
def drop_gil(waiter: Waiter) -> None:
    if waiter.has_gil:
        waiter.has_gil = False
        gil.release_gil()


@inline
def keeping_gil(waiter: Waiter, function: int, first: int, second: int = 0, third: int = 0) -> None:
    """Call a function that needs no GIL, but release that only once the call stops spinning or is long.

    That saves a small message a tenth of its time. The function must not make a call of its own.
    """
    waiter.has_gil = True
    raised = fails(function, first, second, third)
    if waiter.has_gil:
        waiter.has_gil = False
    else:
        gil.take_gil(gil.this_thread())
    if raised:
        unwind()


@callback
def _on_tick(waiter: Waiter, peer: int) -> None:
    waiter.transport.owner.value.on_tick(waiter, peer)


@callback
def end_stall(waiter: Waiter) -> None:
    waiter.transport.owner.value.end_stall(waiter)


@inline
def next_poll(waiter: Waiter) -> int:
    return waiter.last_poll + atomic_load(waiter.transport.status.tick)


@preloaded
@compiled
def poll_events(waiter: Waiter, peer: int) -> int:
    """Give the time, and once in a tick let Python raise if the call cannot go on. `peer` holds it up."""
    moment = now()
    drop_gil(waiter)
    if not waiter.last_poll:
        waiter.last_poll = moment
    elif moment >= next_poll(waiter):
        _on_tick(waiter, peer)
        moment = waiter.last_poll = now()
    return moment


@callback
def check_shortage(transport: Transport, error: int) -> None:
    """Raise if `error`, the `errno` of a system call that failed, is this process's own shortage."""
    try:
        resources.check(error)
    except resources.Shortage as own:
        raise transport.owner.value.channel.abort(str(own)).error() from None


@callback
def broken(transport: Transport, peer: int, error: int) -> NoReturn:
    """Raise the cause of a link's end."""
    check_shortage(transport, error)
    channel = transport.owner.value.channel
    raise (
        channel.liveness.lose(peer, paths.damaged()).error()
        if error == errno.EBADMSG
        else channel.cause(peer)
    )


@callback
def grow_pool(transport: Transport) -> None:
    transport.owner.value.grow_pool()


@callback
def single_copy_refused(transport: Transport) -> None:
    text = "Linux no longer lets the ranks read each other's memory, so large blocks are copied twice"
    transport.owner.value.channel.job.warn_once("cross memory", text)


@callback
def abandoned(transport: Transport) -> NoReturn:
    raise transport.owner.value.channel.blame("another rank of this host gave up")
