"""Waits without the GIL: it spins, yields the core, and sleeps. Transfers and messages advance meanwhile.

While it spins, a wait advances its own communicator. After that it advances the requests of all the job's
communicators, and before it sleeps it also takes in the messages that nothing is waiting for.
"""

from ..jit.functions import code_of, compiled, inline, preloaded
from ..jit.intrinsics import address_of, atomic_add, atomic_load, call_at, fails, on_stack, relax, unwind
from ..jit.structs import Array, Atomic, Inline
from ..system.linux import PollEntry, futex_wait, now, poll, yield_core
from . import transfers
from .callbacks import next_poll, poll_events
from .link import Batch
from .shm.event_count import finish_wait, notify, prepare_wait
from .state import ALL_REQUESTS, EVERYTHING, MAX_POLLS, OWN_REQUESTS, Transport, Waiter

YIELD_NANOSECONDS = 300_000  # waking a sleeper takes about 50 us, and a chunk's work is shorter than this
_LONGEST_POLL = 5_000_000  # no event ends one, so this is how late it hears of a death
FOR_EVER = 1 << 62
NO_RANK = -1
_Polls = Array[Inline[PollEntry]]


@inline
def count_callers(transport: Transport) -> int:
    """Give a number that grows when a peer may have begun to send messages to this rank."""
    local = transport.rank_headers[transport.index].callers
    return atomic_load(local) + atomic_load(transport.remote_callers)


@inline
def _needs_pass(transport: Transport, depth: int) -> bool:
    """Tell whether there may be messages to advance. A job that has none never compiles their code."""
    if depth == OWN_REQUESTS:
        return atomic_load(transport.unfinished) != 0
    callers = atomic_load(transport.world_header.world_callers) + atomic_load(transport.remote_callers)
    return atomic_load(transport.job_has_messages) != 0 or (depth == EVERYTHING and callers != 0)


@inline
def advance(waiter: Waiter, depth: int) -> bool:
    """Make one pass over the transfers, and over the messages to that depth. Tell whether anything moved."""
    transport = waiter.transport
    waiter.socket_count, waiter.awaits_ring, waiter.must_poll = 0, False, False
    moved = bool(waiter.pending.first) and transfers.advance(transport)
    if _needs_pass(transport, depth):
        moved |= call_at(code_of(transport.poll_messages), waiter, depth) != 0
    waiter.moves += moved
    return moved


@preloaded
@compiled
def _sleep_unless_moved(
    waiter: Waiter, word: Atomic, value: int, in_barrier: bool, timeout: int, waited: int
) -> None:
    """Sleep for at most `timeout` nanoseconds, unless a last pass finds something to do."""
    transport = waiter.transport
    event = transport.segment.event if in_barrier else transport.world_header.event
    epoch, waiter.polls = atomic_load(event.epoch), on_stack(_Polls, MAX_POLLS)
    if not advance(waiter, EVERYTHING) and atomic_load(word) < value:
        duration = max(0, min(timeout, next_poll(waiter) - now()))  # only now: `wake` follows a new tick
        sockets = waiter.socket_count
        # No one system call waits for several kinds of thing, so it then sleeps longer as the wait grows.
        if in_barrier + (sockets > 0) + waiter.awaits_ring > 1 or waiter.must_poll or sockets > MAX_POLLS:
            duration = min(duration, waited // 4)
        if sockets:
            poll(waiter.polls, min(sockets, MAX_POLLS), min(duration, _LONGEST_POLL))
        else:
            futex_wait(event.epoch, epoch, duration)


@inline
def _sleep(waiter: Waiter, word: Atomic, value: int, in_barrier: bool, timeout: int, waited: int) -> None:
    transport, body = waiter.transport, address_of(_sleep_unless_moved)
    event = transport.segment.event if in_barrier else transport.world_header.event
    prepare_wait(event)
    atomic_add(transport.sleepers, 1)
    raised = fails(body, waiter, word, value, in_barrier, timeout, waited)
    atomic_add(transport.sleepers, -1)
    finish_wait(event)
    waiter.polls = _Polls(0)
    if raised:
        unwind()


@inline
def _must_leave_the_core(waiter: Waiter) -> bool:
    """Tell whether to sleep at once. Between the chunks of ranks that are all at work, that costs more."""
    return waiter.in_background and (not waiter.transport.checked or waiter.socket_count > 0)


@inline
def _count_waiting(waiter: Waiter, rank: int, nanoseconds: int) -> None:
    """Add to the time waited. Boyer and Moore's vote finds a rank that has had more than half of it."""
    waiter.waited += nanoseconds
    waiter.lead += nanoseconds if rank == waiter.waited_for else -nanoseconds
    if waiter.lead < 0:
        waiter.waited_for, waiter.lead = rank, -waiter.lead


@preloaded
@compiled
def wait_until(
    waiter: Waiter, word: Atomic, value: int, setter: int = NO_RANK, timeout: int = FOR_EVER
) -> bool:
    """Wait until `word` reaches `value`. Give False if nothing moves for `timeout` nanoseconds first.

    The word is this rank's own, or else one that the rank `setter` stores in a barrier.
    """
    transport = waiter.transport
    spins, idle_since, passes = transport.spins, 0, 0
    while atomic_load(word) < value:
        before = waiter.moves
        if advance(waiter, OWN_REQUESTS if spins and not waiter.socket_count else ALL_REQUESTS):
            passes += 1
            if passes & 31 == 0:  # so that Ctrl-C is heard in a long transfer too
                poll_events(waiter, waiter.awaited)
        elif transport.idle:
            call_at(code_of(transport.idle), waiter, word, value)
        elif spins and not waiter.socket_count:
            spins -= 1
            relax()
        else:
            awaited = waiter.awaited if setter == NO_RANK else setter
            moment = poll_events(waiter, awaited)
            idle_since = idle_since if idle_since else moment
            waited = moment - idle_since
            if waited >= timeout:
                return False
            if waited < YIELD_NANOSECONDS and not _must_leave_the_core(waiter):
                yield_core()
            else:
                _sleep(waiter, word, value, setter != NO_RANK, timeout - waited, waited)
            if transport.is_traced:
                _count_waiting(waiter, awaited, now() - moment)
        if waiter.moves != before:
            spins, idle_since = transport.spins, 0
    return True


@inline
def wait(transport: Transport, batch: Batch) -> None:
    if batch.finished.value < batch.posted:
        wait_until(transport, batch.finished, batch.posted)


@preloaded
@compiled
def wake(transport: Transport) -> None:
    """Wake the threads that sleep in a communicator. Any thread may call it."""
    notify(transport.segment.event)
    notify(transport.world_header.event)
