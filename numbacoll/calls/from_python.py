"""The builtins through which Python calls come in: `context(method, *arguments)`, bound to a `CommState`."""

from typing import NoReturn

from ..fused import recording
from ..jit.functions import callback, compiled, early, inline
from ..jit.intrinsics import (
    address_of,
    atomic_claim,
    atomic_load,
    atomic_release,
    copy_bytes,
    fails,
    on_stack,
    unwind,
)
from ..jit.structs import PyObject, Words
from ..pyobjects import capi as py
from ..pyobjects.arena import STACK_WORDS, Arena, allocate, begin_with, keep, release
from . import queue
from .call import BLOCKING, IN_STEP, INNER, OPEN, RECORDED, STARTED, Call, CommState
from .transaction import begin, bind, lower_if_needed, recover, run_call


@callback
def unavailable(comm_state: CommState) -> NoReturn:
    raise comm_state.owner.value.unavailable()


@inline
def transact(call: Call, body: int) -> PyObject:
    """Hold the communicator for `body(call)`, and release the call's arena.

    It gives the result; or for a call that lasts, the list that keeps it alive.
    """
    comm_state = call.comm_state
    if comm_state.unusable or not atomic_claim(comm_state.lock, 1):
        release(call.arena)
        unavailable(comm_state)
    raised = fails(comm_state.trace_python, call, body) if comm_state.trace_python else fails(body, call)
    error = recover(call) if raised else py.NULL
    atomic_release(comm_state.lock, 0)  # the next holder's claim acquires all that this one wrote
    result = py.NULL if error else py.new_reference(call.arena.held if call.is_on_heap else call.result)
    release(call.arena)
    if error:
        py.throw(error)
    return result


@inline
def _without_transaction(call: Call, body: int) -> PyObject:
    result = py.NULL if fails(body, call) else py.new_reference(call.result)
    release(call.arena)
    if not result:
        unwind()
    return result


@early
@compiled
def _after_started_calls(call: Call) -> None:
    started = call.comm_state.queue
    if queue.has_unjoined(call.comm_state):
        call.stage = OPEN  # they cannot be taken back
        queue.await_finished(call.comm_state, atomic_load(started.started))
        call.stage = IN_STEP
    call.engine.caller = call.address
    run_call(call)


@early
@compiled
def blocking(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    if recording.is_recording():
        return recorded(owner, args, count)
    call = on_stack(Call)
    begin_with(call.arena, on_stack(Words, STACK_WORDS).address)
    begin(call, CommState(py.as_word(owner)), BLOCKING, args)
    return transact(call, address_of(_after_started_calls))


@early
@compiled
def inner(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """For a part of a call that is under way. Its exceptions are that call's."""
    call = on_stack(Call)
    begin_with(call.arena, on_stack(Words, STACK_WORDS).address)
    begin(call, CommState(py.as_word(owner)), INNER, args)
    engine = call.engine
    signature, checked = engine.signature, engine.checked
    result = _without_transaction(call, address_of(run_call))
    engine.signature, engine.checked = signature, checked
    return result


@compiled
def validate(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """It only checks the arguments, which any thread may do at any time."""
    call = on_stack(Call)
    begin_with(call.arena, on_stack(Words, STACK_WORDS).address)
    begin(call, CommState(py.as_word(owner)), INNER, args)
    return _without_transaction(call, address_of(bind))


@compiled
def heap_call(owner: PyObject, mode: int, args: py.Objects, count: int) -> Call:
    """One that lives as long as its arena's list, at the start of the first item there."""
    arena = on_stack(Arena)
    call = Call(allocate(arena, Call.BYTES))
    copies = py.Objects(allocate(arena, 8 * count))
    for i in range(count):
        copies[i] = keep(arena, args[i])
    copy_bytes(call.arena.address, arena.address, Arena.BYTES)
    begin(call, CommState(py.as_word(owner)), mode, copies)
    call.is_on_heap = True
    return call


@callback
def _check_recordable(call: Call) -> None:
    call.comm_state.owner.value.check_recordable(call)


@callback
def _record(call: Call) -> None:
    call.comm_state.owner.value.record(call)


@compiled
def _bind_and_record(call: Call) -> None:
    _check_recordable(call)
    bind(call)
    _record(call)
    lower_if_needed(call)


@compiled
def recorded(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    body = address_of(_bind_and_record)
    return _without_transaction(heap_call(owner, RECORDED, args, count), body)


@compiled
def _bind_and_start(call: Call) -> None:
    bind(call)
    queue.add(call)


@compiled
def started(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Its last argument is a weak reference to the handle."""
    is_recording = recording.is_recording()
    body = address_of(_bind_and_record) if is_recording else address_of(_bind_and_start)
    call = heap_call(owner, STARTED, args, count)
    call.handle = args[count - 1]
    return _without_transaction(call, body) if is_recording else transact(call, body)
