"""Started calls run in order: on the background thread, or on a thread that waits for them if it comes first.

Waking the background thread costs more than a small call does. So while calls keep coming it sleeps briefly,
and is woken only for a large one; the thread that waits usually finds its small call still in the queue.
"""

from ..collectives.check import are_brief
from ..control.channel import TICK_NANOSECONDS
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import (
    address_of,
    atomic_add,
    atomic_claim,
    atomic_load,
    atomic_release,
    atomic_store,
    call_at,
    fails,
    unwind,
)
from ..jit.structs import PyObject
from ..pyobjects import capi as py
from ..pyobjects.arena import keep
from ..system import gil
from ..system.linux import SECOND, futex_wait, futex_wake, lock, now, yield_core
from ..transport.progress import YIELD_NANOSECONDS
from ..transport.shm.event_count import finish_wait, notify, prepare_wait
from .call import IN_STEP, Call, CallQueue, CommState
from .transaction import raise_failure, recover, run_phases, tell_autograd

_SLEEP_NANOSECONDS = 500_000
_SHORT_SLEEPS = 20  # with no new call, before it sleeps until it is woken


@inline
def _drop_finished(queue: CallQueue) -> None:
    """Free the calls that have finished, with the GIL.

    The count goes first, since freeing a call's arrays may run any code.
    """
    if atomic_load(queue.finished) != queue.dropped:
        lock(queue.lock)  # a free-threaded Python has no GIL
        count = atomic_load(queue.finished) - queue.dropped
        queue.dropped += count
        atomic_release(queue.lock, 0)
        py.replace_items(queue.owners, 0, count, py.NULL)


@inline
def is_idle(queue: CallQueue) -> bool:
    """Tell whether every started call has finished.

    The owner of the communicator's lock then has the engine.
    """
    return atomic_load(queue.finished) == atomic_load(queue.started)


@inline
def has_program(queue: CallQueue) -> bool:
    return atomic_load(queue.finished) < queue.after_programs


@compiled
def wake(queue: CallQueue) -> None:
    atomic_add(queue.work.epoch, 1)
    futex_wake(queue.work.epoch)


@callback
def _start_thread(comm_state: CommState) -> None:
    comm_state.owner.value.background.start_thread()


@compiled
def add(call: Call) -> None:
    """Queue a call, with the communicator's lock. Once this returns, the call belongs to whoever runs it."""
    queue = call.comm_state.queue
    if not queue.has_thread:
        _start_thread(call.comm_state)
    waker, is_brief = address_of(wake), not call.resume and are_brief(call.engine, call.first)
    _drop_finished(queue)
    py.append(queue.owners, call.arena.held)
    call.stage, call.number = IN_STEP, atomic_load(queue.started)
    lock(queue.lock)
    if queue.first:
        queue.last.next = call
    else:
        queue.first = call
    queue.last = call
    atomic_release(queue.lock, 0)
    atomic_add(queue.started, 1)  # and only then look for a sleeper; see `event_count`
    if not is_brief or atomic_load(queue.work.waiters):
        call_at(waker, queue)


@compiled
def _run(call: Call) -> None:
    if atomic_load(call.engine.status.failed):
        raise_failure(call.comm_state)
    run_phases(call)


@compiled
def ask_for_callbacks(call: Call) -> bool:
    """Have the runner call back once a call has run. It gives False if that is too late."""
    queue = call.comm_state.queue
    lock(queue.lock)
    is_in_time = call.has_callbacks = not call.is_over
    atomic_release(queue.lock, 0)
    if is_in_time:  # whoever waits for a callback does not run the call
        wake(queue)
    return is_in_time


@inline
def _take_callbacks(queue: CallQueue, call: Call) -> bool:
    lock(queue.lock)
    has_callbacks, call.has_callbacks, call.is_over = call.has_callbacks, False, not call.has_callbacks
    atomic_release(queue.lock, 0)
    return has_callbacks


@callback
def _call_back(call: Call) -> None:
    call.comm_state.owner.value.background.call_back(call.number)


@compiled
def _run_callbacks(call: Call) -> None:
    _call_back(call)


@compiled
def _finish_callbacks(call: Call, interruption: PyObject) -> PyObject:
    """Run a call's callbacks, and give any exception that has cut one short, or else the `interruption`."""
    body = address_of(_run_callbacks)
    while fails(body, call):
        gil_state = gil.ensure_gil()
        if interruption:
            py.decref(interruption)
        interruption = py.take_exception()
        gil.restore_gil(gil_state)
    return interruption


@compiled
def _run_next(queue: CallQueue, is_background: bool) -> bool:
    """Run the next call, without the GIL. It gives False if there is none, or another thread is running one.

    A call's exception is kept for its handle. One that is not the call's own, such as Ctrl-C, is raised too.
    """
    body = address_of(_run)
    if atomic_load(queue.finished) == atomic_load(queue.started) or not atomic_claim(queue.runner, 1):
        return False
    interruption = py.NULL
    if atomic_load(queue.finished) != atomic_load(queue.started):
        lock(queue.lock)
        call = queue.first
        queue.first = call.next
        atomic_release(queue.lock, 0)
        call.engine.in_background = is_background and queue.leaves_core and queue.awaited <= call.number
        if (
            fails(call.comm_state.trace_queue, call, body)
            if call.comm_state.trace_queue
            else fails(body, call)
        ):
            gil_state = gil.ensure_gil()
            error = recover(call, is_queued=True)
            call.error = call.error if call.error else keep(call.arena, error)
            if error == call.error:
                py.decref(error)
            else:
                interruption = error
            gil.restore_gil(gil_state)
        call.engine.in_background = False
        while _take_callbacks(queue, call):
            interruption = _finish_callbacks(call, interruption)
        atomic_add(queue.finished, 1)  # releases the call's results; it may be freed from now on
    atomic_store(queue.runner, 0)
    notify(queue.done)
    if interruption:
        gil_state = gil.ensure_gil()
        py.set_exception(interruption)
        gil.restore_gil(gil_state)
        unwind()
    return True


@inline
def _await_runner(queue: CallQueue, count: int) -> None:
    """Wait until the thread that runs calls lets go, unless that many have finished."""
    epoch = prepare_wait(queue.done)
    if atomic_load(queue.runner) and atomic_load(queue.finished) < count:
        futex_wait(queue.done.epoch, epoch, TICK_NANOSECONDS)
    finish_wait(queue.done)


@callback
def hear_signals() -> None:
    """Entering Python runs their handlers."""


@compiled
def _help_until(queue: CallQueue, count: int) -> None:
    began = 0
    while atomic_load(queue.finished) < count:
        if not _run_next(queue, False):
            began = began if began else now()
            if now() - began < YIELD_NANOSECONDS:
                yield_core()
            else:
                hear_signals()
                _await_runner(queue, count)


@callback
def _join(comm_state: CommState, count: int) -> None:
    comm_state.router.value.gpu.started.join(count)


@inline
def has_unjoined(comm_state: CommState) -> bool:
    """Tell whether a blocking call must first wait for started ones, or let a GPU's streams do so."""
    return (
        comm_state.queue.dropped != atomic_load(comm_state.queue.started)
        or py.list_size(comm_state.unjoined) != 0
    )


@compiled
def await_finished(comm_state: CommState, count: int) -> None:
    """Wait with the GIL until that many calls have finished, and order their callers' streams behind them."""
    queue = comm_state.queue
    if atomic_load(queue.finished) < count:
        queue.awaited, comm_state.engine.in_background = count, False  # this thread's core is free
        gil.without_gil(address_of(_help_until), queue.address, count)
    if py.list_size(comm_state.unjoined):
        _join(comm_state, count)
    _drop_finished(queue)


@compiled
def _serve(queue: CallQueue) -> None:
    sleeps = seen = 0
    while True:
        epoch, started = atomic_load(queue.work.epoch), atomic_load(queue.started)
        sleeps, seen = sleeps + 1 if started == seen else 0, started
        if atomic_load(queue.closing):
            return
        if atomic_load(queue.finished) < started:
            if not _run_next(queue, True):
                _await_runner(queue, started)
        elif sleeps < (1 if queue.leaves_core else _SHORT_SLEEPS):  # each interrupts a busy core
            futex_wait(queue.work.epoch, epoch, _SLEEP_NANOSECONDS)
        else:
            prepare_wait(queue.work)
            if atomic_load(queue.started) == started:
                futex_wait(queue.work.epoch, epoch, 3600 * SECOND)
            finish_wait(queue.work)


@compiled
def serve(queue: CallQueue) -> None:
    """Run calls on the background thread, until the queue is closing."""
    gil.without_gil(address_of(_serve), queue.address)


@inline
def call_in(held: PyObject) -> Call:
    return Call(py.bytearray_start(py.list_item(held, 0)))


@callback
def _raise_if_lost(comm_state: CommState) -> None:
    if comm_state.router.value.has_lost_work():
        raise comm_state.owner.value.failure()


@compiled
def result_of(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Wait for a started call, and give its result or raise its error.

    It is a builtin that takes what the entry point gave.
    """
    comm_state, call = CommState(py.as_word(owner)), call_in(args[0])
    if comm_state.unusable and atomic_load(comm_state.queue.finished) <= call.number:
        raise_failure(comm_state)
    await_finished(comm_state, call.number + 1)
    if call.error:
        py.throw(py.new_reference(call.error))
    if atomic_load(comm_state.engine.status.failed):
        _raise_if_lost(comm_state)
    if call.resume and not call.is_taken:
        tell_autograd(call)
    call.is_taken = True
    if call.finish:
        call_at(call.finish, call)
        call.finish = 0
    return py.new_reference(call.result)


@compiled
def is_finished(held: PyObject) -> bool:
    call = call_in(held)
    return atomic_load(call.comm_state.queue.finished) > call.number
