"""The steps of posted messages: posting one, waiting for some, and probing."""

from ..jit.functions import compiled, inline
from ..jit.intrinsics import atomic_add, atomic_load, on_stack
from ..system.linux import yield_core
from ..transport.progress import advance, wait_until, wake
from ..transport.state import Transport
from ..transport.steps import Step
from . import matching, polling
from .matching import NO_REQUEST
from .sender import flush
from .state import ANY_SOURCE, Header, Matcher, Request, Requests, header_of, matcher_of


class WaitStep(Step):
    requests: Requests
    count: int
    any_one: bool  # of them is enough
    over: int  # how many from the first are known to be


class ProbeStep(Step):
    src: int  # once it has run: that of the message
    tag: int
    waits: bool
    found: Header


@inline
def is_over(request: Request) -> bool:
    return not request or atomic_load(request.done) != 0


@inline
def set_awaited(transport: Transport, requests: Requests, count: int, any_one: bool) -> None:
    matcher = matcher_of(transport)
    matcher.awaited, matcher.awaited_count, matcher.awaits_any = requests, count, any_one
    transport.awaited = transport.rank if requests[0].peer == ANY_SOURCE else requests[0].peer


@inline
def flush_for(matcher: Matcher, request: Request) -> None:
    if request and request.peer_state and request.peer_state.records.first:
        flush(matcher, request.peer_state)


@inline
def post_request(transport: Transport, request: Request) -> None:
    """isend or irecv, by the thread that has the engine."""
    polling.post(matcher_of(transport), request, False)
    flush_for(matcher_of(transport), request)


@inline
def first_done(step: WaitStep) -> int:
    """-1 if none is."""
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
def await_some(transport: Transport, step: WaitStep) -> None:
    matcher = matcher_of(transport)
    events = atomic_load(matcher.events)  # first; see `interrupt`
    while not is_satisfied(step) and not atomic_load(matcher.interrupters):
        unfinished = Requests(step.requests.address + 8 * step.over)
        set_awaited(transport, unfinished, step.count - step.over, step.any_one)
        wait_until(transport, matcher.events, events + 1)
        events = atomic_load(matcher.events)
    matcher.awaited_count = 0


@compiled
def interrupt(transport: Transport, change: int) -> None:
    """From another thread: 1 when it wants the engine, and -1 once it has it.

    The event comes last. So a waiter either sees the count, or has read `events` before it grew.
    """
    matcher = matcher_of(transport)
    atomic_add(matcher.interrupters, change)
    if change > 0:
        atomic_add(matcher.events, 1)
        wake(transport)


@compiled
def poll_requests(transport: Transport, step: WaitStep) -> None:
    """One round. A caller that finds nothing will ask again, so others get the core meanwhile."""
    if not advance(transport, True):
        yield_core()


@compiled
def probe(transport: Transport, step: ProbeStep) -> None:
    matcher, request, requests = matcher_of(transport), on_stack(Request), on_stack(Requests, 1)
    request.peer, request.tag, requests[0], matcher.probe = step.src, step.tag, request, request
    set_awaited(transport, requests, 1, True)
    transport.unfinished += 1
    peer_state = matching.peer_with_unexpected(matcher, step.src, step.tag)
    if not peer_state:
        advance(transport, True)
        peer_state = matching.peer_with_unexpected(matcher, step.src, step.tag)
    while not peer_state and step.waits:
        wait_until(transport, matcher.events, matcher.events.value + 1)
        peer_state = matching.peer_with_unexpected(matcher, step.src, step.tag)
    transport.unfinished -= 1
    matcher.probe, matcher.awaited_count = NO_REQUEST, 0
    if peer_state:
        step.src, step.found = peer_state.peer, header_of(matching.unexpected_in(peer_state, step.tag))
