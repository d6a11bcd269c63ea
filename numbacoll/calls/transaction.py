"""Takes a call from its arguments to its result, and is the one place where its exceptions end up.

A call is bound, and then runs in one or two phases: the second is bound by its `resume`, once the first has
brought the sizes. Blocking, started and compiled calls all go through `run_phases`.

All of it is compiled, so Python's signal handlers run only before it, after it, or inside a callback.
An exception therefore either finds the ranks in step, or passes through `recover`.
"""

from typing import Any, NoReturn

from ..backends.dispatch import dispatch_to_backend
from ..collectives.check import are_brief, run_checked
from ..jit.functions import callback, code_of, compiled, inline, preloaded, text
from ..jit.intrinsics import address_of, atomic_load, atomic_store, call_at, fails, mix, on_stack, unwind
from ..jit.structs import PyObject
from ..pyobjects import autograd
from ..pyobjects import capi as py
from ..pyobjects.arena import adopt
from ..system import gil
from ..transport import steps
from ..transport.callbacks import drop_gil, end_stall, keeping_gil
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
    RECORDED,
    REQUEST,
    STARTED,
    Call,
    CommState,
    Operation,
    is_foreign,
)

_HANDLE_ERROR = text("handle_error")
_ATTEMPTS = 100  # at handling an error, each of which a further signal's exception may cut short


@callback
def _prepare_for_messages(comm_state: CommState) -> None:
    comm_state.owner.value.prepare_for_messages()


@callback
def _raise_unreported(comm_state: CommState) -> None:
    comm_state.owner.value.background.raise_dropped()


@callback
def raise_failure(comm_state: CommState) -> NoReturn:
    raise comm_state.owner.value.failure()


@inline
def open_call(call: Call, comm_state: CommState, mode: int, operation: Operation) -> None:
    """Begin a call that is all zeros. One on messages has its own waiter, so it needs no other to be idle."""
    engine = call.engine = comm_state.engine
    call.comm_state, call.mode, call.operation = comm_state, mode, operation
    call.signature, call.root, call.result, call.ranks = operation.signature, EVERY_RANK, py.NONE, engine.size
    call.has_check = operation.scope == COLLECTIVE
    call.uncounted, call.waiter = call.has_check and mode != INNER, engine
    if operation.scope == MESSAGE or operation.scope == REQUEST:
        call.waiter, call.own_waiter.transport = call.own_waiter, engine


@inline
def begin(call: Call, comm_state: CommState, mode: int, args: py.Objects) -> None:
    """Begin a call from Python, whose first argument is the operation."""
    open_call(call, comm_state, mode, Operation(py.as_word(args[0])))
    call.args = py.Objects(args.address + 8)


@preloaded
@compiled
def bind(call: Call) -> None:
    """Check the arguments, and turn them into steps.

    It needs the GIL, and changes nothing of the caller's.
    """
    operation, comm_state = call.operation, call.comm_state
    if operation.scope != LOCAL and call.mode != RECORDED and call.mode != INNER:
        if atomic_load(call.engine.status.failed):
            raise_failure(comm_state)
        call.stage = BINDING
        if comm_state.has_unreported and operation.scope != REQUEST:
            _raise_unreported(comm_state)
    if not operation.bind.code and operation.scope == MESSAGE:
        _prepare_for_messages(comm_state)
    call_at(code_of(operation.bind), call)


@inline
def lower_if_needed(call: Call) -> None:
    """Hand the steps to another library, if that takes the call's arrays."""
    if is_foreign(call, call.first_buffer) and call.mode != INNER and not call.takes_own_links:
        router, drivers, size = call.comm_state.router, call.comm_state.drivers, call.engine.size
        dispatch_to_backend(
            router, drivers, call, call.first_buffer, size, call.mode == STARTED, call.mode == RECORDED
        )


@inline
def tell_autograd(call: Call) -> None:
    if call.arena.tensors and call.mode != INNER:
        autograd.note_call(call.arena, call.arena.tensors, not call.is_for_pytorch)


@preloaded
@compiled
def _run_steps(call: Call) -> None:
    waiter, engine = call.waiter, call.engine
    waiter.last_poll, waiter.progress = 0, waiter.progress + 1
    if call.uncounted:
        engine.status.entered += 1
    call.uncounted, call.stage = False, OPEN
    if call.has_check:
        run_checked(
            engine, call.first, mix(call.signature, call.sharing) | 1 if call.sharing else call.signature
        )
    else:
        steps.run(waiter, call.first)
    if waiter.has_stalled:
        end_stall(waiter)


@inline
def _call_with_gil(call: Call, function: int) -> None:
    """Call a function that needs the GIL, between two phases. It may make calls of its own."""
    had_gil, call.waiter.has_gil, state = call.waiter.has_gil, False, gil.ensure_gil()
    raised = fails(function, call)
    gil.restore_gil(state)
    call.waiter.has_gil = had_gil
    if raised:
        unwind()


@callback
def _raise_unless_harmless(call: Call, error: Any) -> None:
    call.comm_state.owner.value.raise_unless_harmless(call, error)


@compiled
def _forgive_sharing(call: Call) -> None:
    """Take the exception that is set. Raise, unless the ranks differ only in sharing that harms no output."""
    _raise_unless_harmless(call, adopt(call.arena, py.take_exception()))
    call.sharing = 0


@compiled
def _run_and_forgive(call: Call) -> None:
    forgive = address_of(_forgive_sharing)  # before an exception is set
    if fails(address_of(_run_steps), call):
        _call_with_gil(call, forgive)
        _run_steps(call)


@compiled
def _resume(call: Call) -> None:
    call.first, call.has_check = steps.Step(0), False
    call_at(call.resume, call)
    lower_if_needed(call)
    if call.mode != STARTED:  # otherwise the thread that waits for it does so
        tell_autograd(call)


@preloaded
@compiled
def run_phases(call: Call) -> None:
    """Run a bound call, up to its `finish`. It needs no GIL, and takes that between two phases."""
    if call.mode != INNER:
        call.waiter.caller = call.address
        if call.has_check:
            call.engine.algorithm = py.NULL
    if call.pytree and call.root != EVERY_RANK:
        _run_and_forgive(call)
    else:
        _run_steps(call)
    if call.resume:
        _call_with_gil(call, address_of(_resume))
        if not are_brief(call.engine, call.first):
            drop_gil(call.waiter)
        if call.first:
            _run_steps(call)
    call.stage = IN_STEP


@inline
def run_from_python(call: Call) -> None:
    """Run a bound call to its result, on a thread that has the GIL."""
    lower_if_needed(call)
    tell_autograd(call)
    if not (call.first or call.has_check):
        call.stage = IN_STEP
    elif call.keeps_gil or (call.mode != INNER and are_brief(call.engine, call.first)):
        keeping_gil(call.waiter, address_of(run_phases), call.address)
    else:
        gil.without_gil(address_of(run_phases), call.address)
    if call.finish:
        call_at(call.finish, call)


@inline
def recover(call: Call, is_queued: bool = False) -> PyObject:
    """Take the exception that is set, and give the one for the caller. It needs the GIL, and never raises.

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
