"""Binds isend and irecv, and the calls that wait for them. None of these waits for a started call."""

from typing import Any, NoReturn

from .. import errors
from ..buffers.buffer import NO_BUFFER, Buffer
from ..control.channel import TICK_NANOSECONDS
from ..jit.functions import callback, compiled, inline, text
from ..jit.intrinsics import address_of, atomic_load, call_at, on_stack
from ..jit.structs import PyObject
from ..p2p import blocking, polling
from ..p2p.blocking import NO_PEER
from ..p2p.requests import WaitStep, await_some, is_satisfied, poll_requests, post_request
from ..p2p.state import MISMATCHED, RECEIVES, REFUSED, Request, Requests, matcher_of
from ..pyobjects import capi as py
from ..pyobjects.arena import adopt, allocate
from ..pyobjects.describe import OUT, X, describe, writeable
from ..pyobjects.work import add_step
from ..system import gil
from ..system.linux import futex_wait, now
from ..transport import progress, steps
from ..transport.shm.event_count import finish_wait, prepare_wait
from ..transport.shm.rings import SHORT_STEP
from . import addressing, queue
from .addressing import dst_of, src_of, tag_of
from .call import IN_STEP, OPEN, OUTSIDE, REQUEST, Call, CommState, method
from .transaction import bind, execute, is_foreign, raise_failure

MAX_RECEIVES = 1 << 16
_REFUSED_RECEIVE = text("a refused irecv")
_CALL_BYTES = 4096  # about what a posted call holds besides its array


@callback
def _staged(call: Call, buffer: Buffer, receives: bool) -> Any:
    return call.comm_state.router.value.stage(buffer, receives)


@callback
def _buffer_of(staged: Any) -> Buffer:
    return staged.buffer


@callback
def _upload(staged: Any) -> None:
    staged.upload()


@compiled
def _unstage(call: Call) -> None:
    _upload(call.staged)


@inline
def deliver(call: Call) -> None:
    """Take a receive's payload to its GPU array, once, if it has come. It needs the GIL."""
    if call and call.finish and has_succeeded(Request(call.argument)):
        finish, call.finish = call.finish, 0
        call_at(finish, call)


@compiled
def _on_own_links(call: Call, buffer: Buffer, receives: bool) -> Buffer:
    """Give what stands for an array that a blocking call would hand to another library."""
    call.staged = adopt(call.arena, _staged(call, buffer, receives))
    if call.staged == py.NONE:
        return buffer
    call.finish = address_of(_unstage) if receives else 0
    return _buffer_of(call.staged)


@inline
def _add_request(call: Call, buffer: Buffer, peer: int, tag: int, flags: int) -> Request:
    if is_foreign(call, buffer):
        buffer = _on_own_links(call, buffer, flags & RECEIVES != 0)
    request = Request(allocate(call.arena, Request.BYTES))
    blocking.fill(request, buffer, peer, tag, flags)
    call.argument, call.first_buffer = request.address, buffer
    return request


@compiled
def _isend(call: Call) -> None:
    """In a call that does not last, it gives True if that was enough."""
    dst, tag = dst_of(call, call.args[1]), tag_of(call.args[2], True)
    source = NO_BUFFER if dst == NO_PEER else describe(call.arena, call.args[0], X, only_moves=True)
    if source and call.is_on_heap:
        _add_request(call, source, dst, tag, 0)
    elif not call.is_on_heap:
        call.stage, call.first_buffer = OPEN, source
        is_over = not source or (
            not is_foreign(call, source) and send_at_once(call.comm_state, source, dst, tag)
        )
        call.result = py.TRUE if is_over else py.FALSE


@compiled
def _irecv(call: Call) -> None:
    src, tag, call.result = src_of(call, call.args[1]), tag_of(call.args[2], False), call.args[0]
    if src != NO_PEER and call.result == py.NONE:
        request = _add_request(call, NO_BUFFER, src, tag, RECEIVES)
        request.make_room, request.owner = address_of(addressing.make_room), call.address
    elif src != NO_PEER:
        target = writeable(describe(call.arena, call.result, OUT, only_moves=True))
        _add_request(call, target, src, tag, RECEIVES)


@compiled
def _refused(call: Call) -> None:
    """It takes a bad message's place. For the array, it takes the reason as bytes."""
    receives, reason = call.method.name == _REFUSED_RECEIVE, call.args[0]
    peer = src_of(call, call.args[1]) if receives else dst_of(call, call.args[1])
    flags = REFUSED | (RECEIVES if receives else 0)
    request = _add_request(call, NO_BUFFER, peer, tag_of(call.args[2], not receives), flags)
    request.text, request.text_bytes = py.bytes_start(reason), py.bytes_size(reason)


@inline
def _has_engine(comm_state: CommState) -> bool:
    """A started call that has failed may have left it in any state."""
    is_idle = queue.is_idle(comm_state.queue)
    if atomic_load(comm_state.engine.status.failed):
        raise_failure(comm_state)
    return is_idle


@inline
def post(comm_state: CommState, request: Request) -> None:
    """For the communicator's holder."""
    if _has_engine(comm_state):
        post_request(comm_state.engine, request)
    else:
        polling.defer(matcher_of(comm_state.engine), request)
        progress.wake(comm_state.engine)


@inline
def send_at_once(comm_state: CommState, buffer: Buffer, dst: int, tag: int) -> bool:
    """False if it must be posted instead."""
    if not _has_engine(comm_state) or not polling.goes_at_once(matcher_of(comm_state.engine), dst, buffer):
        return False
    request = on_stack(Request)
    blocking.fill(request, buffer, dst, tag, 0)
    if buffer.size <= SHORT_STEP:
        polling.send_in_place(matcher_of(comm_state.engine), request)
    else:
        request.is_on_stack = True
        post_request(comm_state.engine, request)
    return True


@inline
def _weight_of(request: Request) -> int:
    return _CALL_BYTES + (request.buffer.size if request.buffer and not request.make_room else 0)


@inline
def has_succeeded(request: Request) -> bool:
    return not request or (atomic_load(request.done) != 0 and request.match != MISMATCHED)


@callback
def _review(comm_state: CommState) -> Request:
    return comm_state.request_table.value.review()


@compiled
def _hold_back(call: Call) -> None:
    requests = on_stack(Requests, 1)
    forget_succeeded(call.comm_state)
    requests[0] = _review(call.comm_state)
    add_wait(call, address_of(await_some), requests, 1, True)
    while requests[0]:
        gil.without_gil(address_of(attend), call.address)
        requests[0] = _review(call.comm_state)


@callback
def _too_many() -> NoReturn:
    raise errors.Error(f"{MAX_RECEIVES} posted receives are unfinished; wait for some first")


@compiled
def bind_and_post(call: Call) -> None:
    comm_state = call.comm_state
    bind(call)
    if comm_state.posted_bytes > comm_state.review_at:
        _hold_back(call)
    request = Request(call.argument)
    if request and request.flags & RECEIVES and comm_state.posted_receives == MAX_RECEIVES:
        forget_succeeded(comm_state)
        if comm_state.posted_receives == MAX_RECEIVES:
            _too_many()
    if request:
        call.stage = OPEN
        post(comm_state, request)
    if not has_succeeded(request):
        address_of(forget)  # `close` must work with no descriptor to spare
        call.next, call.is_listed = comm_state.posted, True
        if comm_state.posted:
            comm_state.posted.previous = call
        comm_state.posted = call
        py.incref(call.arena.held)
        call.weight = _weight_of(request)
        comm_state.posted_bytes += call.weight
        comm_state.posted_receives += request.flags & RECEIVES != 0
    else:
        deliver(call)
    call.stage = IN_STEP


@compiled
def forget(call: Call) -> None:
    """Once its request has finished, the handle alone keeps it."""
    if call.is_listed:
        call.is_listed = False
        call.comm_state.posted_bytes -= call.weight
        call.comm_state.posted_receives -= Request(call.argument).flags & RECEIVES != 0
        if call.previous:
            call.previous.next = call.next
        else:
            call.comm_state.posted = call.next
        if call.next:
            call.next.previous = call.previous
        py.decref(call.arena.held)


@compiled
def deliver_arrived(call: Call) -> None:
    """`deliver`, for Python."""
    deliver(call)


@compiled
def forget_succeeded(comm_state: CommState) -> None:
    call = comm_state.posted
    while call:
        after = call.next
        if has_succeeded(Request(call.argument)):
            deliver(call)
            forget(call)
        call = after


@inline
def result_of(call: Call) -> PyObject:
    """Once it has succeeded."""
    request = Request(call.argument)
    if call.is_listed:
        forget(call)
    return request.buffer.given if request and request.make_room else call.result


# Waiting. The door gives these their requests.


@inline
def add_wait(call: Call, run: int, requests: Requests, count: int, any_one: bool = False) -> None:
    step = WaitStep(add_step(call, steps.MESSAGE, run, NO_BUFFER, NO_BUFFER, WaitStep.BYTES).address)
    step.requests, step.count, step.any_one = requests, count, any_one


@compiled
def _wait_any(call: Call) -> None:
    add_wait(call, address_of(await_some), Requests(0), 0, True)


@compiled
def _wait_all(call: Call) -> None:
    add_wait(call, address_of(await_some), Requests(0), 0, False)


@compiled
def _poll(call: Call) -> None:
    add_wait(call, address_of(poll_requests), Requests(0), 0, True)


@compiled
def attend(call: Call) -> None:
    """Without the GIL. While there are started calls, the thread that runs them advances the messages."""
    started, step, began = call.comm_state.queue, WaitStep(call.first.address), 0
    call.stage = OPEN
    while not is_satisfied(step) and not _has_engine(call.comm_state):
        queue.wake(started)
        if step.run == address_of(poll_requests):
            return
        began, epoch = began if began else now(), prepare_wait(started.done)
        futex_wait(started.done.epoch, epoch, min((now() - began) // 4, TICK_NANOSECONDS))
        finish_wait(started.done)
        queue.hear_signals()
    if not is_satisfied(step):
        call.engine.caller = call.address
        execute(call)


ISEND = method("isend", _isend, REQUEST, OUTSIDE)  # takes `x, dst, tag`
IRECV = method("irecv", _irecv, REQUEST, OUTSIDE)
REFUSED_SEND = method("a refused isend", _refused, REQUEST, OUTSIDE)
REFUSED_RECEIVE = method(_REFUSED_RECEIVE.value, _refused, REQUEST, OUTSIDE)
WAIT_ANY = method("wait_any", _wait_any, REQUEST)
WAIT_ALL = method("wait", _wait_all, REQUEST)
POLL = method("done", _poll, REQUEST)
