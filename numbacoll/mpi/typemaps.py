"""`TypeMap`: where a datatype's bytes lie, and what elements they are.

A derived type is **parts**, each of which is blocks of an older type. Its bounds are worked out at once. The
runs of bytes that the engine copies are listed only when a call first uses it.
"""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..buffers.buffer import ElementType, Runs, element_of
from ..jit.structs import Struct, Words
from ..numerics import dtypes
from .constants import (
    COMBINER_NAMED,
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_DFLT_DARG,
    DISTRIBUTE_NONE,
    ERR_ARG,
    ERR_COUNT,
    ORDER_C,
)
from .exceptions import MPIError
from .handles import Referent

Integers = NDArray[np.int64]


class TypeRecord(Struct):
    """A type map as compiled code sees it."""

    size: int
    extent: int
    low: int  # its true bounds
    high: int
    element: ElementType
    runs: Runs  # null if its items lie together, with no gaps


class TypePart(NamedTuple):
    old: "TypeMap"
    starts: Sequence[int]  # of its blocks, in bytes
    lengths: int | Sequence[int]  # of each, in items of the old type

    @property
    def items(self) -> int:
        return self.lengths * len(self.starts) if isinstance(self.lengths, int) else sum(self.lengths)

    def reach(self) -> tuple[int, int]:
        """Give the lowest and highest origin of its items, of which it must have some."""
        starts, lengths = self.starts, self.lengths
        if isinstance(lengths, int):
            starts = (starts[0], starts[-1]) if isinstance(starts, range) else starts
            lengths = [lengths] * len(starts)
        ends = [start + i * self.old.extent for start, n in zip(starts, lengths) if n for i in (0, n - 1)]
        return min(ends), max(ends)

    def runs(self) -> tuple[Integers, Integers]:
        """List the starts and sizes of its runs."""
        old, given = self.old, self.starts
        starts = (
            np.arange(given.start, given.stop, given.step) if isinstance(given, range) else np.array(given)
        )
        lengths = np.broadcast_to(np.array(self.lengths, np.int64), starts.shape)
        if old.is_dense:
            return starts + old.true_lb, lengths * old.size
        within = np.arange(self.items) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        origins = np.repeat(starts, lengths) + within * old.extent
        return np.add.outer(origins, old.runs[0]).ravel(), np.tile(old.runs[1], len(origins))


class TypeMap(Referent):
    combiner, name, is_committed = COMBINER_NAMED, "", True
    code: str | None = None  # NumPy's code for it, if it is one number or character
    dtype_name = "V1"  # of its elements, if it is `basic`
    pair: "tuple[TypeMap, TypeMap] | None" = None  # its value and index, for MINLOC and MAXLOC
    base: "TypeMap | None" = None  # with the next, what it was made from
    arguments: dict[str, Any]

    def __init__(self, parts: Sequence[TypePart], bounds: tuple[int, int] | None = None) -> None:
        """`bounds` are its lower bound and its extent, if they are not those of its parts."""
        lengths = [part.lengths for part in parts]
        if any(n < 0 if isinstance(n, int) else min(n, default=0) < 0 for n in lengths):
            raise MPIError(ERR_COUNT, "a block's length is negative")
        self.attributes: dict[int, Any] = {}
        self.arguments, self.parts = {}, [part for part in parts if part.items]
        self.size: int = sum(part.items * part.old.size for part in self.parts)
        self.elements: int = sum(part.items * part.old.elements for part in self.parts)
        self.alignment: int = max((part.old.alignment for part in self.parts), default=1)
        basics = {part.old.basic.dtype_name: part.old.basic for part in self.parts if part.old.size}
        self.basic: TypeMap = basics.popitem()[1] if len(basics) == 1 else MIXED  # what all its elements are

        reaches = [(part.old, *part.reach()) for part in self.parts]
        self.true_lb: int = min((low + old.true_lb for old, low, _ in reaches if old.size), default=0)
        self.true_ub: int = max((high + old.true_ub for old, _, high in reaches if old.size), default=0)
        resized = [reach for reach in reaches if reach[0].is_resized]  # their bounds outweigh the others'
        self.is_resized: bool = bool(bounds or resized)
        lb = min((low + old.lb for old, low, _ in resized or reaches), default=0)
        ub = max((high + old.lb + old.extent for old, _, high in resized or reaches), default=0)
        self.lb: int = bounds[0] if bounds else lb
        self.extent: int = bounds[1] if bounds else ub - lb

    @classmethod
    def of_element(cls, dtype_name: str, size: int, alignment: int, code: str | None) -> "TypeMap":
        self = object.__new__(cls)
        self.attributes, self.arguments, self.parts, self.basic = {}, {}, [], self
        self.size = self.extent = self.true_ub = size
        self.lb, self.true_lb, self.elements, self.is_resized = 0, 0, 1, False
        self.alignment, self.code, self.dtype_name = alignment, code, dtype_name
        return self

    def twin(self) -> "TypeMap":
        """Make a type that is the same but for its identity, name and attributes."""
        twin = copy.copy(self)
        twin.constant, twin.name, twin.attributes = "", "", {}
        return twin

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.named(self.basic.dtype_name)

    @functools.cached_property
    def runs(self) -> tuple[Integers, Integers]:
        """The starts and sizes of its runs of bytes, in order. No run is empty, or goes on in the next."""
        if not self.parts or not self.size:
            return np.zeros(bool(self.size) * 1, np.int64), np.full(bool(self.size) * 1, self.size)
        starts, sizes = (np.concatenate(side) for side in zip(*(part.runs() for part in self.parts)))
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        firsts = np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + sizes[:-1]))
        return starts[firsts], np.add.reduceat(sizes, firsts)

    @functools.cached_property
    def is_dense(self) -> bool:
        return not self.size or (self.size == self.extent and len(self.runs[0]) == 1)

    @functools.cached_property
    def record(self) -> TypeRecord:
        record = TypeRecord.new()
        record.size, record.extent, record.element = self.size, self.extent, element_of(self.dtype)
        record.low, record.high = self.true_lb, self.true_ub
        if not self.is_dense:
            runs, starts, ends = self._listed = Runs.new(), self.runs[0], np.cumsum(self.runs[1])
            runs.count, runs.period = len(starts), self.extent
            runs.starts, runs.ends, record.runs = Words(starts.ctypes.data), Words(ends.ctypes.data), runs
        return record

    def elements_in(self, size: int) -> int | None:
        """Count the elements in the first `size` bytes of its items. Give None if those end within one."""
        if not self.size:
            return 0
        found, size = size // self.size * self.elements, size % self.size
        for part in self.parts if size else ():
            if (own := part.old.elements_in(taken := min(size, part.items * part.old.size))) is None:
                return None
            found, size = found + own, size - taken
        return None if size else found


MIXED = TypeMap.of_element("V1", 1, 1, None)  # the elements of a type that has several kinds count as these


def spaced(count: int, stride: int) -> Sequence[int]:
    if count < 0:
        raise MPIError(ERR_COUNT, f"the count {count} is negative")
    return range(0, count * stride, stride) if stride else [0] * count


def struct(parts: Sequence[TypePart]) -> TypeMap:
    """Make a type that is padded as a C struct is, unless one of its parts has been resized."""
    made = TypeMap(parts)
    made.extent += 0 if made.is_resized else -made.extent % made.alignment
    return made


def _selection(old: TypeMap, axes: list[tuple[int, Sequence[int], Any]], order: int) -> TypeMap:
    """Make part of an array. Each axis has its length, and the starts and lengths of its chosen blocks."""
    for size, starts, lengths in reversed(axes) if order == ORDER_C else axes:
        part = TypePart(old, [start * old.extent for start in starts], lengths)
        old = TypeMap([part], (0, size * old.extent))
    return old


def subarray(old: TypeMap, sizes: list[int], subsizes: list[int], starts: list[int], order: int) -> TypeMap:
    if not sizes or not len(sizes) == len(subsizes) == len(starts):
        raise ValueError("sizes, subsizes and starts must have one entry for each of at least one axis")
    if not all(0 <= start <= start + length <= size for size, length, start in zip(sizes, subsizes, starts)):
        raise MPIError(ERR_ARG, f"a block of {subsizes} at {starts} does not lie within {sizes}")
    return _selection(old, [(size, [start], n) for size, n, start in zip(sizes, subsizes, starts)], order)


def darray(old: TypeMap, size: int, rank: int, order: int, *by_axis: list[int]) -> TypeMap:
    """Make a rank's part of a distributed array, from its `gsizes`, `distribs`, `dargs` and `psizes`."""
    if not 0 <= rank < size == math.prod(by_axis[3]):
        raise MPIError(ERR_ARG, f"a grid of {by_axis[3]} does not have rank {rank} of {size}")
    axes: list[tuple[int, Sequence[int], Any]] = []
    for length, how, block, ranks in zip(*by_axis, strict=True):
        size //= ranks
        if how == DISTRIBUTE_NONE or block == DISTRIBUTE_DFLT_DARG:
            block = -(-length // ranks) if how in (DISTRIBUTE_NONE, DISTRIBUTE_BLOCK) else 1
        if block < 1 or (how == DISTRIBUTE_BLOCK and block * ranks < length):
            raise MPIError(ERR_ARG, f"{ranks} blocks of {block} do not cover an axis of {length}")
        starts = range(rank // size % ranks * block, length, ranks * block)
        axes.append((length, starts, [min(block, length - start) for start in starts]))
    return _selection(old, axes, order)
