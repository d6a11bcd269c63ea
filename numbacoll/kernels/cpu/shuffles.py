"""Intrinsics that rearrange a few elements of 1, 2, 4 or 8 bytes in vector registers.

Each branches on its `size`. The compiler drops the other branches where that is a constant.
"""

from collections.abc import Callable

from llvmlite import ir

from ...jit.declarations import intrinsic
from ...jit.intrinsics import I32, I64, least, pointer

VECTOR_BYTES = 16  # vectors of this width interleave cheaply on any CPU


def _for_each_size(emit: Callable[..., None]) -> Callable[..., None]:
    def emit_all(b: ir.IRBuilder, size: ir.Value, *args: ir.Value) -> None:
        for known in (1, 2, 4, 8):
            with b.if_then(b.icmp_signed("==", size, I64(known))):
                emit(b, known, *args)

    return emit_all


def _shuffle(b: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def _transpose(b: ir.IRBuilder, size: int, *args: ir.Value) -> None:
    (target, pitch, source, step, last), count = args, VECTOR_BYTES // size
    kind = ir.VectorType(ir.IntType(8 * size), count)
    zips = [[start + i // 2 + count * (i % 2) for i in range(count)] for start in (0, count // 2)]
    starts = [b.add(source, b.mul(step, least.emit(b, I64(i), last))) for i in range(count)]
    rows = [b.load(pointer(b, start, kind), align=1) for start in starts]
    for _ in range(count.bit_length() - 1):  # that many perfect shuffles make a transposition
        rows = [_shuffle(b, *pair, picks) for pair in zip(rows, rows[count // 2 :]) for picks in zips]
    for i, row in enumerate(rows):
        b.store(row, pointer(b, b.add(target, b.mul(pitch, I64(i))), kind), align=1)


@intrinsic(_for_each_size(_transpose))
def transpose_square(size: int, target: int, pitch: int, source: int, step: int, last: int) -> None:
    """Transpose a square whose rows are `step` bytes apart into one whose rows are `pitch` bytes apart.

    It reads no row after the `last`, and writes the rows in order.
    """


def _splat(b: ir.IRBuilder, size: int, target: ir.Value, source: ir.Value) -> None:
    one = b.load(pointer(b, source, ir.VectorType(ir.IntType(8 * size), 1)), align=1)
    many = _shuffle(b, one, one, [0] * (VECTOR_BYTES // size))
    b.store(many, pointer(b, target, many.type), align=1)


@intrinsic(_for_each_size(_splat))
def splat(size: int, target: int, source: int) -> None:
    """Fill `VECTOR_BYTES` with copies of one element."""
