"""`Messenger` is a communicator's connections with their messages: it owns the matcher and explains waits."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from ..control.channel import Channel
from ..control.job import Job
from ..control.stall_diagnosis import Activity, Counts, Needs
from ..jit import lists
from ..jit.functions import compiled, load_with_callees, preloaded
from ..jit.structs import Array
from ..system import locks
from ..transport.connections import Connections
from ..transport.fabric import Network
from ..transport.link import ADDRESS, COLLECTIVES, MESSAGES
from ..transport.state import Transport, Waiter
from . import descriptions, polling
from .protocol import ANY_SOURCE, DATA, EAGER_BYTES, Header
from .receiver import HEADER
from .state import MISMATCHED, Matcher, PeerState, Record, Registry, Request, Requests, clear, stop

UNEXPECTED_BYTES = 8 << 20  # for all peers together
_LEAST_ALLOWANCE = 128 << 10
OTHER_THREADS_SECONDS = 10.0  # for which a thread that has never posted a message is taken to be about to

_registries: "weakref.WeakKeyDictionary[Job, Registry]" = weakref.WeakKeyDictionary()


@preloaded
@compiled
def _register(matcher: Matcher, is_open: bool) -> None:
    """Let the job's other communicators advance a matcher, or stop it for good."""
    locks.acquire(matcher.registry.lock)
    if is_open:
        lists.append(matcher.registry.matchers, matcher)
    else:
        lists.remove(matcher.registry.matchers, matcher)
    locks.release(matcher.registry.lock)
    if not is_open:
        stop(matcher)


def _items(items: lists.LinkedList) -> Iterator[lists.ListItem]:
    item = items.first
    while item:
        yield item
        item = item.next


def _awaited(waiter: Waiter) -> list[Request]:
    requests = Requests(waiter.requests).first(waiter.request_count)
    return [request for request in requests if request and not request.done.value]


class Messenger(Connections):
    def __init__(self, channel: Channel, transport: Transport, fabric: Network) -> None:
        super().__init__(channel, transport, fabric)
        # Whoever runs calls sets these. The first gives a collective's text, and its algorithm.
        self.describe_call: Callable[[Waiter], tuple[str, str | None]] = lambda waiter: ("joining", None)
        self.caller_is_waiting: Callable[[Waiter], bool] = lambda waiter: True
        self.has_background_messages: Callable[[], bool] = lambda: False
        self.other_threads_seconds = OTHER_THREADS_SECONDS
        self._registry = _registries.get(channel.job) or _registries.setdefault(channel.job, Registry.new())
        self.matcher = matcher = Matcher.new()
        matcher.transport, matcher.registry = transport, self._registry
        matcher.allowance = max(_LEAST_ALLOWANCE, UNEXPECTED_BYTES // max(1, channel.size - 1))
        matcher.by_rank = Array[PeerState](self.reserve(8 * channel.size))
        matcher.peer_states = Array[PeerState](self.reserve(8 * channel.size))
        transport.matcher, transport.poll_messages = matcher.address, polling.advance.pointer
        transport.job_has_messages = self._registry.has_messages
        self._mismatches: dict[int, str] = {}  # by a request's address: what its peer was doing
        self._is_registered = False
        channel.waits.counts = lambda: None if self.has_background_messages() else self._counts()

    def connect(self) -> None:
        super().connect()
        load_with_callees(locks.take, clear)  # the close must work even if no file can be read by then
        self.channel.before_goodbye.callback(self.stop)
        _register(self.matcher, True)
        self._is_registered = True

    @contextlib.contextmanager
    def _peer_states(self) -> Iterator[list[PeerState] | None]:
        """Hold the matcher's lock if it is free, and give the peers' states; or else None."""
        matcher = self.matcher
        if not matcher.peer_count:
            yield []
        elif locks.take(matcher.lock, False):
            try:
                yield None if matcher.is_stopped else matcher.peer_states.first(matcher.peer_count)
            finally:
                matcher.lock.value = 0
        else:
            yield None

    # Mismatches

    def on_mismatch(self, request: Request, header: Header) -> None:
        self._mismatches[request.address] = descriptions.text_of_peers(header, self.channel.rank)

    def describe_mismatch(self, *requests: Request) -> dict[int, str]:
        """Tell what this rank, and each peer that its call did not match, was doing."""
        notes = {self.channel.rank: list(map(descriptions.text_of, requests))}
        for request in requests:
            if request.match == MISMATCHED:
                notes.setdefault(request.matched_peer, []).append(self._mismatches.pop(request.address))
        return {rank: " and ".join(texts) for rank, texts in notes.items()}

    # Waits that have stalled. Each is asked about on its own thread.

    def _other_posters(self) -> set[int]:
        return {self.matcher.last_poster, self.matcher.other_poster} - {0, threading.get_ident()}

    def progress_of(self, waiter: Waiter) -> int:
        """Count messages as progress too, but not those that other threads could keep up for ever."""
        matcher = self.matcher
        if self._other_posters():
            states = [request.peer_state for request in _awaited(waiter) if request.peer_state]
        else:
            states = matcher.peer_states.first(matcher.peer_count)
        return waiter.progress + sum(state.moved for state in states)

    def is_final(self, waiter: Waiter, seconds: float) -> bool:
        """Tell whether nothing in this process will post a message before a wait ends that has lasted so."""
        if not self.caller_is_waiting(waiter) or self.has_background_messages() > (waiter == self.transport):
            return False
        current = threading.current_thread()
        others = [thread for thread in self.channel.job.likely_threads() if thread is not current]
        if current.name.startswith("numbacoll-"):  # it runs a started call, for which one of those waits
            return len(others) <= 1
        if self._other_posters() & {thread.ident for thread in threading.enumerate()}:
            return False
        return not others or seconds > self.other_threads_seconds

    def _needs(self, waiter: Waiter, requests: list[Request]) -> Needs:
        peers = [request.peer_state.peer if request.peer_state else request.peer for request in requests]
        groups = [peers] if waiter.awaits_any else [[peer] for peer in peers]
        everyone = list(range(self.channel.size))
        return [everyone if ANY_SOURCE in group else sorted(set(group)) for group in groups]

    def _counts(self) -> Counts | None:
        with self._peer_states() as states:
            return (
                None
                if states is None
                else [
                    [state.peer, -1, -2]
                    if state.writing or state.records.first or state.stage != HEADER
                    else [state.peer, state.sent, state.heard]
                    for state in states
                ]
            )

    def _check_connections(self, waiter: Waiter, requests: list[Request]) -> None:
        """Raise if a connection has ended without which the wait cannot."""
        by_rank = self.matcher.by_rank
        lost = [
            state.peer
            for request in requests
            if (state := request.peer_state or (request.peer != ANY_SOURCE and by_rank[request.peer]))
            and (state.inflow.has_ended or (state.outflow.has_ended and bool(state.writing)))
        ]
        if lost and (not waiter.awaits_any or len(lost) == len(requests)):
            raise self.channel.cause(lost[0])

    def activity_of(self, waiter: Waiter, before: Activity | None, since: float) -> Activity | None:
        if self.matcher.is_stopped:
            raise self.channel.abort("a call was interrupted").error()
        events = self.matcher.events.value
        counts = self._counts() if self.is_final(waiter, time.monotonic() - since) else None
        entered, requests = self.channel.status.entered, _awaited(waiter)
        if waiter.request_count and (not requests or events != self.matcher.events.value):
            return None
        if not requests:
            text, algorithm = (before.call, before.algorithm) if before else self.describe_call(waiter)
            return Activity(entered, text, None, counts, algorithm=algorithm)
        self._check_connections(waiter, requests)
        text = descriptions.text_of_wait(requests, waiter.awaits_any)
        return Activity(entered, text, self._needs(waiter, requests), counts)

    # The end

    def has_callers(self) -> bool:
        mine = self.transport.rank_headers[self.transport.index]
        return bool(
            mine.callers.value or (self.transport.host_count > 1 and self.transport.remote_callers.value)
        )

    def overtaken_sends(self) -> list[Request]:
        """List the small sends that had no credit, and that a later one to the same peer has passed."""
        found = []
        with self._peer_states() as states:
            for state in states or []:
                records = [Record(x.address) for x in (*_items(state.records), state.writing) if x]
                sends = [Request(x.address) for x in _items(state.uncleared)] + [
                    r.request for r in records if r.kind == DATA
                ]
                found += [
                    r
                    for r in sends
                    if r.number < state.last_through and r.buffer and r.buffer.size <= EAGER_BYTES
                ]
        return found

    def has_single_copy_pending(self) -> bool:
        states = self.matcher.peer_states.first(self.matcher.peer_count)
        return any(state.writing and state.written.header.source_address & ADDRESS for state in states)

    def stop(self) -> None:
        """Leave the requests and their memory alone from now on, after a failure or before the close."""
        if self._is_registered:
            self._is_registered = False
            _register(self.matcher, False)
        self.detach(COLLECTIVES)
        self.detach(MESSAGES)

    def clear(self) -> int:
        """Free the memory of messages after `stop`, and count those that came and were never received."""
        return clear(self.matcher) if self.matcher.peer_count else 0
