"""While there is a trace, each entry point runs a call's body through one of these, which times it."""

from typing import Any

from ..jit.functions import callback, compiled, inline, text
from ..jit.intrinsics import atomic_load, atomic_release, call_at, fails, unwind
from ..pyobjects import capi as py
from ..system.linux import lock, now
from ..tracing.events import EVENTS, NO_PEER, Track
from ..transport import steps
from .call import COLLECTIVE, IN_STEP, MESSAGE, OPEN, REQUEST, STARTED, Call, CommState

_SPARE_EVENTS = 256
_POLL, _NAMED_BY_ARGUMENT = text("done"), text("a call")


@callback
def _flush(function: Any) -> None:
    function()


@inline
def _make_room(track: Track, call: Call) -> None:
    """Have a track written out if it is nearly full. What is left is for the calls of other threads."""
    if atomic_load(track.written) - atomic_load(track.taken) >= EVENTS - _SPARE_EVENTS:
        stage, call.stage = call.stage, OPEN  # a signal's exception may come here
        _flush(track.flush)
        call.stage = stage


@inline
def _begin(track: Track, call: Call) -> int:
    _make_room(track, call)
    return now()


@inline
def _size_of(call: Call) -> int:
    size, step = 0, call.first
    if call.pytree:
        leaf = call.pytree.first
        while leaf:
            size, leaf = size + (leaf.source.size if leaf.source else 0), leaf.next
    elif call.first_buffer:
        size = call.first_buffer.size
    else:
        while step:
            buffer = step.source if step.source else step.target
            size, step = size + (buffer.size if buffer and step.kind >= steps.REDUCE else 0), step.next
    return size


@inline
def _record(track: Track, call: Call, began: int, failed: bool) -> None:
    engine, waiter, scope, ended = call.engine, call.waiter, call.operation.scope, now()
    lock(track.lock)
    written = atomic_load(track.written)
    if written - atomic_load(track.taken) < EVENTS:
        event = track.events[written & (EVENTS - 1)]
        event.began, event.ended, event.failed, event.size = began, ended, failed, _size_of(call)
        event.name = call.args[0] if call.operation.name == _NAMED_BY_ARGUMENT else call.operation.name
        event.number = engine.status.entered if scope == COLLECTIVE and not failed else 0
        event.algorithm = engine.algorithm if event.number and call.first else py.NULL
        event.waited = waiter.waited if scope == MESSAGE or scope == REQUEST else 0
        event.peer = NO_PEER if waiter.waited_for == engine.rank else waiter.waited_for
        atomic_release(track.written, written + 1)
    atomic_release(track.lock, 0)


@compiled
def _of_python(call: Call, body: int) -> None:
    """Run and trace a call from Python.

    A started call is timed when it runs. One that gives False with no steps will be made again otherwise.
    """
    if call.mode == STARTED or call.operation.name == _POLL:
        call_at(body, call)
        return
    track = call.comm_state.track
    began = _begin(track, call)
    failed = fails(body, call)
    if call.first or call.result != py.FALSE:
        _record(track, call, began, failed)
    if failed:
        unwind()


@compiled
def _of_queue(call: Call, body: int) -> None:
    track = call.comm_state.background_track
    began = _begin(track, call)
    failed = fails(body, call)
    _record(track, call, began, failed)
    if failed:
        unwind()


@compiled
def _of_njit(call: Call, body: int, context: int, given: int) -> None:
    """Run and trace a call from `@njit` code. One that is handed to Python is timed there."""
    track = call.comm_state.track
    began = _begin(track, call)
    failed = fails(body, context, call, given)
    if failed or call.stage == IN_STEP:
        _record(track, call, began, failed)
    if failed:
        unwind()


def switch_on(comm_state: CommState, track: Track, background_track: Track) -> None:
    comm_state.track, comm_state.background_track, comm_state.engine.is_traced = track, background_track, True
    comm_state.trace_python, comm_state.trace_queue = _of_python.load(), _of_queue.load()
    comm_state.trace_njit = _of_njit.load()
