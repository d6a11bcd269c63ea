"""Posts requests, waits for them, and probes. Any thread may do so, with or without the GIL."""

from ..buffers.buffer import Buffer, signature_of
from ..jit.functions import compiled, inline
from ..jit.intrinsics import address_of, atomic_load, atomic_store, copy_bytes, on_stack
from ..system import gil
from ..system.linux import yield_core
from ..transport.progress import advance, wait_until, wake
from ..transport.shm import protocols, rings
from ..transport.state import EVERYTHING, Transport, Waiter
from ..transport.steps import Step
from . import matching
from .protocol import (
    ANY_SOURCE,
    BYTES,
    EAGER,
    EAGER_BYTES,
    ENVELOPE,
    OBJECT,
    PICKLED,
    RECEIVES,
    Header,
    header_bytes,
)
from .sender import flush, write_in_place
from .state import (
    CANCELLED,
    Matcher,
    PeerState,
    Request,
    Requests,
    allocate,
    header_of,
    is_over,
    locked,
    matcher_of,
    peer_state_of,
)


class WaitStep(Step):
    requests: Requests
    count: int
    any_one: bool  # of them is enough
    over: int  # how many from the first are known to be


class ProbeStep(Step):
    src: int  # once it has run: that of the message
    tag: int
    waits: bool
    own_tag: int  # if it is not 0, the message gets this tag, so that no other receive takes it
    found: Header  # a copy, for the caller to free


@inline
def fill(request: Request, buffer: Buffer, peer: int, tag: int, flags: int) -> None:
    """Describe a request. With no array, its signature matches nothing, until a receive has made room."""
    request.buffer, request.peer, request.tag, request.flags = buffer, peer, tag, flags
    if flags & OBJECT and (buffer or flags & RECEIVES):
        request.signature = flags & (BYTES | PICKLED)
    else:
        request.signature = signature_of(buffer) << 1 | 1 if buffer else flags & RECEIVES | 2


# Posting


@inline
def flush_for(matcher: Matcher, state: PeerState) -> None:
    if state and state.records.first:
        flush(matcher, state)


@inline
def _note_poster(matcher: Matcher) -> None:
    if matcher.last_poster != gil.thread_number():
        matcher.last_poster, matcher.other_poster = gil.thread_number(), matcher.last_poster


@inline
def wake_sleepers(transport: Transport) -> None:
    """Let the communicator's other threads look again at what there is to wait for."""
    if atomic_load(transport.sleepers):
        wake(transport)


@compiled
def _post(matcher: Matcher, request: Request) -> None:
    _note_poster(matcher)
    if request.flags & RECEIVES:
        matching.post_receive(matcher, request, False)
    else:
        matching.post_send(matcher, request)
    flush_for(matcher, request.peer_state)


@inline
def post(transport: Transport, request: Request) -> None:
    locked(matcher_of(transport), address_of(_post), request.address)
    wake_sleepers(transport)


@inline
def _goes_at_once(matcher: Matcher, state: PeerState, buffer: Buffer) -> bool:
    if not state or not state.outflow.link.kind.in_place or buffer.size > EAGER_BYTES:
        return False
    if state.writing or state.records.first or not matching.has_credit(matcher, state):
        return False
    transport = matcher.transport
    if (
        transport.unfinished.value
        and buffer.contiguous
        and protocols.would_single_copy(transport, state.outflow.link, buffer.size)
    ):
        return False
    size = header_bytes(buffer.ndim, buffer.element.text_bytes) + buffer.size
    return rings.passable(state.outflow, size) == size


@compiled
def _send_if_at_once(matcher: Matcher, request: Request) -> None:
    state = matcher.by_rank[request.peer]
    if not _goes_at_once(matcher, state, request.buffer):
        return
    if request.buffer.size > rings.SHORT_STEP:
        request.is_on_stack = True
        _post(matcher, request)
        assert request.done.value
        return
    _note_poster(matcher)
    request.flags, request.done.value = EAGER, 1
    matching.charge(state, request)
    state.sent += 1
    state.moved += write_in_place(state, request, ENVELOPE, request.number)


@inline
def send_at_once(transport: Transport, buffer: Buffer, dst: int, tag: int) -> bool:
    """Send an array if that finishes now, so that nothing of it need last.

    Give False if it must be posted.
    """
    request = on_stack(Request)
    fill(request, buffer, dst, tag, 0)
    locked(matcher_of(transport), address_of(_send_if_at_once), request.address)
    return request.done.value != 0


@compiled
def cancel(transport: Transport, request: Request) -> bool:
    """Take a receive back unless it has been matched, and tell whether it is cancelled."""
    locked(matcher_of(transport), address_of(matching.cancel), request.address)
    wake_sleepers(transport)
    return request.match == CANCELLED


# Waiting


@inline
def set_awaited(waiter: Waiter, requests: Requests, count: int, any_one: bool) -> None:
    """Say what a wait is for, in case it stalls."""
    waiter.requests, waiter.request_count, waiter.awaits_any = requests.address, count, any_one
    waiter.awaited = waiter.transport.rank if requests[0].peer == ANY_SOURCE else requests[0].peer


@inline
def first_done(step: WaitStep) -> int:
    """Give the index of the first request that has finished, or -1."""
    for i in range(step.count):
        if is_over(step.requests[i]):
            return i
    return -1


@inline
def is_satisfied(step: WaitStep) -> bool:
    if step.any_one:
        return first_done(step) >= 0
    while step.over < step.count and is_over(step.requests[step.over]):
        step.over += 1
    return step.over == step.count


@compiled
def await_some(waiter: Waiter, step: WaitStep) -> None:
    events = matcher_of(waiter.transport).events
    seen = atomic_load(events)  # first, so that a request which finishes after the test is an event
    while not is_satisfied(step):
        set_awaited(
            waiter, Requests(step.requests.address + 8 * step.over), step.count - step.over, step.any_one
        )
        wait_until(waiter, events, seen + 1)
        seen = atomic_load(events)
    waiter.request_count = 0


@compiled
def poll_requests(waiter: Waiter, step: WaitStep) -> None:
    """Make one pass. A caller that finds nothing will ask again, so others get the core meanwhile."""
    if not advance(waiter, EVERYTHING):
        yield_core()


# Probing


@compiled
def _change_interest(matcher: Matcher, src: int, change: int) -> None:
    matcher.transport.unfinished.value += change
    atomic_store(matcher.registry.has_messages, 1)
    if src == ANY_SOURCE:
        matcher.wildcard_probes += change
    else:
        peer_state_of(matcher, src).interest += change


@compiled
def _look_for(matcher: Matcher, step: ProbeStep) -> None:
    """Copy the header of such a message if one has come, since another thread may receive it at any time."""
    state = matching.peer_with_unexpected(matcher, step.src, step.tag)
    if state:
        header = header_of(matching.unexpected_in(state, step.tag))
        size = header_bytes(header.ndim, header.text_bytes)
        step.src, step.found = state.peer, Header(allocate(size))
        copy_bytes(step.found.address, header.address, size)
        header.tag = step.own_tag if step.own_tag else header.tag


@compiled
def probe(waiter: Waiter, step: ProbeStep) -> None:
    matcher, request, requests = matcher_of(waiter.transport), on_stack(Request), on_stack(Requests, 1)
    request.peer, request.tag, request.is_probe, requests[0] = step.src, step.tag, True, request
    locked(matcher, address_of(_look_for), step.address)
    if step.found:
        return
    set_awaited(waiter, requests, 1, True)
    locked(matcher, address_of(_change_interest), request.peer, 1)
    advance(waiter, EVERYTHING)
    while True:
        seen = atomic_load(matcher.events)
        locked(matcher, address_of(_look_for), step.address)
        if step.found or not step.waits:
            break
        wait_until(waiter, matcher.events, seen + 1)
    locked(matcher, address_of(_change_interest), request.peer, -1)
    waiter.request_count = 0
