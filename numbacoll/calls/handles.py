"""The builtins behind isend, irecv and their handles. In Python, they would take longer than the message."""

from ..fused import recording
from ..jit.functions import compiled, inline
from ..jit.intrinsics import address_of, on_stack, unwind
from ..jit.structs import PyObject, Words
from ..p2p.requests import WaitStep, first_done, is_over
from ..p2p.state import RECEIVES, Request, Requests
from ..pyobjects import capi as py
from ..pyobjects.arena import STACK_WORDS, adopt, allocate, begin_with
from ..system import gil
from ..transport.callbacks import keeping_gil
from . import from_python, posting, queue
from .background import Handle
from .call import IN_STEP, POSTED, Call, CommState
from .transaction import begin, bind


class _Handle(py.ObjectHeader):
    """The slots of one, which Python sorts by name."""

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


@compiled
def post(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """It takes the method, its three arguments, and the communicator, which the handle keeps open."""
    if recording.is_recording():
        return from_python.recorded(owner, args, count)  # which refuses
    body, comm_state = address_of(posting.bind_and_post), CommState(py.as_word(owner))
    call = from_python.heap_call(owner, POSTED, args, 2)
    call.args = py.Objects(args.address + 8)  # only the array is needed once it is bound
    held, handle = (
        from_python.transact(call, body),
        _Handle(py.allocate_object(comm_state.handle_type, 0).address),
    )
    if not handle:
        py.decref(held)
        unwind()
    handle.call, handle.communicator = held, py.new_reference(args[4])
    handle.owner = py.new_reference(comm_state.request_table)
    if call.is_listed and not Request(call.argument).flags & RECEIVES:
        call.handle = adopt(call.arena, py.weak_reference(PyObject(handle.address), py.NULL))
    return PyObject(handle.address)


@compiled
def send(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """`post` for an isend, which is often over at once, and then needs no call or handle of its own."""
    if not recording.is_recording():
        call, body = on_stack(Call), address_of(bind)
        begin_with(call.arena, on_stack(Words, STACK_WORDS).address)
        begin(call, CommState(py.as_word(owner)), POSTED, args)
        py.decref(from_python.transact(call, body))
        if call.result == py.TRUE:
            return py.new_reference(call.comm_state.sent)
    return post(owner, args, count)


@inline
def _call_of(handle: PyObject) -> Call:
    held = _Handle(handle.address).call
    return queue.call_in(held) if py.list_size(held) else Call(0)


@inline
def _request_of(handle: PyObject) -> Request:
    call = _call_of(handle)
    return Request(call.argument if call else 0)


@compiled
def _bind_and_attend(call: Call) -> None:
    """If any one is enough, it gives the index of a message that has finished, or -1."""
    bind(call)
    handles, step = call.args[0], WaitStep(call.first.address)
    step.count = py.tuple_size(handles)
    step.requests = Requests(allocate(call.arena, 8 * step.count))
    for i in range(step.count):
        step.requests[i] = _request_of(py.tuple_item(handles, i))
    if queue.is_idle(call.comm_state.queue):
        keeping_gil(call.engine, address_of(posting.attend), call.address)
    else:
        gil.without_gil(address_of(posting.attend), call.address)
    first = first_done(step) if step.any_one else -1  # before the loop, since another may finish meanwhile
    for i in range(step.count):
        posting.deliver(_call_of(py.tuple_item(handles, i)))
    call.stage = IN_STEP
    if step.any_one:
        call.result = adopt(call.arena, py.new_int(first))


@compiled
def attend(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """It takes one of the methods that wait, and a tuple of handles."""
    call, body = on_stack(Call), address_of(_bind_and_attend)
    begin_with(call.arena, on_stack(Words, STACK_WORDS).address)
    begin(call, CommState(py.as_word(owner)), POSTED, args)
    return from_python.transact(call, body)


@compiled
def results_of(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """It takes `WAIT_ALL` and a tuple of anything, and gives the list of their results.

    It gives None instead unless all are handles of this communicator's messages, and those succeed.
    """
    comm_state, handles, all_over = CommState(py.as_word(owner)), args[1], True
    for i in range(py.tuple_size(handles)):
        handle = py.tuple_item(handles, i)
        if (
            py.type_of(handle) != comm_state.handle_type
            or _Handle(handle.address).owner != comm_state.request_table
        ):
            return py.new_reference(py.NONE)
        call = _call_of(handle)
        all_over = all_over and (not call or (is_over(Request(call.argument)) and not call.finish))
    if not all_over:
        py.decref(attend(owner, args, count))
    address_of(posting.forget)  # so that nothing below can fail
    results = py.new_list(py.tuple_size(handles))
    for i in range(py.tuple_size(handles)):
        call = _call_of(py.tuple_item(handles, i))
        if call and not posting.has_succeeded(Request(call.argument)):
            py.decref(results)
            return py.new_reference(py.NONE)
        py.fill_list(results, i, py.new_reference(posting.result_of(call) if call else py.NONE))
    return results
