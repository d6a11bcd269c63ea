"""`enter`: one call of a user's compiled code, as one transaction. It does not need the GIL."""

import sys

from ...fused import recording
from ...jit.functions import callback, compiled, constant
from ...jit.intrinsics import address_of, atomic_claim, atomic_load, atomic_release, fails, on_stack
from ...pyobjects import capi as py
from ...pyobjects.arena import release
from ...system import gil
from ...system.linux import roughly_now
from ...transport.callbacks import keeping_gil
from .. import queue
from ..call import BLOCKING, IN_STEP, MESSAGE, OPEN, POSTED, REQUEST, Call
from ..from_python import unavailable
from ..transaction import open_call, recover, run_phases
from . import abi, binders, handles, numbers
from .abi import NO_THREAD, Arguments
from .state import Context

_ERRORS = constant("errors of compiled callers", abi.ERRORS)
_POLL_NANOSECONDS = 4_000_000  # a loop of quick calls lets signals and the control thread in only this often


@compiled
def _run_call(context: Context, call: Call, given: Arguments) -> None:
    """Bind and run the call. Its stage is still OPEN afterwards if Python must make it."""
    comm_state = call.comm_state
    if given.method == abi.WAIT:
        handles.wait(context, call, given)
    elif comm_state.has_backend or atomic_load(call.engine.status.failed) or recording.is_recording():
        return
    elif call.mode == POSTED:
        if not handles.post(context, call, given):
            return
    elif comm_state.has_unreported or queue.has_unjoined(comm_state):
        return
    elif (
        binders.message(context, call, given)
        if call.operation.scope == MESSAGE
        else binders.collective(context, call, given)
    ):
        run_phases(call)
    else:
        return
    call.stage = IN_STEP
    if call.has_scalars:
        numbers.finish(context, call, given)


@compiled
def _run_call_with_gil(context: Context, call: Call, given: Arguments) -> None:
    if call.waiter != call.engine or queue.is_idle(call.comm_state.queue):
        keeping_gil(call.waiter, address_of(_run_call), context.address, call.address, given.address)
    else:
        gil.without_gil(address_of(_run_call), context.address, call.address, given.address)


@compiled
def _handle_error(call: Call, raised: bool) -> None:
    """Pass the call's exception to the dispatcher. It needs the GIL."""
    error = recover(call) if raised else py.NULL
    atomic_release(call.comm_state.lock, 0)
    release(call.arena)
    if error:
        py.throw(error)


@callback
def _call_from_python(context: Context, given: Arguments) -> None:
    context.owner.value.call(given)


@compiled
def transact(context: Context, given: Arguments, thread: int) -> None:
    comm_state, call, handle_error = context.comm_state, on_stack(Call), address_of(_handle_error)
    if given.method != abi.WAIT and roughly_now() - context.last_poll > _POLL_NANOSECONDS:
        context.last_poll = roughly_now()
        queue.hear_signals()
    may_wait = given.method != abi.ISEND and given.method != abi.IRECV
    body = (
        address_of(_run_call_with_gil)
        if may_wait and gil.thread_with_gil() == thread
        else address_of(_run_call)
    )
    if comm_state.unusable or not atomic_claim(comm_state.lock, 1):
        unavailable(comm_state)
    operation = context.operations[given.method]
    open_call(call, comm_state, POSTED if operation.scope == REQUEST else BLOCKING, operation)
    call.arena.free, call.arena.end, call.stage = (
        context.scratch,
        context.scratch + context.scratch_bytes,
        OPEN,
    )
    traced = comm_state.trace_njit
    raised = fails(traced, call, body, context, given) if traced else fails(body, context, call, given)
    if raised or call.arena.held:
        gil.with_gil(handle_error, call.address, raised)
    else:
        atomic_release(comm_state.lock, 0)  # the next owner's claim acquires all that this one wrote
    if call.stage == OPEN:
        _call_from_python(context, given)


@callback
def _refuse_thread(context: Context) -> None:
    """Raise for a call that has come from a prange, through a function that was compiled before."""
    context.comm_state.owner.value.channel.abort(abi.IN_PRANGE)
    print(f"numbacoll: {abi.IN_PRANGE}", file=sys.stderr)


@compiled
def enter(context: Context, given: Arguments) -> int:
    thread = gil.this_thread()
    if not thread:  # an exception would have nowhere to be kept
        _refuse_thread(context)
        return NO_THREAD
    if not fails(context.transact, context, given, thread):
        return abi.DONE
    state = gil.ensure_gil()
    error, key = py.take_exception(), py.new_int(gil.thread_number())
    py.set_dict_item(_ERRORS, key, error)
    py.decref(key)
    py.decref(error)
    gil.restore_gil(state)
    return abi.RAISED
