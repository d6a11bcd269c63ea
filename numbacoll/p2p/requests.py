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
from .state import ANY_SOURCE, Header, Office, Request, Requests, header_of, office_of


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
    office = office_of(transport)
    office.awaited, office.awaited_count, office.awaits_any = requests, count, any_one
    transport.awaited = transport.rank if requests[0].peer == ANY_SOURCE else requests[0].peer


@inline
def flush_for(office: Office, request: Request) -> None:
    if request and request.box and request.box.records.first:
        flush(office, request.box)


@inline
def post_request(transport: Transport, request: Request) -> None:
    """isend or irecv, by the thread that has the engine."""
    polling.post(office_of(transport), request, False)
    flush_for(office_of(transport), request)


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
    office = office_of(transport)
    events = atomic_load(office.events)  # first; see `interrupt`
    while not is_satisfied(step) and not atomic_load(office.interrupters):
        unfinished = Requests(step.requests.address + 8 * step.over)
        set_awaited(transport, unfinished, step.count - step.over, step.any_one)
        wait_until(transport, office.events, events + 1)
        events = atomic_load(office.events)
    office.awaited_count = 0


@compiled
def interrupt(transport: Transport, change: int) -> None:
    """From another thread: 1 when it wants the engine, and -1 once it has it.

    The event comes last. So a waiter either sees the count, or has read `events` before it grew.
    """
    office = office_of(transport)
    atomic_add(office.interrupters, change)
    if change > 0:
        atomic_add(office.events, 1)
        wake(transport)


@compiled
def poll_requests(transport: Transport, step: WaitStep) -> None:
    """One round. A caller that finds nothing will ask again, so others get the core meanwhile."""
    if not advance(transport, True):
        yield_core()


@compiled
def probe(transport: Transport, step: ProbeStep) -> None:
    office, request, requests = office_of(transport), on_stack(Request), on_stack(Requests, 1)
    request.peer, request.tag, requests[0], office.probe = step.src, step.tag, request, request
    set_awaited(transport, requests, 1, True)
    transport.unfinished += 1
    box = matching.box_with_early(office, step.src, step.tag)
    if not box:
        advance(transport, True)
        box = matching.box_with_early(office, step.src, step.tag)
    while not box and step.waits:
        wait_until(transport, office.events, office.events.value + 1)
        box = matching.box_with_early(office, step.src, step.tag)
    transport.unfinished -= 1
    office.probe, office.awaited_count = NO_REQUEST, 0
    if box:
        step.src, step.found = box.peer, header_of(matching.early_in(box, step.tag))
