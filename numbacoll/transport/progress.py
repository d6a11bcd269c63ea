"""Waiting without the GIL: spin, yield the core, and sleep. Transfers and messages advance meanwhile."""

from ..jit.functions import compiled, early, inline
from ..jit.intrinsics import atomic_load, relax
from ..jit.structs import Atomic
from ..p2p import polling
from ..system.linux import futex_wait, now, poll, yield_core
from . import transfers
from .callbacks import next_poll, poll_events
from .link import Batch
from .shm.event_count import finish_wait, notify, prepare_wait
from .state import Transport

# Waking a sleeper cost about 50 us in a virtual machine; a chunk's work is shorter than this.
YIELD_NANOSECONDS = 300_000
_LONGEST_POLL = 5_000_000  # no bell ends one, so this is how late it hears of a death
FOR_EVER = 1 << 62
NO_RANK = -1


@inline
def advance(transport: Transport, reads_all: bool = False) -> bool:
    """Whether anything moved. If it `reads_all`, it takes in messages that nothing is waiting for too."""
    transfers.forget_waits(transport)
    moved = bool(transport.pending) and transfers.advance(transport)
    has_requests = transport.unfinished or atomic_load(transport.deferred)
    if has_requests or (reads_all and polling.count_active_peers(transport)):
        moved |= polling.advance(transport, reads_all)
    return moved


@early
@compiled
def _sleep(transport: Transport, word: Atomic, value: int, in_sync: bool, limit: int, waited: int) -> bool:
    """It says whether a transfer moved instead."""
    event = transport.segment.event if in_sync else transport.rank_header.event
    epoch = prepare_wait(event)
    moved = advance(transport, True)
    if not moved and atomic_load(word) < value:
        sleep_time = max(0, min(limit, next_poll(transport) - now()))  # only now: `wake` follows a new tick
        sockets = transport.poll_count
        sources = in_sync + (sockets > 0) + transport.awaits_ring
        # No one system call waits for several kinds of thing, so then nap, longer as the wait grows.
        if sources > 1 or transport.must_poll:
            sleep_time = min(sleep_time, waited // 4)
        if sockets:
            poll(transport.polls, sockets, min(sleep_time, _LONGEST_POLL))
        else:
            futex_wait(event.epoch, epoch, sleep_time)
    finish_wait(event)
    return moved


@inline
def _must_leave_the_core(transport: Transport) -> bool:
    """Not between the chunks of ranks that are all at work: sleeping there added 4 ms to 12 MB."""
    return transport.in_background and (not transport.checked or transport.poll_count > 0)


@inline
def _count_waiting(transport: Transport, rank: int, nanoseconds: int) -> None:
    """Boyer and Moore's vote finds a rank that has had more than half."""
    transport.waited += nanoseconds
    transport.lead += nanoseconds if rank == transport.waited_for else -nanoseconds
    if transport.lead < 0:
        transport.waited_for, transport.lead = rank, -transport.lead


@early
@compiled
def wait_until(
    transport: Transport, word: Atomic, value: int, setter: int = NO_RANK, timeout: int = FOR_EVER
) -> bool:
    """Until `word` reaches `value`; False if nothing moves for `timeout` nanoseconds first.

    The word is this rank's own, or else one that the rank `setter` stores in a sync.
    """
    spins, idle_since, passes = transport.spins, 0, 0
    moved = False
    while atomic_load(word) < value:
        if moved or advance(transport):
            spins, idle_since, passes = transport.spins, 0, passes + 1
            moved = False
            if passes & 31 == 0:  # so that Ctrl-C is heard in a long transfer too
                poll_events(transport, transport.awaited)
        elif spins and not transport.poll_count:
            spins -= 1
            relax()
        else:
            awaited = transport.awaited if setter == NO_RANK else setter
            moment = poll_events(transport, awaited)
            idle_since = idle_since if idle_since else moment
            waited = moment - idle_since
            if waited >= timeout:
                return False
            if waited < YIELD_NANOSECONDS and not _must_leave_the_core(transport):
                yield_core()
            else:
                moved = _sleep(transport, word, value, setter != NO_RANK, timeout - waited, waited)
            if transport.is_traced:
                _count_waiting(transport, awaited, now() - moment)
    return True


@inline
def wait(transport: Transport, batch: Batch) -> None:
    if batch.finished.value < batch.posted:
        wait_until(transport, batch.finished, batch.posted)


@early
@compiled
def wake(transport: Transport) -> None:
    """From another thread."""
    notify(transport.segment.event)
    notify(transport.rank_header.event)
