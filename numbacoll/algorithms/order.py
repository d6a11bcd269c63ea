"""The fixed binary tree in which ranks' values combine, which makes every path give the same bits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..numerics import dtypes, formulas, ops
from ..numerics.dtypes import DType
from ..transport.schedule import Builder, Span

Subtree = tuple[int, int]  # the ranks from one up to another


def children(tree: Subtree) -> tuple[Subtree, Subtree]:
    """Pairing neighbours round after round leaves the largest power of two on the left."""
    low, high = tree
    middle = low + (1 << (high - low - 1).bit_length() - 1)
    return (low, middle), (middle, high)


def cover(host_of: Sequence[int], tree: Subtree) -> list[Subtree]:
    """The largest subtrees that each lie on one host, in rank order."""
    if len(set(host_of[tree[0] : tree[1]])) == 1:
        return [tree]
    return [part for child in children(tree) for part in cover(host_of, child)]


class Value(NamedTuple):
    """A chunk of one rank's elements, or of a subtree's partial result."""

    span: Span
    dtype: DType

    def skip(self, count: int) -> "Value":
        return Value(self.span.plus(count * self.dtype.itemsize), self.dtype)


def fold(
    b: Builder, op: ops.Op, tree: Subtree, known: Mapping[Subtree, Value], length: int, into: Value
) -> None:
    """Combine `tree` from the subtrees that are `known`. Halves stay in float32 until `into`."""
    if tree in known:
        value = known[tree]
        if value.dtype == into.dtype:
            b.copy(into.span, value.span, length * value.dtype.itemsize)
        else:
            b.apply(formulas.cast(value.dtype, into.dtype), length, into.span, [value.span])
        return
    with b.scope():
        left, right = (partial(b, op, child, known, length, into.dtype) for child in children(tree))
        divide = op == "avg" and tree == (0, b.topology.size)
        divisor = [b.constant(ops.divisor_dtype(into.dtype).type(tree[1]))] if divide else []
        formula = ops.combine(op, left.dtype, right.dtype, into.dtype, divide)
        b.apply(formula, length, into.span, [left.span, right.span], *divisor)


def partial(
    b: Builder, op: ops.Op, tree: Subtree, known: Mapping[Subtree, Value], length: int, dtype: DType
) -> Value:
    """A subtree's value: where it lies if it is known, and otherwise combined into scratch."""
    if tree in known:
        return known[tree]
    wide = dtypes.widened(dtype)
    value = Value(b.scratch(length * wide.itemsize), wide)
    fold(b, op, tree, known, length, value)
    return value
