"""scan: each rank combines the values of the ranks before it, in the tree of a world of just those."""

from ..buffers.buffer import NO_BUFFER
from ..buffers.copies import flatten, read
from ..jit.functions import compiled, inline
from ..jit.intrinsics import copy_bytes, on_stack
from ..transport import transfers
from ..transport.callbacks import poll_events
from ..transport.link import Batch
from ..transport.progress import wait
from ..transport.shm.slots import outbox
from .check import check, posted, publish
from .engine import MAX_DEPTH, PARTIAL_BYTES, SCAN_BYTES, Engine, Partials
from .pipeline import pipelined
from .tree_reduce import ReduceStep, deliver, place_for, set_value, tree_reduce, width_of


@compiled
def one_shot(engine: Engine, step: ReduceStep) -> None:
    """Send all elements with the check. This rank's result is of the first `step.ranks`."""
    read(step.source, 0, outbox(engine, step.source.size), step.source.size)
    publish(engine, step.source.size)
    for rank in range(step.ranks):
        set_value(engine, rank, posted(engine, rank))
    if step.ranks:
        _reduce_result(engine, step, step.ranks, 0, step.count)
    else:
        _deliver_identity(engine, step, 0, step.count)


@compiled
def subtrees(engine: Engine, step: ReduceStep) -> None:
    """Chunk by chunk, pass the partial results of whole subtrees to the ranks that come after them."""
    check(engine)
    each = SCAN_BYTES // step.reduction.element.wide_size
    for start in range(0, step.count, each):
        _scan_chunk(engine, step, start, min(step.count - start, each))
        engine.progress += 1
        poll_events(engine, engine.rank)


@compiled
def doubling(engine: Engine, step: ReduceStep) -> None:
    pipelined(engine, step)
    if not step.ranks:
        _deliver_identity(engine, step, 0, step.count)


@inline
def _reduce_result(engine: Engine, step: ReduceStep, values: int, start: int, length: int) -> None:
    """Work out those elements of the result from that many of `engine.values`, and deliver them."""
    result = place_for(step, start, engine.results)
    tree_reduce(engine, step.reduction, values, length, result, step.reduction.element.size, 0, step.ranks)
    deliver(engine, step, start, length, result)


@compiled
def _deliver_identity(engine: Engine, step: ReduceStep, start: int, length: int) -> None:
    size = step.reduction.element.size
    most = PARTIAL_BYTES // size
    for i in range(min(length, most)):
        copy_bytes(engine.partials + i * size, step.reduction.identity, size)
    for done in range(0, length, most):
        deliver(engine, step, start + done, min(length - done, most), engine.partials)


@inline
def _use(engine: Engine, values: Partials, first: int, end: int) -> None:
    for i in range(first, end):
        set_value(engine, i - first, values[i].start, values[i].ranks)


@compiled
def _scan_chunk(engine: Engine, step: ReduceStep, start: int, length: int) -> None:
    """Scan those elements.

    The ranks before this one make a subtree for each bit of its number, whose last rank sends it here. The
    smallest of them and this rank make the subtree that ends here, which as many ranks after it need.
    """
    me, reduction, values = engine.rank, step.reduction, on_stack(Partials, MAX_DEPTH)
    larger, smaller, sent = on_stack(Batch), on_stack(Batch), on_stack(Batch)
    own_ranks, count, larger_count, first = (me + 1) & ~me, 0, 0, 0
    for bit in range(MAX_DEPTH - 2, -1, -1):
        ranks = me & 1 << bit
        if ranks:
            values[count].start, values[count].ranks = engine.prefixes + (count + 1) * SCAN_BYTES, ranks
            batch, size = larger if ranks > own_ranks else smaller, length * width_of(reduction, ranks)
            transfers.receive(engine, batch, first + ranks - 1, NO_BUFFER, values[count].start, size)
            count, larger_count, first = count + 1, larger_count + (ranks > own_ranks), first + ranks
    size = reduction.element.size
    subtree = flatten(step.source, start * size, length * size, engine.gathered)
    values[count].start, values[count].ranks = subtree, 1

    wait(engine, smaller)
    width, end = width_of(reduction, own_ranks), min(me + 1 + own_ranks, engine.size)
    if own_ranks > 1 and me + 1 < end:
        _use(engine, values, larger_count, count + 1)
        subtree = engine.prefixes
        tree_reduce(engine, reduction, count + 1 - larger_count, length, subtree, width)
    for rank in range(me + 1, end):
        transfers.send(engine, sent, rank, NO_BUFFER, subtree, length * width)
    wait(engine, larger)
    wait(engine, sent)  # the result may go where the source is being sent from

    _use(engine, values, 0, count + 1)
    if step.ranks > me:
        _reduce_result(engine, step, count + 1, start, length)
    else:
        _pass_result_on(engine, step, count + 1, start, length)


@compiled
def _pass_result_on(engine: Engine, step: ReduceStep, values: int, start: int, length: int) -> None:
    """Send this rank's inclusive result to the next rank.

    In an exclusive scan, a rank gets what the one before it would have got.
    """
    me, size, batch = engine.rank, step.reduction.element.size, on_stack(Batch)
    if me + 1 < engine.size:
        tree_reduce(engine, step.reduction, values, length, engine.results, size)
        transfers.send(engine, batch, me + 1, NO_BUFFER, engine.results, length * size)
    if me:
        transfers.receive(engine, batch, me - 1, step.target, start * size, length * size)
    else:
        _deliver_identity(engine, step, start, length)
    wait(engine, batch)
