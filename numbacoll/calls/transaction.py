"""A call from its arguments to its result, and the one place where its exceptions end up.

All of it is compiled, so Python's signal handlers run only before it, after it, or inside a callback.
An exception therefore either finds the ranks in step, or passes through `recover`.
"""

from typing import NoReturn

from ..backends.dispatch import dispatch_to_backend
from ..buffers.buffer import Buffer
from ..collectives import check
from ..jit.functions import callback, compiled, early, inline, text
from ..jit.intrinsics import address_of, atomic_load, atomic_store, call_at, on_stack
from ..jit.structs import PyObject
from ..pyobjects import autograd
from ..pyobjects import capi as py
from ..system import gil
from ..transport import steps
from ..transport.callbacks import keeping_gil
from ..transport.shm import abort_flag
from ..transport.steps import EVERY_RANK
from .call import (
    BINDING,
    COLLECTIVE,
    IN_STEP,
    INNER,
    LOCAL,
    MESSAGE,
    OPEN,
    POSTED,
    RECORDED,
    REQUEST,
    STARTED,
    Call,
    CommState,
    Method,
)

_HANDLE_ERROR = text("handle_error")
_ATTEMPTS = 100  # at settling, each of which a further signal's exception may cut short


@callback
def _load_binder(comm_state: CommState, method: Method) -> int:
    if method.scope == MESSAGE:
        comm_state.owner.value.prepare_for_messages()
    method.bind = method.binder.value.load()
    return method.bind


@callback
def _raise_unreported(comm_state: CommState) -> None:
    comm_state.owner.value.background.raise_dropped()


@callback
def raise_failure(comm_state: CommState) -> NoReturn:
    raise comm_state.owner.value.failure()


@inline
def open_call(call: Call, comm_state: CommState, mode: int, method: Method) -> None:
    call.comm_state, call.engine, call.mode, call.method = comm_state, comm_state.engine, mode, method
    call.signature, call.root, call.result = call.method.signature, EVERY_RANK, py.NONE
    call.has_check, call.ranks = call.method.scope == COLLECTIVE, call.engine.size
    call.uncounted = call.has_check and mode != INNER


@inline
def begin(call: Call, comm_state: CommState, mode: int, args: py.Objects) -> None:
    """The first of a door's arguments is the method."""
    open_call(call, comm_state, mode, Method(py.as_word(args[0])))
    call.args = py.Objects(args.address + 8)


@inline
def is_foreign(call: Call, buffer: Buffer) -> bool:
    """Tell whether that array is one that another library takes."""
    return bool(buffer) and (call.comm_state.has_backend or buffer.device != 0)


@inline
def lower_if_needed(call: Call) -> None:
    """Arrays that another library takes."""
    if is_foreign(call, call.first_buffer) and call.mode != INNER and call.mode != POSTED:
        comm_state, size = call.comm_state, call.engine.size
        dispatch_to_backend(
            comm_state.router,
            comm_state.drivers,
            call,
            call.first_buffer,
            size,
            call.mode == STARTED,
            call.mode == RECORDED,
        )


@inline
def _tell_autograd(call: Call) -> None:
    if call.arena.tensors and call.mode != INNER:
        autograd.note_call(call.arena, call.arena.tensors, not call.is_for_pytorch)


@early
@compiled
def bind(call: Call) -> None:
    """Check the arguments, and turn them into steps. Nothing that the caller can see changes yet."""
    method, comm_state = call.method, call.comm_state
    if method.scope != LOCAL and call.mode != RECORDED and call.mode != INNER:
        if atomic_load(call.engine.status.failed):
            raise_failure(comm_state)
        call.stage = BINDING
        if comm_state.has_unreported and method.scope != REQUEST:
            _raise_unreported(comm_state)
    call_at(method.bind if method.bind else _load_binder(comm_state, method), call)
    if call.mode != RECORDED:
        lower_if_needed(call)
        _tell_autograd(call)


@early
@compiled
def execute(call: Call) -> None:
    """Run the steps. It needs no GIL."""
    engine = call.engine
    engine.last_poll, engine.progress = 0, engine.progress + 1
    engine.status.entered += call.uncounted
    call.uncounted, call.stage = False, OPEN
    if call.has_check:
        check.run_checked(engine, call.first, call.signature)
    else:
        steps.run(engine, call.first)
    engine.status.stalled = False


@inline
def _execute_from_python(call: Call) -> None:
    if call.keeps_gil or (call.mode != INNER and check.are_brief(call.engine, call.first)):
        keeping_gil(call.engine, address_of(execute), call.address)
    else:
        gil.without_gil(address_of(execute), call.address)


@early
@compiled
def run_call(call: Call) -> None:
    """A blocking call, once the engine is this thread's."""
    bind(call)
    if call.first or call.has_check:
        _execute_from_python(call)
    if call.resume:
        call.first, call.has_check = steps.Step(0), False
        call_at(call.resume, call)
        lower_if_needed(call)
        _tell_autograd(call)
        if call.first:
            _execute_from_python(call)
    call.stage = IN_STEP
    if call.finish:
        call_at(call.finish, call)


@inline
def recover(call: Call, is_queued: bool = False) -> PyObject:
    """Take the exception that is set, and give the one for the caller. It never raises.

    `Dispatcher.handle_error` brings the ranks back in step, or tells them that this one has given up.
    """
    args = on_stack(py.Objects, 5)
    args[0], args[1], args[2] = call.comm_state.owner, py.take_exception(), py.new_int(call.address)
    handled = py.NULL
    for attempt in range(_ATTEMPTS):
        args[3], args[4] = py.TRUE if is_queued else py.FALSE, py.TRUE if attempt else py.FALSE
        handled = py.try_method(_HANDLE_ERROR, args, 5)
        replacement = handled if handled else py.take_exception()
        py.decref(args[1])
        args[1] = replacement
        if handled:
            break
    py.decref(args[2])
    if not handled and call.stage != IN_STEP and not call.comm_state.unusable:
        # Python cannot run at all, as at the limit of recursion. The next call or the close tells the others.
        atomic_store(call.engine.status.failed, 1)
        abort_flag.declare(call.engine)
    return args[1]
