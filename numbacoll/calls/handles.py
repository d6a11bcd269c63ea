"""The builtins behind isend, irecv and their handles. In Python, they would take longer than the message."""

from typing import Any, NoReturn

from .. import errors
from ..buffers.buffer import NO_BUFFER
from ..fused import recording
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of, on_stack, unwind
from ..jit.structs import PyObject, Words
from ..p2p import requests
from ..p2p.protocol import RECEIVES
from ..p2p.requests import WaitStep, await_some, first_done, is_satisfied, poll_requests
from ..p2p.state import Request, Requests, is_over
from ..pyobjects import capi as py
from ..pyobjects.arena import adopt, allocate
from ..pyobjects.work import add_step
from ..system import gil
from ..transport import steps
from ..transport.callbacks import keeping_gil
from . import from_python, queue
from .background import Handle
from .bind import posted
from .call import IN_STEP, OPEN, POSTED, REQUEST, Call, CommState, operation
from .from_python import CALL_WORDS
from .transaction import bind, run_phases, tell_autograd

MAX_RECEIVES = 1 << 16


class _Handle(py.ObjectHeader):
    """The slots of a `Handle`, which Python sorts by name."""

    call: PyObject
    communicator: PyObject
    owner: PyObject


def _check_slots() -> None:
    sample: Handle[None] = Handle()
    sample._call, sample._communicator, sample._owner = [], object(), object()
    given = sample._call, sample._communicator, sample._owner
    seen = _Handle(id(sample))
    if [seen.call.address, seen.communicator.address, seen.owner.address] != list(map(id, given)):
        raise ImportError("numbacoll does not know how this build of Python lays out its objects")


_check_slots()


@inline
def add_wait(call: Call, run: int, awaited: Requests, count: int, any_one: bool = False) -> None:
    step = WaitStep(add_step(call, steps.MESSAGE, run, NO_BUFFER, NO_BUFFER, WaitStep.BYTES).address)
    step.requests, step.count, step.any_one = awaited, count, any_one


# Posting


@compiled
def _forget_succeeded(call: Call) -> None:
    found = adopt(call.arena, py.new_list(0))
    posted.list_posted(call.comm_state, found)
    for i in range(py.list_size(found)):
        other = queue.call_in(py.list_item(found, i))
        if posted.has_succeeded(Request(other.argument)):
            posted.deliver(other)
            posted.forget(other)
    py.replace_items(found, 0, py.list_size(found), py.NULL)


@callback
def _review(comm_state: CommState, kept: Any) -> Request:
    return comm_state.request_table.value.review(kept)


@compiled
def _hold_back(call: Call) -> None:
    """Wait for the oldest sends, for as long as those whose handles are gone keep too much alive."""
    oldest, kept = on_stack(Requests, 1), adopt(call.arena, py.new_list(0))
    _forget_succeeded(call)
    oldest[0] = _review(call.comm_state, kept)
    add_wait(call, address_of(await_some), oldest, 1, True)
    while oldest[0]:
        gil.without_gil(address_of(run_phases), call.address)
        oldest[0] = _review(call.comm_state, kept)


@callback
def _too_many() -> NoReturn:
    raise errors.Error(f"{MAX_RECEIVES} posted receives are unfinished; wait for some first")


@compiled
def _bind_and_post(call: Call) -> None:
    comm_state = call.comm_state
    bind(call)
    tell_autograd(call)
    if comm_state.posted_bytes > comm_state.review_at:
        _hold_back(call)
    request = Request(call.argument)
    if request and request.flags & RECEIVES and comm_state.posted_receives >= MAX_RECEIVES:
        _forget_succeeded(call)
        if comm_state.posted_receives >= MAX_RECEIVES:
            _too_many()
    if request:
        call.stage = OPEN
        posted.remember(call)  # first, since another thread may advance it at once
        requests.post(call.engine, request)
        if posted.has_succeeded(request):
            posted.forget(call)
            posted.deliver(call)
    call.stage = IN_STEP


@compiled
def post(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Post a message, and give its handle. The last argument is the communicator, which that keeps open."""
    if recording.is_recording():
        return from_python.recorded(owner, args, count)  # which refuses
    body, comm_state = address_of(_bind_and_post), CommState(py.as_word(owner))
    call = from_python.heap_call(owner, POSTED, args, 2)
    call.args = py.Objects(args.address + 8)  # only the array is needed once it is bound
    held, request = from_python.transact(call, body), Request(call.argument)
    kind = comm_state.allocating_handle_type if request and request.make_room else comm_state.handle_type
    handle = _Handle(py.allocate_object(kind, 0).address)
    if not handle:
        py.decref(held)
        unwind()
    handle.call, handle.communicator = held, py.new_reference(args[count - 1])
    handle.owner = py.new_reference(comm_state.request_table)
    if call.is_listed and not request.flags & RECEIVES:
        call.handle = adopt(call.arena, py.weak_reference(PyObject(handle.address), py.NULL))
    return PyObject(handle.address)


@compiled
def _bind_and_send(call: Call) -> None:
    bind(call)
    call.stage = IN_STEP


@compiled
def send(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Do as `post` for an isend, which is often over at once, and then needs no call or handle of its own."""
    if not recording.is_recording():
        call = from_python.begin_on_stack(on_stack(Words, CALL_WORDS), owner, POSTED, args)
        py.decref(from_python.transact(call, address_of(_bind_and_send)))
        if call.result == py.TRUE:
            return py.new_reference(call.comm_state.sent)
    return post(owner, args, count)


# Waiting


@inline
def _call_of(handle: PyObject) -> Call:
    held = _Handle(handle.address).call
    return queue.call_in(held) if py.list_size(held) else Call(0)


@compiled
def _bind_wait_any(call: Call) -> None:
    add_wait(call, address_of(await_some), Requests(0), 0, True)


@compiled
def _bind_wait_all(call: Call) -> None:
    add_wait(call, address_of(await_some), Requests(0), 0, False)


@compiled
def _bind_poll(call: Call) -> None:
    add_wait(call, address_of(poll_requests), Requests(0), 0, True)


@compiled
def _bind_last_wait(call: Call) -> None:
    """Take the address of an array of requests, and their count."""
    add_wait(call, address_of(await_some), Requests(py.as_word(call.args[0])), py.as_word(call.args[1]))


LAST_WAIT = operation("close", _bind_last_wait, REQUEST)
WAIT_ANY = operation("wait_any", _bind_wait_any, REQUEST)
WAIT_ALL = operation("wait", _bind_wait_all, REQUEST)
POLL = operation("done", _bind_poll, REQUEST)


@compiled
def _bind_and_wait(call: Call) -> None:
    bind(call)
    handles, step = call.args[0], WaitStep(call.first.address)
    step.count = py.tuple_size(handles)
    step.requests = Requests(allocate(call.arena, 8 * step.count))
    for i in range(step.count):
        other = _call_of(py.tuple_item(handles, i))
        step.requests[i] = Request(other.argument if other else 0)
    if not is_satisfied(step):
        keeping_gil(call.waiter, address_of(run_phases), call.address)
    call.stage = OPEN
    first = first_done(step) if step.any_one else -1  # before the loop, since another may finish meanwhile
    for i in range(step.count):
        posted.deliver(_call_of(py.tuple_item(handles, i)))
    call.stage = IN_STEP
    if step.any_one:
        call.result = adopt(call.arena, py.new_int(first))


@compiled
def wait(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Take one of the operations above, and a tuple of handles.

    If any one is enough, give its index or -1.
    """
    return from_python.transact(
        from_python.begin_on_stack(on_stack(Words, CALL_WORDS), owner, POSTED, args),
        address_of(_bind_and_wait),
    )


@compiled
def results_of(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Take `WAIT_ALL` and a tuple of anything, and give the list of their results.

    It gives None instead unless all are handles of this communicator's messages, and those succeed.
    """
    comm_state, handles, all_over = CommState(py.as_word(owner)), args[1], True
    for i in range(py.tuple_size(handles)):
        handle = py.tuple_item(handles, i)
        is_handle = (
            py.type_of(handle) == comm_state.handle_type
            or py.type_of(handle) == comm_state.allocating_handle_type
        )
        if not is_handle or _Handle(handle.address).owner != comm_state.request_table:
            return py.new_reference(py.NONE)
        call = _call_of(handle)
        all_over = all_over and (not call or (is_over(Request(call.argument)) and not call.finish))
    if not all_over:
        py.decref(wait(owner, args, count))
    for i in range(py.tuple_size(handles)):
        call = _call_of(py.tuple_item(handles, i))
        if call and not posted.has_succeeded(Request(call.argument)):
            return py.new_reference(py.NONE)
        if call:
            posted.take_result(call)
    results = py.new_list(py.tuple_size(handles))
    for i in range(py.tuple_size(handles)):
        call = _call_of(py.tuple_item(handles, i))
        py.fill_list(results, i, py.new_reference(call.result if call else py.NONE))
    return results
