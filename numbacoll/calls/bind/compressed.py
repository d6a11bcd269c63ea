"""Binds the reductions that have a `compress`: as without it, and then gives their steps a wire format."""

from typing import Any

from ...backends.staging import Staged
from ...buffers import views
from ...buffers.buffer import Buffer
from ...collectives.engine import Engine
from ...collectives.pipeline import pipelined
from ...collectives.tree_reduce import ReduceStep
from ...jit.functions import callback, compiled, text
from ...jit.intrinsics import address_of
from ...jit.structs import PyObject, Words
from ...kernels.cpu.wire_formats import WireFormat
from ...numerics import dtypes
from ...pyobjects import pytrees
from ...pyobjects.arena import keep
from ...pyobjects.work import add_python, listed, relink
from ...transport import steps
from ...transport.callbacks import drop_gil
from ..call import RECORDED, Call, argument, sign
from ..quantizer import ArrayForm, Grouping, Quantizer
from . import fixed, scaled_add

_QUANTIZED = text("quantized")


def _grouping(call: Call) -> Grouping:
    """List the call's arrays by step, and raise unless they and the op can be compressed."""
    if (op := call.op.given.value) not in ("sum", "avg"):
        raise ValueError(f"compress takes the ops 'sum' and 'avg', not {op}")
    if not call.first_buffer:
        raise TypeError("compress needs an array of floats; a number is too small to gain from it")
    leaves = pytrees.named_leaves(call.pytree) if call.pytree and call.pytree.tree else []
    paths, grouping = {leaf.source.address: path for path, leaf in leaves}, []
    for step in listed(call.first):
        if step.kind == steps.REDUCE:
            parts = views.parts_of(step.source)
            dtype, names = parts[0].element.dtype.value, [paths.get(part.address, "x") for part in parts]
            if dtypes.kind(dtype) != "f":
                name = names[0] if leaves else call.first_buffer.label.value
                raise TypeError(f"compress takes real floats, and {name} is {dtype}")
            grouping.append(
                [ArrayForm(name, dtype, views.shape_of(part)) for name, part in zip(names, parts)]
            )
    return grouping


@callback
def _bits_of(codec: Any) -> int:
    if not isinstance(codec, Quantizer):
        raise TypeError(f"compress must be an nc.Quantizer or None, not {type(codec).__name__}")
    return codec.bits


@callback
def _table_for(call: Call, codec: Any) -> Words:
    table = codec._tables.get(call.signature) or codec._table_for(call.signature, _grouping(call))
    codec._is_settled = True
    keep(call.arena, PyObject(id(table)))
    return table[0]


@callback
def _take_through_the_host(call: Call) -> None:
    """Put host memory in the place of a GPU's arrays, with a step to fill it and one to empty it."""
    if call.mode == RECORDED:
        raise TypeError("a compressed call on a GPU cannot be recorded, since it goes by way of the host")
    router, bound = call.comm_state.router.value, listed(call.first)
    originals = {step.target.address: step.source for step in bound if step.kind == steps.COPY}
    read, written = list[Staged](), list[Staged]()

    def staged(buffer: Buffer, *lists: list[Staged]) -> Buffer:
        for i in range(buffer.part_count):
            buffer.parts[i] = staged(buffer.parts[i], *lists)
        if buffer.part_count or not buffer.device:
            return buffer
        made = router.stage(originals.get(buffer.address, buffer), True)
        for own in lists:
            own.append(made)
        return made.buffer

    for step in (ReduceStep(step.address) for step in bound if step.kind == steps.REDUCE):
        step.source, step.target = (
            staged(step.source, read),
            staged(step.target, written, *[read][: step.update]),
        )
        if step.update:
            step.a, step.b = staged(step.a, read), staged(step.b, read)

    def download() -> None:
        for own in read:
            own.download()

    def upload() -> None:
        for own in written:
            own.upload()

    first, last = (add_python(call, PyObject(id(function))) for function in (download, upload))
    relink(call, [first, *(step for step in bound if step.kind != steps.COPY), last])


@compiled
def _run(engine: Engine, step: ReduceStep) -> None:
    engine.algorithm = _QUANTIZED
    drop_gil(engine)
    pipelined(engine, step)


@compiled
def _compress(call: Call) -> None:
    sign(call, _bits_of(argument(call, call.operation.compress)))
    call.codec = argument(call, call.operation.compress)
    table, step, count = _table_for(call, call.codec), ReduceStep(call.first.address), 0
    if call.engine.host_count == 1:
        return
    while step:
        if step.kind == steps.REDUCE:
            step.run, step.wire_format = address_of(_run), WireFormat(table[count])
            step.residual, count = table[count + 1], count + 2
        step = ReduceStep(step.next.address)
    call.takes_own_links = True
    if call.first_buffer.device:
        _take_through_the_host(call)


@compiled
def bind_allreduce(call: Call) -> None:
    fixed.bind(call)
    _compress(call)


@compiled
def bind_scaled_add(call: Call) -> None:
    scaled_add.bind(call)
    _compress(call)
