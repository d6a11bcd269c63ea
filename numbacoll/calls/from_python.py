"""The builtins through which Python's calls come in, as `entry(operation, *arguments)` on a `CommState`."""

from typing import NoReturn

from ..fused import recording
from ..jit.functions import callback, compiled, inline, preloaded
from ..jit.intrinsics import (
    address_of,
    atomic_add,
    atomic_claim,
    atomic_load,
    atomic_release,
    copy_bytes,
    fails,
    on_stack,
    unwind,
    zero_bytes,
)
from ..jit.structs import PyObject, Words, round_up
from ..pyobjects import capi as py
from ..pyobjects.arena import STACK_WORDS, Arena, allocate, begin_with, keep, release
from . import queue
from .call import (
    BLOCKING,
    COLLECTIVE,
    INNER,
    LOCAL,
    MESSAGE,
    OPEN,
    RECORDED,
    REQUEST,
    STARTED,
    Call,
    CommState,
    is_foreign,
)
from .transaction import begin, bind, lower_if_needed, recover, run_from_python, tell_autograd

_ARENA_OFFSET = round_up(Call.BYTES, 16)
CALL_WORDS = _ARENA_OFFSET // 8 + STACK_WORDS


@callback
def unavailable(comm_state: CommState) -> NoReturn:
    raise comm_state.owner.value.unavailable()


@inline
def _enter(call: Call) -> bool:
    """Take the communicator's lock. A call on requests only counts itself in, so that `close` sees it."""
    comm_state = call.comm_state
    if call.operation.scope != REQUEST:
        return not comm_state.unusable and atomic_claim(comm_state.lock, 1)
    atomic_add(comm_state.visitors, 1)  # and only then look; `Dispatcher.close` does the reverse
    if comm_state.unusable:
        atomic_add(comm_state.visitors, -1)
        return False
    return True


@inline
def _leave(call: Call) -> None:
    if call.operation.scope == REQUEST:
        atomic_add(call.comm_state.visitors, -1)
    else:
        atomic_release(call.comm_state.lock, 0)  # the next owner's claim acquires all that this one wrote


@inline
def _transact(call: Call, body: int, takes_lock: bool) -> PyObject:
    comm_state = call.comm_state
    if takes_lock and not _enter(call):
        release(call.arena)
        unavailable(comm_state)
    raised = fails(comm_state.trace_python, call, body) if comm_state.trace_python else fails(body, call)
    error = recover(call) if raised else py.NULL
    if takes_lock:
        _leave(call)
    result = py.NULL if error else py.new_reference(call.arena.held if call.is_on_heap else call.result)
    release(call.arena)
    if error:
        py.throw(error)
    return result


@inline
def transact(call: Call, body: int) -> PyObject:
    """Run `body(call)` as one transaction, and release the call's arena.

    It gives the result; or for a call on the heap, the list that keeps that alive.
    """
    return _transact(call, body, True)


@inline
def _without_transaction(call: Call, body: int) -> PyObject:
    result = py.NULL if fails(body, call) else py.new_reference(call.result)
    release(call.arena)
    if not result:
        unwind()
    return result


@inline
def begin_on_stack(room: Words, owner: PyObject, mode: int, args: py.Objects) -> Call:
    """Begin a call in `CALL_WORDS` of the caller's stack, which also hold the start of its arena."""
    call = Call(room.address)
    zero_bytes(call.address, Call.BYTES)
    begin_with(call.arena, call.address + _ARENA_OFFSET)
    begin(call, CommState(py.as_word(owner)), mode, args)
    return call


@compiled
def heap_call(owner: PyObject, mode: int, args: py.Objects, count: int) -> Call:
    """Begin a call that lasts as long as its arena's list, at the start of the first item there."""
    arena = on_stack(Arena)
    call = Call(allocate(arena, Call.BYTES))
    copies = py.Objects(allocate(arena, 8 * count))
    for i in range(count):
        copies[i] = keep(arena, args[i])
    copy_bytes(call.arena.address, arena.address, Arena.BYTES)
    begin(call, CommState(py.as_word(owner)), mode, copies)
    call.is_on_heap = True
    return call


@inline
def _await_started_calls(call: Call) -> None:
    if queue.has_unjoined(call.comm_state):
        stage, call.stage = call.stage, OPEN  # they cannot be taken back
        queue.await_finished(call.comm_state, atomic_load(call.comm_state.queue.started))
        call.stage = stage
    call.engine.caller = call.address  # for a back end, which names its work


@preloaded
@compiled
def _run_blocking(call: Call) -> None:
    """Run a call in its turn. A message waits only for what may have messages too, or another library's."""
    scope = call.operation.scope
    if scope == COLLECTIVE or scope == LOCAL:
        _await_started_calls(call)
    bind(call)
    if scope == MESSAGE and (is_foreign(call, call.first_buffer) or queue.has_program(call.comm_state.queue)):
        _await_started_calls(call)
    run_from_python(call)


@preloaded
@compiled
def blocking(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    if recording.is_recording():
        return recorded(owner, args, count)
    return transact(
        begin_on_stack(on_stack(Words, CALL_WORDS), owner, BLOCKING, args), address_of(_run_blocking)
    )


@preloaded
@compiled
def _run_inner(call: Call) -> None:
    bind(call)
    run_from_python(call)


@preloaded
@compiled
def inner(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Make a part of a call that is under way. Its exceptions are that call's."""
    call = begin_on_stack(on_stack(Words, CALL_WORDS), owner, INNER, args)
    engine, is_collective = call.engine, call.has_check
    signature, checked = engine.signature, engine.checked
    result = _without_transaction(call, address_of(_run_inner))
    if is_collective:
        engine.signature, engine.checked = signature, checked
    return result


@compiled
def in_callback(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Make a blocking call from a started one's callback, whose thread has the engine without the lock."""
    call = begin_on_stack(on_stack(Words, CALL_WORDS), owner, BLOCKING, args)
    call.engine.caller = call.address
    return _transact(call, address_of(_run_inner), False)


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
    lower_if_needed(call)
    tell_autograd(call)
    queue.add(call)


@compiled
def started(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Put a call into the queue. The last argument is a weak reference to its handle."""
    is_recording = recording.is_recording()
    body = address_of(_bind_and_record) if is_recording else address_of(_bind_and_start)
    call = heap_call(owner, STARTED, args, count)
    call.handle = args[count - 1]
    return _without_transaction(call, body) if is_recording else transact(call, body)
