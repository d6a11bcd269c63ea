"""The fixed binary tree in which ranks' values combine, which makes every path give the same bits."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

T = TypeVar("T")
Subtree = tuple[int, int]  # the ranks from one up to another


def children(tree: Subtree) -> tuple[Subtree, Subtree]:
    """Pairing neighbours round after round leaves the largest power of two on the left."""
    low, high = tree
    middle = low + (1 << (high - low - 1).bit_length() - 1)
    return (low, middle), (middle, high)


def fold(combine: Callable[[T, T], T], values: Sequence[T]) -> T:
    """Combine the ranks' values in Python. Neighbours pair up round after round, and an odd one out waits."""
    while len(values) > 1:
        values = [*map(combine, values[::2], values[1::2]), *values[len(values) & ~1 :]]
    return values[0]


def cover(host_of: Sequence[Hashable], tree: Subtree) -> list[Subtree]:
    """List the largest subtrees that each lie on one host, in rank order."""
    if len(set(host_of[tree[0] : tree[1]])) == 1:
        return [tree]
    return [part for child in children(tree) for part in cover(host_of, child)]
