"""Binds MPI's collectives. It needs the GIL.

The commonest take `sendbuf, recvbuf, op, root, note`, as the program gave them. Unless all is plain and
right, the binder **declines**: the call does nothing and gives False. A planner then checks the arguments,
and makes the call again with `Span`s. A note is None, or a text for a mismatch, and its hash.
"""

from ..buffers.buffer import NO_BUFFER, Buffer, Buffers
from ..buffers.overlap import bounds_overlap
from ..calls.bind import objects
from ..calls.bind.fixed import is_own_row, take_exclusive
from ..calls.bind.given_counts import Swap, add_swap, moved_as, new_swap
from ..calls.bind.steps import add_broadcast, add_collective, add_reduce, private_copy, receives
from ..calls.call import OUTSIDE, Call, operation, sign, take_op
from ..collectives.vector import Blocks, includes
from ..jit.functions import compiled, constant, inline, text
from ..jit.intrinsics import on_stack
from ..jit.structs import PyObject
from ..pyobjects import capi as py
from ..pyobjects.arena import allocate, join
from ..pyobjects.describe import integer_attribute
from ..transport import steps
from .memory import IN_PLACE
from .ops import Op
from .plain_buffers import plain_blocks, plain_buffer
from .spans import buffer_of_span

_IN_PLACE, _OP = constant("MPI in place", IN_PLACE), constant("MPI op", Op)
_DTYPES, _ENGINES = text("_dtypes"), text("_engines")
_GATHERS, _SCATTERS, _SCATTERS_EVENLY, _SWAPS = range(4)  # the kinds of a plain swap


@inline
def _decline(call: Call) -> None:
    call.has_check, call.uncounted, call.result = False, False, py.FALSE


@inline
def _take_note(call: Call, note: PyObject) -> None:
    if note != py.NONE:
        call.text = py.tuple_item(note, 0)
        sign(call, py.as_word(py.tuple_item(note, 1)))


@inline
def _take_root(call: Call) -> bool:
    """Take the root if the operation has one, and tell whether it is good."""
    if not call.operation.root:
        return True
    call.root = py.as_natural(call.args[3])
    sign(call, call.root)
    return 0 <= call.root < call.engine.size


@inline
def _apart(call: Call, source: Buffer, target: Buffer, may_coincide: bool) -> Buffer:
    """Give the source, or a copy if writing the target could change it too early."""
    if target and bounds_overlap(source, target) and not may_coincide:
        return private_copy(call, source)
    return source


@inline
def _take_op(call: Call, source: Buffer) -> bool:
    """Take the op, and tell whether the engine has it for that dtype."""
    given = call.args[2]
    if (
        not py.is_subtype(py.type_of(given), _OP)
        or not integer_attribute(given, _DTYPES) >> source.element.index & 1
    ):
        return False
    name = py.get_attribute(given, _ENGINES)
    take_op(call, name)
    py.decref(name)
    return True


@inline
def _add_reduction(call: Call) -> bool:
    kind, is_exclusive = call.operation.kind, call.operation.exclusive != 0
    blocks = call.engine.size if kind == steps.REDUCE_SCATTER else 1
    if not _take_root(call):
        return False
    _take_note(call, call.args[4])
    target = plain_buffer(call.arena, call.args[1], True, 1) if receives(call) else NO_BUFFER
    source = target if call.args[0] == _IN_PLACE else plain_buffer(call.arena, call.args[0], False, blocks)
    if not source or (receives(call) and not target) or not _take_op(call, source):
        return False
    if target and (target.element != source.element or target.size * blocks != source.size):
        return False
    call.first_buffer = source
    sign(call, source.element.signature)
    sign(call, source.size)
    if kind == steps.SCAN:
        take_exclusive(call, is_exclusive)
    coincide = bool(target) and source.data == target.data and source.runs == target.runs and blocks == 1
    step = add_reduce(call, _apart(call, source, target, coincide), target)
    if kind == steps.REDUCE_SCATTER:
        step.kind, step.rows = kind, blocks
    return True


@compiled
def _bind_reduction(call: Call) -> None:
    if not _add_reduction(call):
        _decline(call)


@inline
def _sign_moved(call: Call, buffer: Buffer) -> None:
    call.first_buffer = buffer
    sign(call, moved_as(buffer.element) if buffer.size else 0)
    sign(call, buffer.size)


@compiled
def _bind_broadcast(call: Call) -> None:
    buffer = (
        plain_buffer(call.arena, call.args[0], call.engine.rank != call.root, 1)
        if _take_root(call)
        else NO_BUFFER
    )
    if buffer:
        _sign_moved(call, buffer)
        add_broadcast(call, buffer)
    else:
        _decline(call)


@inline
def _add_gather(call: Call) -> bool:
    kind, size = call.operation.kind, call.engine.size
    blocks = size if kind == steps.ALLTOALL else 1
    source = plain_buffer(call.arena, call.args[0], False, blocks) if _take_root(call) else NO_BUFFER
    target = plain_buffer(call.arena, call.args[1], True, size) if source and receives(call) else NO_BUFFER
    if not source or (receives(call) and not target):
        return False
    if target and (
        target.size * blocks != source.size * size
        or (source.size and moved_as(target.element) != moved_as(source.element))
    ):
        return False
    _sign_moved(call, source)
    is_in_place = kind == steps.GATHER and bool(target) and is_own_row(call, source, target)
    add_collective(call, kind, _apart(call, source, target, is_in_place), target)
    return True


@compiled
def _bind_gather(call: Call) -> None:
    """Bind a gather, an allgather or an alltoall."""
    if not _add_gather(call):
        _decline(call)


@compiled
def _take_blocks(call: Call, blocks: Blocks, given: PyObject) -> None:
    """Fill the blocks from a dict, which has a list of spans for each of some ranks."""
    cursor = on_stack(py.DictCursor)
    while py.advance_cursor(given, cursor):
        block, count = blocks[py.as_word(cursor.key)], py.list_size(cursor.item)
        parts = Buffers(allocate(call.arena, 8 * count))
        for i in range(count):
            parts[i] = buffer_of_span(call.arena, py.list_item(cursor.item, i))
        block.buffer = join(call.arena, parts, count)
        block.rows = block.buffer.size


@compiled
def _bind_swap(call: Call) -> None:
    """Bind a collective with given counts. It takes the sends, the receives, a note, and any root."""
    swap = new_swap(call)
    if call.args[3] != py.NONE:
        call.root = py.as_natural(call.args[3])
        sign(call, call.root)
    _take_blocks(call, swap.sends, call.args[0])
    _take_blocks(call, swap.receives, call.args[1])
    _take_note(call, call.args[2])
    add_swap(call, swap)


@inline
def _one_block(call: Call, spec: PyObject, writes: bool, blocks: Blocks) -> Buffer:
    """Make a buffer the block for the root, or with no root, for every rank."""
    buffer = plain_buffer(call.arena, spec, writes, 1)
    for rank in range(call.engine.size if buffer else 0):
        if includes(call.root, rank):
            blocks[rank].buffer, blocks[rank].rows = buffer, buffer.size
    return buffer


@inline
def _equal_blocks(call: Call, spec: PyObject, blocks: Blocks) -> Buffer:
    buffer = plain_buffer(call.arena, spec, False, call.engine.size)
    for rank in range(call.engine.size if buffer else 0):
        block, size = blocks[rank], buffer.size // call.engine.size
        block.buffer, block.offset, block.rows = buffer, rank * size, size
    return buffer


@inline
def _fill_swap(call: Call, swap: Swap) -> bool:
    kind, size, has_all = call.operation.kind, call.engine.size, receives(call)
    source, target = NO_BUFFER, NO_BUFFER
    if kind == _GATHERS:
        source = _one_block(call, call.args[0], False, swap.sends)
    elif has_all and kind == _SCATTERS_EVENLY:
        source = _equal_blocks(call, call.args[0], swap.sends)
    elif has_all:
        source = plain_blocks(call.arena, call.args[0], False, swap.sends, size)
    if kind == _SCATTERS or kind == _SCATTERS_EVENLY:
        target = _one_block(call, call.args[1], True, swap.receives)
    elif has_all:
        target = plain_blocks(call.arena, call.args[1], True, swap.receives, size)
    if source and target:
        return not bounds_overlap(source, target)
    return not has_all and (bool(source) or bool(target))


@compiled
def _bind_plain_swap(call: Call) -> None:
    """Bind a collective with given counts as the program has made it, or decline it."""
    swap = new_swap(call)
    if _take_root(call) and _fill_swap(call, swap):
        add_swap(call, swap)
    else:
        _decline(call)


@compiled
def _bind_objects(call: Call) -> None:
    """Bind a collective of pickles. It takes those, any root, and a note."""
    call.is_raw = True
    _take_note(call, call.args[2])
    if call.operation.kind == steps.BROADCAST:
        objects.bind_broadcast(call)
    elif call.operation.kind == steps.GATHER:
        objects.bind_gather(call)
    else:
        objects.bind_scatter(call)


def _operation(name: str, binder: compiled[[Call], None], kind: int, parameters: str = "") -> int:
    return operation(name, binder, not_recordable=OUTSIDE, parameters=parameters.split(), kind=kind)


def swap_named(name: str) -> int:
    return _operation(name, _bind_swap, steps.VECTOR)


ALLREDUCE = _operation("Allreduce", _bind_reduction, steps.REDUCE)
REDUCE = _operation("Reduce", _bind_reduction, steps.REDUCE, "root")
SCAN = _operation("Scan", _bind_reduction, steps.SCAN)
EXSCAN = _operation("Exscan", _bind_reduction, steps.SCAN, "exclusive")
REDUCE_SCATTER = _operation("Reduce_scatter", _bind_reduction, steps.REDUCE_SCATTER)
BCAST = _operation("Bcast", _bind_broadcast, steps.BROADCAST, "root")
ALLGATHER = _operation("Allgather", _bind_gather, steps.GATHER)
GATHER = _operation("Gather", _bind_gather, steps.GATHER, "root")
ALLTOALL = _operation("Alltoall", _bind_gather, steps.ALLTOALL)

# Each has the name, and so the signature, of the swap that `plans` makes in its place.
GATHERV = _operation("Gatherv", _bind_plain_swap, _GATHERS, "root")
ALLGATHERV = _operation("Allgatherv", _bind_plain_swap, _GATHERS)
SCATTER = _operation("Scatter", _bind_plain_swap, _SCATTERS_EVENLY, "root")
SCATTERV = _operation("Scatterv", _bind_plain_swap, _SCATTERS, "root")
ALLTOALLV = _operation("Alltoallv", _bind_plain_swap, _SWAPS)

BCAST_OBJECT = _operation("bcast", _bind_objects, steps.BROADCAST, "obj root")
GATHER_OBJECT = _operation("gather", _bind_objects, steps.GATHER, "obj root")
ALLGATHER_OBJECT = _operation("allgather", _bind_objects, steps.GATHER, "obj")
SCATTER_OBJECT = _operation("scatter", _bind_objects, steps.VECTOR, "objs root")
ALLTOALL_OBJECT = _operation("alltoall", _bind_objects, steps.VECTOR, "objs")
