"""Combining values in the fixed tree, and delivering the result."""

from typing import NoReturn

from ..buffers import copies
from ..buffers.buffer import Buffer
from ..jit.functions import callback, compiled, inline, preloaded
from ..jit.intrinsics import call_at, fails, on_stack
from ..jit.structs import Array, Float32
from ..kernels.cpu import exceptions
from ..kernels.cpu.frames import Frame
from ..kernels.cpu.reductions import (
    ALONE,
    DIVIDES,
    ECHOES,
    LEFT_WIDE,
    RESULT_WIDE,
    RIGHT_WIDE,
    Reduction,
    kernel_of,
)
from ..kernels.cpu.wire_formats import WireFormat
from ..transport.steps import Step
from .engine import MAX_DEPTH, PARTIAL_BYTES, Engine, Partial, Partials

_Singles, _Doubles = Array[Float32], Array[float]


class ReduceStep(Step):
    reduction: Reduction
    count: int  # of elements
    rows: int  # for reduce_scatter: those of the first axis
    ranks: int  # the result is of that many, from the first
    # For `target = a*target + b*result`, where the result stays wide:
    update: int  # the kernel, or 0
    a: Buffer
    b: Buffer
    # For compression between hosts:
    wire_format: WireFormat  # or null
    residual: int  # the address of a wide element for each of the source's, in whole blocks


@callback
def _raised(reduction: Reduction) -> NoReturn:
    raise RuntimeError(f"the reducer {reduction.op.given.value} raised an exception ({exceptions.last()})")


@inline
def width_of(reduction: Reduction, ranks: int) -> int:
    """Give the bytes of an element of a value."""
    return reduction.element.wide_size if ranks > 1 else reduction.element.size


@inline
def result_width(step: ReduceStep) -> int:
    return step.reduction.element.wide_size if step.update else step.reduction.element.size


@inline
def _apply(reduction: Reduction, index: int, frame: Frame, length: int) -> None:
    is_half = reduction.element.wide_size != reduction.element.size
    if fails(kernel_of(reduction, index if is_half else index & (DIVIDES | ECHOES)), frame, 1, length):
        _raised(reduction)


@inline
def _index_for(reduction: Reduction, left: Partial, right: Partial, whole: int) -> int:
    divides = DIVIDES if reduction.op.averages and left.ranks + right.ranks == whole else 0
    return (LEFT_WIDE if left.ranks > 1 else 0) | (RIGHT_WIDE if right.ranks > 1 else 0) | divides


@inline
def convert(
    reduction: Reduction, target: int, width: int, source: int, source_width: int, length: int
) -> None:
    """Copy elements, and widen or round them if they are halves whose widths differ."""
    frame = on_stack(Frame, 2)
    frame[0].pointer, frame[1].pointer = target, source
    if width == source_width:
        copies.copy_memory(target, source, length * width)
    else:
        _apply(reduction, ALONE | (RESULT_WIDE if width > source_width else LEFT_WIDE), frame, length)


@preloaded
@compiled
def tree_reduce(
    engine: Engine,
    reduction: Reduction,
    count: int,
    length: int,
    result: int,
    width: int,
    echo: int = 0,
    whole: int = 0,
) -> None:
    """Combine `engine.values`, which cover a subtree in rank order, into elements of `width` bytes.

    The tree comes of combining two values once they stand for equally many ranks, and the rest at the end.
    The result of several values is also stored at `echo`, unless that is 0. An average is divided
    once it is of the `whole` number of ranks, by default all.
    """
    frame, stack, divisor = on_stack(Frame, 4), on_stack(Partials, MAX_DEPTH), on_stack(_Doubles, 1)
    assert 0 < count <= engine.size and length >= 0
    wide = RESULT_WIDE if width != reduction.element.size else 0
    if count == 1:
        return convert(reduction, result, width, engine.values[0].start, reduction.element.size, length)
    whole = whole if whole else engine.size
    if reduction.is_double:
        divisor[0] = whole
    else:
        _Singles(divisor.address)[0] = whole
    frame[3].pointer = reduction.op.captured if reduction.op.captured else divisor.address
    frame[0].step, last = echo - result, wide | (ECHOES if echo else 0)
    if count == 2:  # with no partial result to keep in the cache
        left, right = engine.values[0], engine.values[1]
        frame[0].pointer, frame[1].pointer, frame[2].pointer = result, left.start, right.start
        return _apply(reduction, _index_for(reduction, left, right, whole) | last, frame, length)

    block, start = PARTIAL_BYTES // reduction.element.wide_size, 0
    while start < length:
        depth = 0
        for i in range(count):
            value = engine.values[i]
            stack[depth].start = value.start + start * width_of(reduction, value.ranks)
            stack[depth].ranks = value.ranks
            depth += 1
            while depth > 1 and (i == count - 1 or stack[depth - 1].ranks == stack[depth - 2].ranks):
                depth -= 1
                left, right = stack[depth - 1], stack[depth]
                index = _index_for(reduction, left, right, whole)
                frame[1].pointer, frame[2].pointer = left.start, right.start
                left.ranks += right.ranks
                if depth == 1 and i == count - 1:
                    index, left.start = index | last, result + start * width
                else:
                    index, left.start = index | RESULT_WIDE, engine.partials + (depth - 1) * PARTIAL_BYTES
                frame[0].pointer = left.start
                _apply(reduction, index, frame, min(block, length - start))
        start += block
    return None


@inline
def place_for(step: ReduceStep, start: int, spare: int) -> int:
    """Choose where to compute the result's elements from `start` on: where they belong, or at `spare`."""
    if step.update or not step.target or not step.target.contiguous:
        return spare
    return step.target.data + start * step.reduction.element.size


@compiled
def _update(engine: Engine, step: ReduceStep, start: int, length: int, result: int) -> None:
    frame, size = on_stack(Frame, 5), step.target.element.size
    frame[3].pointer, frame[4].pointer = step.a.data, step.b.data
    for done in range(0, length, PARTIAL_BYTES // 8):
        count, offset = min(length - done, PARTIAL_BYTES // 8), (start + done) * size
        x = copies.flatten(step.target, offset, count * size, engine.partials)
        frame[0].pointer, frame[1].pointer, frame[2].pointer = x, x, result + done * result_width(step)
        call_at(step.update, frame, 1, count)
        copies.write(step.target, offset, x, count * size)


@inline
def deliver(engine: Engine, step: ReduceStep, start: int, length: int, result: int) -> None:
    """Copy those elements of the result to the target, if there is one and they are not there already."""
    if step.update:
        _update(engine, step, start, length, result)
    elif step.target:
        size = step.reduction.element.size
        copies.write(step.target, start * size, result, length * size)


@inline
def reduce_and_deliver(engine: Engine, step: ReduceStep, start: int, length: int) -> None:
    """Combine a value of every rank for those elements, and deliver the result."""
    result = place_for(step, start, engine.results)
    tree_reduce(engine, step.reduction, engine.size, length, result, result_width(step))
    if result == engine.results:
        deliver(engine, step, start, length, result)


@inline
def set_value(engine: Engine, index: int, start: int, ranks: int = 1) -> None:
    assert 0 <= index < engine.size
    engine.values[index].start, engine.values[index].ranks = start, ranks


@inline
def cut(length: int, ways: int, index: int) -> int:
    """Give the element at which that one of near-equal shares begins.

    The cuts are at multiples of 64 elements.
    """
    return min(length, (length * index // ways + 63) & -64)
