"""`enter`: one call of a user's compiled code, as one transaction. It does not need the GIL."""

import sys

from ...fused import recording
from ...jit.functions import callback, compiled, constant, inline
from ...jit.intrinsics import address_of, atomic_claim, atomic_load, atomic_release, call_at, fails, on_stack
from ...pyobjects import capi as py
from ...pyobjects.arena import release
from ...system import gil
from ...system.linux import roughly_now
from ...transport.callbacks import keeping_gil
from .. import queue
from ..call import BLOCKING, IN_STEP, OPEN, POSTED, Call
from ..from_python import unavailable
from ..transaction import execute, open_call, recover
from . import abi, binders, handles, numbers
from .abi import NO_THREAD, Arguments
from .binders import Door

_ERRORS = constant("errors of compiled callers", abi.ERRORS)
_LOOK_NANOSECONDS = 4_000_000  # a loop of quick calls lets signals and the control thread in only this often


@inline
def _binder_for(method: int) -> int:
    """Each is compiled only when it is first needed."""
    if method >= abi.SEND:
        return address_of(binders.message)
    if method == abi.ALLREDUCE or method == abi.REDUCE or method == abi.SCAN:
        return address_of(binders.reduction)
    if method == abi.BARRIER or method == abi.BROADCAST:
        return address_of(binders.barrier) if method == abi.BARRIER else address_of(binders.broadcast)
    return address_of(binders.reduce_scatter) if method == abi.REDUCE_SCATTER else address_of(binders.gather)


@compiled
def _conduct(door: Door, call: Call, given: Arguments) -> None:
    """The call's stage is still OPEN afterwards if Python must make it."""
    shared = call.shared
    if given.method == abi.WAIT:
        handles.wait(door, call, given)
    elif shared.has_backend or atomic_load(call.engine.standing.failed) or recording.is_recording():
        return
    elif call.mode == POSTED:
        if not handles.post(door, call, given):
            return
    elif shared.has_unreported or queue.has_unjoined(shared):
        return
    elif call_at(_binder_for(given.method), door, call, given):
        call.engine.caller = call.address
        execute(call)
    else:
        return
    call.stage = IN_STEP
    if call.has_scalars:
        numbers.finish(door, call, given)


@compiled
def _conduct_with_gil(door: Door, call: Call, given: Arguments) -> None:
    if queue.is_idle(call.shared.queue):
        keeping_gil(call.engine, address_of(_conduct), door.address, call.address, given.address)
    else:
        gil.without_gil(address_of(_conduct), door.address, call.address, given.address)


@compiled
def _settle(call: Call, raised: bool) -> None:
    """With the GIL."""
    error = recover(call) if raised else py.NULL
    atomic_release(call.shared.holder, 0)
    release(call.arena)
    if error:
        py.throw(error)


@callback
def _call_from_python(door: Door, given: Arguments) -> None:
    door.owner.value.call(given)


@compiled
def transact(door: Door, given: Arguments, thread: int) -> None:
    shared, call, settle = door.shared, on_stack(Call), address_of(_settle)
    if given.method != abi.WAIT and roughly_now() - door.last_look > _LOOK_NANOSECONDS:
        door.last_look = roughly_now()
        queue.hear_signals()
    may_wait = given.method != abi.ISEND and given.method != abi.IRECV
    body = (
        address_of(_conduct_with_gil)
        if may_wait and gil.thread_with_gil() == thread
        else address_of(_conduct)
    )
    if shared.unusable or not atomic_claim(shared.holder, 1):
        unavailable(shared)
    open_call(call, shared, POSTED if given.method >= abi.ISEND else BLOCKING, door.methods[given.method])
    call.arena.free, call.arena.end, call.stage = door.scratch, door.scratch + door.scratch_bytes, OPEN
    traced = shared.trace_njit
    raised = fails(traced, call, body, door, given) if traced else fails(body, door, call, given)
    if raised or call.arena.held:
        gil.with_gil(settle, call.address, raised)
    else:
        atomic_release(shared.holder, 0)  # the next holder's claim acquires all that this one wrote
    if call.stage == OPEN:
        _call_from_python(door, given)


@callback
def _refuse_thread(door: Door) -> None:
    """It has come from a prange, through a function that was compiled before."""
    door.shared.owner.value.channel.abort(abi.IN_PRANGE)
    print(f"numbacoll: {abi.IN_PRANGE}", file=sys.stderr)


@compiled
def enter(door: Door, given: Arguments) -> int:
    thread = gil.this_thread()
    if not thread:  # an exception would have nowhere to be kept
        _refuse_thread(door)
        return NO_THREAD
    if not fails(door.transact, door, given, thread):
        return abi.DONE
    state = gil.ensure_gil()
    error, key = py.take_exception(), py.new_int(gil.thread_number())
    py.set_dict_item(_ERRORS, key, error)
    py.decref(key)
    py.decref(error)
    gil.restore_gil(state)
    return abi.RAISED
