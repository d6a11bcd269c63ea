"""`Combiner`: reductions with the defined value, from a library's data movement and our own kernels.

A large array goes in **chunks**, each cut into one **share** for every rank. The ranks exchange shares, each
combines its own in one kernel, and an allgather spreads the results. That is three launches for a chunk, and
a ring's bytes. A small array is gathered whole and combined by every rank, in two launches.

Across hosts of eight ranks, that exchange would cost the network several times a ring's bytes.
So the ranks of each **subtree** that lies on one host first combine every share among themselves, and only
those partial results cross. They are float32 for halves, so the network carries 1.5 times a ring's bytes.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import gpu, layout
from ..arrays.device import CUDA, DeviceArray
from ..arrays.intake import Array
from ..kernels.cuda.packing import padded
from ..kernels.cuda.plans import VECTOR_BYTES
from ..kernels.jobs import KernelJob, Operand
from ..numerics import combining_tree, dtypes, formulas, ops
from ..numerics.combining_tree import Subtree
from ..numerics.dtypes import DType
from ..numerics.formulas import Tree
from .actions import Actions, as_bytes, flat
from .plans import Action, PointerSlot

# On a GPU, a chunk must take long beside three launches. On the host, a smaller one costs less memory.
GPU_CHUNK_BYTES, HOST_CHUNK_BYTES = 64 << 20, 8 << 20
HOST_SCRATCH_BYTES = 8 * HOST_CHUNK_BYTES  # more than a chunk's buffers can take; untouched pages are free
SMALL_BYTES = 1 << 20  # of all ranks together; gathering that many should cost less than a third launch
MOST_LEAVES = 8  # of one kernel

Scales = Sequence[Array | PointerSlot]  # a and b, for `target = a*target + b*result`; or none
Span = tuple[int, int]  # the start and count of some elements


class World(NamedTuple):
    rank: int
    host_of: Sequence[int]
    exact: bool | None

    @property
    def size(self) -> int:
        return len(self.host_of)


def _leaves_of(nested: Any) -> list[Operand]:
    return [leaf for half in nested for leaf in _leaves_of(half)] if isinstance(nested, tuple) else [nested]


def _numbered(nested: Any, numbers: Iterator[int]) -> Tree:
    if not isinstance(nested, tuple):
        return next(numbers)
    return _numbered(nested[0], numbers), _numbered(nested[1], numbers)


def _merged(spans: Sequence[Span]) -> list[Span]:
    runs: list[Span] = []
    for start, count in spans:
        if runs and sum(runs[-1]) == start:
            runs[-1] = runs[-1][0], runs[-1][1] + count
        elif count:
            runs.append((start, count))
    return runs


class Combiner:
    """It plans one reduction of contiguous arrays into `actions`, which use the scratch memory in turn."""

    def __init__(self, make: Actions, world: World, op: ops.BoundOp, dtype: DType) -> None:
        self._make, self._op, self._dtype, self._wide = make, op, dtype, dtypes.widened(dtype)
        self._rank, self._size = world.rank, world.size
        make.plan.kept.append(op)
        subtrees = combining_tree.cover(world.host_of, (0, world.size))
        self._subtrees = subtrees if len(subtrees) > 1 else [(r, r + 1) for r in range(world.size)]
        # So that a piece from every rank makes a chunk, in whole vectors.
        self._unit = max(1, VECTOR_BYTES // dtype.itemsize)
        self._piece = max(1, chunk_bytes(make) // self._size // VECTOR_BYTES) * self._unit
        self._reserved = self._used = 0
        self.actions: list[Action] = []

    def _buffer(self, count: int, dtype: DType) -> Array:
        offset, self._used = self._used, self._used + padded(count * dtype.itemsize)
        return self._make.plan.scratch(offset, count, dtype)

    def reserve(self, count: int) -> Array:
        """Give scratch memory that the reduction leaves alone."""
        buffer = self._buffer(count, self._dtype)
        self._reserved = self._used
        return buffer

    def _steps(self, start: int, end: int, step: int) -> Iterator[Span]:
        """Yield spans, each of which has the scratch memory to itself."""
        for at in range(start, end, step):
            self._used = self._reserved
            yield at, min(step, end - at)

    # The reductions

    def reduce(self, source: Array, target: Array | None, root: int | None, scales: Scales = ()) -> None:
        """Reduce to the root, or with None to every rank."""
        size, wanting = self._size, range(self._size) if root is None else [root]
        is_small = size <= 2 or size * source.nbytes <= SMALL_BYTES
        shared_out = 0 if is_small else source.size - source.size % (size * self._unit)
        for start, count in self._steps(0, shared_out, size * self._piece):
            if target is None or scales:
                results = self._buffer(count, self._wide if scales else self._dtype)
            else:
                results = flat(target, start, count)
            each = count // size
            own = flat(results, self._rank * each, each)
            self._combine_shares(source, [(start + rank * each, each) for rank in range(size)], own)
            self._gather(own, results, wanting)
            if target is not None and scales:
                self._update(flat(target, start, count), results, scales)
        for start, count in self._steps(shared_out, source.size, self._piece):
            mine = flat(source, start, count)
            rows = self._gather(mine, self._buffer(size * count, self._dtype), wanting)
            if target is not None:
                self._fold(self._as_leaves(rows), (0, size), flat(target, start, count), True, scales)

    def reduce_scatter(self, source: Array, target: Array, parts: Sequence[int]) -> None:
        """Combine all ranks' sources, and leave each rank its part.

        `parts` has each rank's count of elements, the largest first.
        """
        starts = list(itertools.accumulate(parts, initial=0))
        for done, most in self._steps(0, parts[0], self._piece):
            shares = [(start + done, max(0, min(most, count - done))) for start, count in zip(starts, parts)]
            self._combine_shares(source, shares, flat(target, done, shares[self._rank][1]))

    def scan(self, source: Array, target: Array, ranks: int) -> None:
        """Combine the first `ranks`. A rank sends each piece to all after it."""
        for start, count in self._steps(0, source.size, self._piece):
            mine = flat(source, start, count)
            before = [self._buffer(count, self._dtype) for _ in range(self._rank)]
            after = [(rank, mine) for rank in range(self._rank + 1, self._size)]
            self.actions += self._make.exchange(after, enumerate(before))
            leaves = [*before, mine][:ranks] or [ops.identity(self._op, self._dtype)]
            self._fold(self._as_leaves(leaves), (0, len(leaves)), flat(target, start, count), True)

    def update_from_library(self, source: Array, target: Array, scales: Scales) -> None:
        """Update the target with the result of the library's own allreduce."""
        for start, count in self._steps(0, source.size, self._size * self._piece):
            result = self._buffer(count, self._dtype)
            self.actions += self._make.call("allreduce", flat(source, start, count), result, self._op)
            self._update(flat(target, start, count), result, scales)

    # Moving

    def _gather(self, mine: Array, everyone: Array, wanting: Sequence[int]) -> list[Array]:
        """Show each rank's array to those that want them. This rank's own row need not be filled."""
        rows = [
            mine if r == self._rank else flat(everyone, r * mine.size, mine.size) for r in range(self._size)
        ]
        if self._make.kind.gathers and len(wanting) == self._size > 1:
            self.actions += self._make.call("allgather", as_bytes(mine), as_bytes(everyone))
        else:
            receives = list(enumerate(rows)) * (self._rank in wanting)
            self.actions += self._make.exchange([(rank, mine) for rank in wanting], receives)
        return rows

    def _owner(self, subtree: Subtree, share: int) -> int:
        """Give the rank that combines a subtree's values of that share."""
        return subtree[0] + share * (subtree[1] - subtree[0]) // self._size

    def _combine_shares(self, source: Array, shares: Sequence[Span], result: Array) -> None:
        """Give this rank's share its defined value."""
        partials = self._combine_in_subtree(source, shares)
        owners = {subtree: self._owner(subtree, self._rank) for subtree in self._subtrees}
        leaves = {
            (low, high): partials[self._rank]
            if owner == self._rank
            else self._buffer(result.size, self._wide if high - low > 1 else self._dtype)
            for (low, high), owner in owners.items()
        }
        self.actions += self._make.exchange(partials.items(), zip(owners.values(), leaves.values()))
        self._fold(leaves, (0, self._size), result, True)

    def _combine_in_subtree(self, source: Array, shares: Sequence[Span]) -> dict[int, Array]:
        """Give the subtree's partial result of each share that this rank holds for it."""
        subtree = next(tree for tree in self._subtrees if self._rank in range(*tree))
        held: dict[int, list[int]] = {rank: [] for rank in range(*subtree)}
        for share in range(self._size):
            held[self._owner(subtree, share)].append(share)
        if len(held) == 1:
            return {share: flat(source, *span) for share, span in enumerate(shares)}
        runs = {rank: _merged([shares[share] for share in held[rank]]) for rank in held}
        arrived = [
            {
                r: flat(source, start, count) if r == self._rank else self._buffer(count, self._dtype)
                for r in held
            }
            for start, count in runs[self._rank]
        ]
        exchanges = []
        for turn in range(max(map(len, runs.values()))):
            sends = [(rank, flat(source, *spans[turn])) for rank, spans in runs.items() if turn < len(spans)]
            exchanges += self._make.exchange(sends, arrived[turn].items() if turn < len(arrived) else ())
        self.actions += self._make.grouped(exchanges)
        counts = [shares[share][1] for share in held[self._rank]]
        partials, done = self._buffer(sum(counts), self._wide), 0
        for (_, count), values in zip(runs[self._rank], arrived):
            leaves = {(rank, rank + 1): value for rank, value in values.items()}
            self._fold(leaves, subtree, flat(partials, done, count), False)
            done += count
        starts = itertools.accumulate(counts, initial=0)
        return {share: flat(partials, *span) for share, span in zip(held[self._rank], zip(starts, counts))}

    # Arithmetic

    @staticmethod
    def _as_leaves(values: Sequence[Operand]) -> dict[Subtree, Operand]:
        return {(rank, rank + 1): value for rank, value in enumerate(values)}

    def _fold(
        self,
        leaves: Mapping[Subtree, Operand],
        tree: Subtree,
        result: Array,
        is_last: bool,
        scales: Scales = (),
    ) -> None:
        """Combine a tree from the values of its parts, in as few kernels as their width allows."""

        def launch(nested: Any, out: Array, divides: bool = False, scales: Scales = ()) -> Array:
            inputs, (operands, numbers) = _leaves_of(nested), self._scale_operands(out, scales)
            kinds = [x.dtype for x in inputs], out.dtype, divides, [x.dtype for x in operands[1:]]
            formula = ops.fold(self._op, self._dtype, _numbered(nested, itertools.count()), *kinds)
            inputs += [ops.divisor_dtype(self._dtype).type(tree[1])] * divides
            numbers = [(1 + len(inputs) + k, slot) for k, slot in numbers]
            self.actions += self._make.kernel(
                KernelJob(formula, out, [*inputs, *operands, *self._captured(out)]), numbers
            )
            return out

        def pytree(node: Subtree) -> Any:
            if node in leaves:
                return leaves[node]
            halves = list(map(pytree, combining_tree.children(node)))
            while sum(counts := [len(_leaves_of(half)) for half in halves]) > MOST_LEAVES:
                larger = counts.index(max(counts))
                halves[larger] = launch(halves[larger], self._buffer(result.size, self._wide))
            return tuple(halves)

        launch(pytree(tree), result, is_last and self._op == "avg", scales)

    def _captured(self, out: Array) -> list[np.generic]:
        """Give the last input of a reducer's kernels, if it has one."""
        if isinstance(self._op, str):
            return []
        if not isinstance(out, DeviceArray):
            return self._op.captured()

        def copy(array: np.ndarray) -> tuple[Any, int]:
            temporary_like = gpu.upload(array, out.device[1])
            gpu.cuda().get_current_stream(out.device[1]).synchronize()  # later calls may be on any stream
            return temporary_like, temporary_like.data.ptr

        return self._op.captured(out.device, copy)

    def _scale_operands(
        self, x: Array, scales: Scales
    ) -> tuple[list[Operand], list[tuple[int, PointerSlot]]]:
        """Give x, a and b as a kernel takes them, and the places among those of each call's own numbers."""
        if not scales:
            return [], []
        zero: np.generic = formulas.scale_dtype(x.dtype, self._wide).type(0)
        operands = [zero if isinstance(s, PointerSlot) else layout.window(s, 0, (), s.dtype) for s in scales]
        return [x, *operands], [
            (k, scale) for k, scale in enumerate(scales, 1) if isinstance(scale, PointerSlot)
        ]

    def _update(self, x: Array, reduced: Array, scales: Scales) -> None:
        self._fold({(0, 1): reduced}, (0, 1), x, False, scales)


def chunk_bytes(make: Actions) -> int:
    return GPU_CHUNK_BYTES if make.kind.device_kind == CUDA else HOST_CHUNK_BYTES
