"""The builtins through which Python calls come in: `door(method, *arguments)`, bound to a `Shared`."""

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
from .call import BLOCKING, IN_STEP, INNER, OPEN, RECORDED, STARTED, Call, Shared
from .transaction import begin, bind, conduct, lower_if_needed, recover


@callback
def unavailable(shared: Shared) -> NoReturn:
    raise shared.owner.value.unavailable()


@inline
def transact(call: Call, body: int) -> PyObject:
    """Hold the communicator for `body(call)`, and release the call's arena.

    It gives the result; or for a call that lasts, the list that keeps it alive.
    """
    shared = call.shared
    if shared.unusable or not atomic_claim(shared.holder, 1):
        release(call.arena)
        unavailable(shared)
    raised = fails(shared.trace_python, call, body) if shared.trace_python else fails(body, call)
    error = recover(call) if raised else py.NULL
    atomic_release(shared.holder, 0)  # the next holder's claim acquires all that this one wrote
    result = py.NULL if error else py.new_reference(call.arena.held if call.lasts else call.result)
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
    started = call.shared.queue
    if queue.has_unjoined(call.shared):
        call.stage = OPEN  # they cannot be taken back
        queue.await_finished(call.shared, atomic_load(started.started))
        call.stage = IN_STEP
    call.engine.caller = call.address
    conduct(call)


@early
@compiled
def blocking(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    if recording.is_recording():
        return recorded(owner, args, count)
    call = on_stack(Call)
    begin_with(call.arena, on_stack(Words, STACK_WORDS).address)
    begin(call, Shared(py.as_word(owner)), BLOCKING, args)
    return transact(call, address_of(_after_started_calls))


@early
@compiled
def inner(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """For a part of a call that is under way. Its exceptions are that call's."""
    call = on_stack(Call)
    begin_with(call.arena, on_stack(Words, STACK_WORDS).address)
    begin(call, Shared(py.as_word(owner)), INNER, args)
    engine = call.engine
    signature, checked = engine.signature, engine.checked
    result = _without_transaction(call, address_of(conduct))
    engine.signature, engine.checked = signature, checked
    return result


@compiled
def rehearsed(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """It only checks the arguments, which any thread may do at any time."""
    call = on_stack(Call)
    begin_with(call.arena, on_stack(Words, STACK_WORDS).address)
    begin(call, Shared(py.as_word(owner)), INNER, args)
    return _without_transaction(call, address_of(bind))


@compiled
def lasting_call(owner: PyObject, mode: int, args: py.Objects, count: int) -> Call:
    """One that lives as long as its arena's list, at the start of the first item there."""
    arena = on_stack(Arena)
    call = Call(allocate(arena, Call.BYTES))
    copies = py.Objects(allocate(arena, 8 * count))
    for i in range(count):
        copies[i] = keep(arena, args[i])
    copy_bytes(call.arena.address, arena.address, Arena.BYTES)
    begin(call, Shared(py.as_word(owner)), mode, copies)
    call.lasts = True
    return call


@callback
def _check_recordable(call: Call) -> None:
    call.shared.owner.value.check_recordable(call)


@callback
def _record(call: Call) -> None:
    call.shared.owner.value.record(call)


@compiled
def _bind_and_record(call: Call) -> None:
    _check_recordable(call)
    bind(call)
    _record(call)
    lower_if_needed(call)


@compiled
def recorded(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    body = address_of(_bind_and_record)
    return _without_transaction(lasting_call(owner, RECORDED, args, count), body)


@compiled
def _bind_and_start(call: Call) -> None:
    bind(call)
    queue.add(call)


@compiled
def started(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Its last argument is a weak reference to the handle."""
    is_recording = recording.is_recording()
    body = address_of(_bind_and_record) if is_recording else address_of(_bind_and_start)
    call = lasting_call(owner, STARTED, args, count)
    call.handle = args[count - 1]
    return _without_transaction(call, body) if is_recording else transact(call, body)
