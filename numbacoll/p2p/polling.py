"""The pass over the messages that every wait makes, for all of a job's communicators. It needs no GIL."""

from ..jit.functions import code_of, compiled, inline
from ..jit.intrinsics import address_of, atomic_load, call_at, fails, unwind
from ..system import locks
from ..transport.callbacks import drop_gil
from ..transport.progress import count_callers
from ..transport.state import EVERYTHING, OWN_REQUESTS, Waiter
from ..transport.transfers import kind_for, watch
from .protocol import EAGER_BYTES
from .receiver import AWAITING_SEND, HEADER, read_record
from .sender import flush
from .state import Matcher, PeerState, matcher_of, peer_state_of, run_and_release

_MOST_REMOTE = 16  # idle communicators whose sockets one pass reads, since each read is a system call


@compiled
def _open_callers(matcher: Matcher) -> None:
    """Open the state of each peer that may have sent something."""
    transport, matcher.callers = matcher.transport, count_callers(matcher.transport)
    for peer in range(transport.size):
        if call_at(code_of(kind_for(transport, peer).has_caller), transport, peer):
            peer_state_of(matcher, peer)


@inline
def _is_open_to_all(matcher: Matcher) -> bool:
    return bool(matcher.wildcards.first) or matcher.wildcard_probes != 0


@inline
def _is_wanted(matcher: Matcher, state: PeerState) -> bool:
    """Tell whether to read a peer's link. Otherwise its messages stay there, which saves them a copy."""
    return state.interest != 0 or _is_open_to_all(matcher)


@compiled
def _visit_peers(matcher: Matcher, waiter: Waiter, reads_all: bool) -> None:
    """Read and write what each peer's links allow, and watch those that the requests wait for."""
    transport, moved = matcher.transport, 0
    if (reads_all or _is_open_to_all(matcher)) and count_callers(transport) != matcher.callers:
        _open_callers(matcher)
    place = matcher.next_peer
    for _ in range(matcher.peer_count):
        state, place = matcher.peer_states[place], place + 1 if place + 1 < matcher.peer_count else 0
        count = 1
        while count and (reads_all or _is_wanted(matcher, state)):
            count = read_record(matcher, state)
            if count:
                moved, state.moved, matcher.next_peer = moved + count, state.moved + count, place
            count = count if state.stage == HEADER and not state.records.first else 0  # the peer may be idle
        if state.writing or state.records.first:
            moved += flush(matcher, state)
        if moved > EAGER_BYTES:
            drop_gil(waiter)
        if state.stage == AWAITING_SEND:
            waiter.must_poll = True
        elif _is_wanted(matcher, state):
            watch(waiter, state.inflow)
        if state.writing:
            watch(waiter, state.outflow)
    if _is_open_to_all(matcher):  # to peers that have no state yet, too
        waiter.awaits_ring |= transport.local_size > 1
        waiter.must_poll |= matcher.peer_count < transport.size - 1 and transport.host_count > 1
    waiter.moves, matcher.moved = waiter.moves + (moved != 0), matcher.moved + moved


@inline
def _try_to_visit(matcher: Matcher, waiter: Waiter, reads_all: bool) -> None:
    visit = address_of(_visit_peers)
    if locks.try_acquire(matcher.lock):
        run_and_release(matcher, visit, waiter.address, reads_all, 0)
    else:
        waiter.must_poll = True  # the thread that has it may finish this one's requests, and wakes nobody


@inline
def _has_peers(matcher: Matcher) -> bool:
    return matcher.peer_count != 0 or count_callers(matcher.transport) != 0


@compiled
def _visit_others(own: Matcher, waiter: Waiter, reads_all: bool) -> None:
    """Advance the job's other communicators. The registry's lock keeps them from closing meanwhile."""
    matcher, idle, first = Matcher(own.registry.matchers.first.address), 0, own.registry.rounds
    while matcher:
        transport = matcher.transport
        is_busy, reads = atomic_load(transport.unfinished) != 0, reads_all and _has_peers(matcher)
        if reads and not is_busy and transport.host_count > 1:
            reads, idle = first <= idle < first + _MOST_REMOTE, idle + 1
        if matcher != own and (is_busy or reads) and not atomic_load(transport.status.failed):
            _try_to_visit(matcher, waiter, reads)
            waiter.must_poll |= is_busy and transport.world_header != own.transport.world_header
        matcher = Matcher(matcher.next.address)
    if reads_all:
        own.registry.rounds = first + _MOST_REMOTE if first + _MOST_REMOTE < idle else 0


@compiled
def advance(waiter: Waiter, depth: int) -> bool:
    """Make one pass to that depth, and tell whether anything moved."""
    own, before = matcher_of(waiter.transport), waiter.moves
    if atomic_load(waiter.transport.unfinished) or (depth == EVERYTHING and _has_peers(own)):
        _try_to_visit(own, waiter, depth == EVERYTHING)
    registry = own.registry
    if depth != OWN_REQUESTS and registry.matchers.first != registry.matchers.last:
        visit = address_of(_visit_others)
        if locks.try_acquire(registry.lock):
            raised = fails(visit, own, waiter, depth == EVERYTHING)
            locks.release(registry.lock)
            if raised:
                unwind()
    return waiter.moves != before
