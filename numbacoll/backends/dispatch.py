"""Hands a call's steps to a back end. Compiled code finds what a `Plan` depends on, and what it runs on."""

from typing import Any

from ..buffers.buffer import Buffer
from ..collectives.tree_reduce import ReduceStep
from ..collectives.vector import Block, Exchange
from ..jit.functions import callback, compiled, inline
from ..jit.intrinsics import address_of, mix, on_stack
from ..jit.structs import Array, PyObject, Struct, Words
from ..kernels.cuda import streams
from ..numerics import dtypes
from ..p2p.blocking import MessageStep
from ..p2p.protocol import RECEIVES, Header
from ..p2p.state import Request
from ..pyobjects import capi as py
from ..pyobjects.arena import Arena, adopt
from ..pyobjects.dlpack import ON_CUDA
from ..pyobjects.work import StepList, add_check, add_python, append_step, hand_to_python
from ..transport import steps
from ..transport.steps import Step
from .p2p import BackendTransfer
from .tasks import tasks_of

_Doubles = Array[float]
_INT64 = dtypes.NAMES.index("int64")
_ALIGNMENT = 16  # the most that a kernel's choice depends on


class _Survey(Struct):
    arena: Arena
    first_buffer: Buffer
    key: int  # a hash of all that a plan depends on
    count: int
    values: PyObject  # `plans.Values`
    owners: PyObject  # a list of what keeps the caller's arrays alive
    made: PyObject  # and one of the arrays that the call has made, or None
    handles: PyObject  # `streams.Handles`


@inline
def _value_of(buffer: Buffer) -> PyObject:
    if buffer.array:
        return py.new_int(buffer.data)
    if buffer.element.index == _INT64:
        return py.new_int(Words(buffer.data)[0])
    return py.new_float(_Doubles(buffer.data)[0])


@inline
def _note_array(survey: _Survey, buffer: Buffer) -> None:
    if not buffer.slot:
        buffer.slot = survey.count = survey.count + 1
        value = _value_of(buffer)
        py.append(survey.values, value)
        py.decref(value)
        if buffer.array and buffer.is_new and survey.made == py.NONE:
            survey.made = adopt(survey.arena, py.new_list(0))
        if buffer.array:
            py.append(survey.made if buffer.is_new else survey.owners, buffer.array)
        survey.handles = streams.note(survey.arena, survey.handles, survey.first_buffer, buffer)
        flags = (buffer.element.index * _ALIGNMENT + (buffer.data & (_ALIGNMENT - 1))) * 2 + bool(
            buffer.array
        )
        survey.key = mix(mix(survey.key, flags), buffer.size)
        for axis in range(0 if buffer.contiguous else buffer.ndim):
            survey.key = mix(mix(survey.key, -buffer.shape[axis]), buffer.strides[axis])
    survey.key = mix(survey.key, buffer.slot)


@compiled
def _note(survey: _Survey, buffer: Buffer) -> None:
    parts = buffer.part_count if buffer else -1
    survey.key = mix(survey.key, parts)
    for i in range(parts if parts else 1):
        _note_array(survey, buffer.parts[i] if parts else buffer)


@inline
def _note_block(survey: _Survey, block: Block, row_bytes: int) -> None:
    survey.key = mix(mix(survey.key, block.rows * row_bytes), block.offset)
    _note(survey, block.buffer)


@inline
def _note_step(survey: _Survey, step: Step, size: int) -> None:
    survey.key = mix(mix(survey.key, step.kind), step.root)
    _note(survey, step.source)
    _note(survey, step.target)
    if step.kind == steps.REDUCE or step.kind == steps.REDUCE_SCATTER or step.kind == steps.SCAN:
        reduce = ReduceStep(step.address)
        survey.key = mix(mix(mix(survey.key, reduce.reduction.address), reduce.rows), reduce.ranks)
        if reduce.reduction.op.captured:  # its arrays may have copies on the GPU
            py.append(survey.owners, reduce.reduction.op.given)
        if reduce.update:
            _note(survey, reduce.a)
            _note(survey, reduce.b)
    elif step.kind == steps.MESSAGE:
        survey.key = mix(mix(survey.key, MessageStep(step.address).dst), MessageStep(step.address).src)
    elif step.kind == steps.VECTOR:
        exchange = Exchange(step.argument)
        survey.key = mix(mix(mix(survey.key, exchange.sender), exchange.receiver), exchange.same)
        for rank in range(size):
            _note_block(survey, exchange.sends[0 if exchange.same else rank], exchange.row_bytes)
            _note_block(survey, exchange.receives[rank], exchange.row_bytes)


@callback
def _driver_for(router: Any, first_buffer: Buffer) -> Any:
    return router.driver_for(first_buffer)


@callback
def _job(
    driver: Any,
    key: int,
    values: Any,
    owners: Any,
    made: Any,
    handles: Any,
    started: int,
    recorded: int,
    first: int,
) -> Any:
    route = None if recorded else driver.route(handles)
    plan = driver.plans.get(key) or driver.plan(key, tasks_of(Step(first), driver.size), len(values), None)
    return driver.job(plan, values, owners, made, route, started)


@callback
def _backend_transfer(
    driver: Any, key: int, values: Any, owners: Any, made: Any, handles: Any, recorded: int, work: StepList
) -> Any:
    transfer = BackendTransfer(
        driver, key, values, [owners, made], None if recorded else driver.route(handles), work
    )
    if work.first.kind == steps.COPY and work.first.target.device:
        hand_to_python(work, work.first, transfer.copying())
    return transfer


@callback
def _stage(step: MessageStep, receives: bool) -> Buffer:
    return step.transfer.value.stage(receives)


@compiled
def _make_room(request: Request, header: Header) -> None:
    """Give a send or receive host memory, if its payload is to go over our own link.

    A send's is filled too.
    """
    if not request.via_backend and (not header or request.signature == header.signature):
        request.buffer = _stage(MessageStep(request.owner), request.flags & RECEIVES != 0)
        request.make_room = 0


@inline
def _add_transfer(step: MessageStep, transfer: PyObject, first_buffer: Buffer) -> None:
    step.transfer = transfer
    if first_buffer.device == ON_CUDA:
        step.make_room, step.owner = address_of(_make_room), step.address


@inline
def _keep_internal_steps(work: StepList) -> None:
    step, work.first = work.first, Step(0)
    while step:
        after, step.next = step.next, Step(0)
        if step.internal:
            append_step(work, step)
        step = after


@compiled
def dispatch_to_backend(
    router: PyObject,
    drivers: PyObject,
    work: StepList,
    first_buffer: Buffer,
    size: int,
    started: bool,
    recorded: bool,
) -> None:
    """Hand a call's steps to the back end for its arrays.

    `first_buffer` is one of the arrays; the rest are with it. `drivers` are those that the router has given.
    Everything is compiled and allocated now, so that nothing can fail on one rank alone after the check.
    """
    arena, survey, step = work.arena, on_stack(_Survey), work.first
    place = py.new_int(first_buffer.device << 32 | first_buffer.device_index)
    driver = py.dict_item(drivers, place)
    py.decref(place)
    driver = driver if driver else adopt(arena, _driver_for(router, first_buffer))
    if step.kind == steps.SIZES:
        Exchange(step.argument).carries = False
        return
    survey.arena, survey.first_buffer, survey.handles, survey.made = arena, first_buffer, py.NONE, py.NONE
    survey.values, survey.owners = adopt(arena, py.new_list(0)), adopt(arena, py.new_list(0))
    while step:
        if not step.internal:
            _note_step(survey, step, size)
        step = step.next
    key, values, handles = survey.key, survey.values, survey.handles
    owners, made = survey.owners, survey.made
    if work.last.kind == steps.MESSAGE or work.last.kind == steps.COPY:  # the latter to this rank itself
        transfer = adopt(arena, _backend_transfer(driver, key, values, owners, made, handles, recorded, work))
        if work.last.kind == steps.MESSAGE:
            _add_transfer(MessageStep(work.last.address), transfer, first_buffer)
        return
    job = adopt(
        arena, _job(driver, key, values, owners, made, handles, started, recorded, work.first.address)
    )
    _keep_internal_steps(work)
    if not work.first:
        add_check(work)
    add_python(work, job)
