"""Tasks as a list of a back end's calls and our own kernels, all compiled and allocated in advance."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..arrays import intake, layout
from ..arrays.device import CPU, CUDA
from ..arrays.intake import Array
from ..kernels import dispatch, jobs
from ..kernels.jobs import Job
from ..numerics import combining_tree, dtypes, formulas, ops
from ..numerics.dtypes import BYTE, DType
from .interface import Backend
from .tasks import Broadcast, Copy, Move, Reduce, Task

SCRATCH_BYTES = 32 << 20

Action = Callable[[Any, int], object]  # given the connected back end and the stream


def _flat(array: Array, start: int = 0, count: int | None = None) -> Array:
    return layout.window(
        array, start * array.itemsize, (array.size - start if count is None else count,), array.dtype
    )


def _bytes(array: Array, offset: int = 0, length: int | None = None) -> Array:
    return layout.window(array, offset, (array.nbytes if length is None else length,), BYTE)


class Lowering:
    def __init__(
        self, kind: type[Backend], rank: int, size: int, exact: bool, scratch: Callable[[], Array]
    ) -> None:
        self.actions: list[Action] = []
        self._kind, self._rank, self._size, self._exact, self._scratch = kind, rank, size, exact, scratch
        self._ours = kind.device_kind in (CPU, CUDA)  # whether our kernels run there
        self._after: list[tuple[Array, Array]] = []

    def _kernel(self, job: Job) -> None:
        if job.out.size:
            run = dispatch.bind(job)
            self.actions.append(lambda backend, stream: run())

    def _copy(self, target: Array, source: Array) -> None:
        if layout.coincide(target, source):
            return
        if self._ours:
            self._kernel(jobs.copy(target, source))
        else:
            self.actions.append(lambda backend, stream: backend.copy(target, source))

    def _exchange(self, sends: Sequence[tuple[int, Array]], receives: Sequence[tuple[int, Array]]) -> None:
        out, into = (
            [(p, _bytes(a)) for p, a in pairs if p != self._rank and a.size] for pairs in (sends, receives)
        )
        if out or into:
            self.actions.append(lambda backend, stream: backend.exchange(out, into, stream))

    def _contiguous(self, array: Array, read: bool, written: bool) -> Array:
        """Libraries take no strides, so a strided array is copied whole."""
        if array.flags.c_contiguous:
            return array
        if not self._ours:
            raise ValueError(f"arrays on {self._kind.device_kind} must be contiguous")
        twin = intake.twin(array)
        if read:
            self._copy(twin, array)
        if written:
            self._after.append((array, twin))
        return twin

    def _write_back(self) -> None:
        while self._after:
            self._copy(*self._after.pop())

    def add(self, task: Task) -> None:
        if isinstance(task, Copy):
            self._copy(task.target, task.source)
        elif isinstance(task, Move):
            self._move(task)
        elif isinstance(task, Broadcast):
            self._broadcast(task)
        elif task.source.size:
            self._reduce(task)
        self._write_back()

    def message(self, source: Array | None, dst: Any, target: Array | None, src: Any) -> None:
        sends = [] if source is None else [(dst, self._contiguous(source, True, False))]
        self._exchange(sends, [] if target is None else [(src, self._contiguous(target, False, True))])
        self._write_back()

    def _broadcast(self, task: Broadcast) -> None:
        buffer = _bytes(self._contiguous(task.array, self._rank == task.root, self._rank != task.root))
        if buffer.size:
            self.actions.append(lambda backend, stream: backend.broadcast(buffer, task.root, stream))

    def _move(self, task: Move) -> None:
        flat: dict[int, Array] = {}
        for runs, written in ((task.sends, False), (task.receives, True)):
            arrays = {id(run.array): run.array for run in runs}
            flat |= {key: self._contiguous(array, not written, written) for key, array in arrays.items()}
        sends, receives = (
            [(run.peer, _bytes(flat[id(run.array)], run.offset, run.length)) for run in runs]
            for runs in (task.sends, task.receives)
        )
        self._exchange(sends, receives)
        if self._rank in dict(sends) and self._rank in dict(receives):
            self._copy(dict(receives)[self._rank], dict(sends)[self._rank])

    def _reduce(self, task: Reduce) -> None:
        dtype, op, everyone = task.source.dtype, task.op, task.root is None and not task.parts
        source = self._contiguous(task.source, True, False)
        if task.target is task.source and source is not task.source:
            target: Array | None = source
            self._after.append((task.source, source))
        else:
            target = None if task.target is None else self._contiguous(task.target, bool(task.scales), True)
        native = everyone and not self._exact and isinstance(op, str) and self._kind.reduces(dtype, op)
        if native and not task.scales and target is not None:
            return self._allreduce(_flat(source), _flat(target), op)
        if not self._ours:
            raise TypeError(
                f"on {self._kind.device_kind}, only the back end's own allreduce can combine {dtype}"
            )

        # Scratch holds a piece from each rank, as many partial results, and the whole chunk's result.
        wide = dtypes.widened(dtype)
        piece = max(16, SCRATCH_BYTES // (3 * self._size * wide.itemsize) // 16 * 16)
        if task.parts and target is not None:
            starts = list(itertools.accumulate(task.parts, initial=0))
            for done in range(0, task.parts[0], piece):
                shares = [
                    _flat(source, s + done, max(0, min(piece, n - done))) for s, n in zip(starts, task.parts)
                ]
                self._combine(op, shares, _flat(target, done, shares[self._rank].size), piece)
            return None
        for start in range(0, source.size, piece * self._size):
            chunk = _flat(source, start, min(piece * self._size, source.size - start))
            if target is None or task.scales:
                result = layout.window(
                    self._scratch(),
                    2 * self._size * piece * wide.itemsize,
                    chunk.shape,
                    wide if task.scales else dtype,
                )
            else:
                result = _flat(target, start, chunk.size)
            if native and wide == dtype:
                self._allreduce(chunk, result, op)
            else:
                results = self._split(result)
                self._combine(op, self._split(chunk), results[self._rank], piece)
                wanting = range(self._size) if task.root is None else [task.root]
                self._exchange(
                    [(r, results[self._rank]) for r in wanting],
                    list(enumerate(results)) * (target is not None),
                )
            if task.scales and target is not None:
                self._update(_flat(target, start, chunk.size), result, task.scales)
        return None

    def _allreduce(self, source: Array, target: Array, op: ops.Op) -> None:
        self.actions.append(lambda backend, stream: backend.allreduce(source, target, op, stream))

    def _split(self, chunk: Array) -> list[Array]:
        each = -(-chunk.size // self._size // 16) * 16
        return [_flat(chunk, r * each, max(0, min(each, chunk.size - r * each))) for r in range(self._size)]

    def _combine(self, op: ops.Op, shares: Sequence[Array], result: Array, piece: int) -> None:
        """Send each rank its share, and give this rank's the defined value."""
        dtype, count = shares[0].dtype, result.size
        wide = dtypes.widened(dtype)
        slots: Iterator[int] = itertools.count(0, piece * wide.itemsize)

        def buffer(kind: DType) -> Array:
            return layout.window(self._scratch(), next(slots), (count,), kind)

        leaves = [shares[r] if r == self._rank else buffer(dtype) for r in range(self._size)]
        self._exchange(list(enumerate(shares)), list(enumerate(leaves)))

        def fold(tree: combining_tree.Subtree, into: Array | None) -> Array:
            if tree[1] - tree[0] == 1:
                return leaves[tree[0]]
            left, right = (fold(child, None) for child in combining_tree.children(tree))
            divide = op == "avg" and into is not None
            into = buffer(wide) if into is None else into
            divisor = [ops.divisor_dtype(dtype).type(self._size)] * divide
            self._kernel(
                Job(
                    ops.combine(op, left.dtype, right.dtype, into.dtype, divide),
                    into,
                    [left, right, *divisor],
                )
            )
            return into

        if self._size > 1:
            fold((0, self._size), result)
        else:
            self._kernel(Job(formulas.cast(dtype, result.dtype), result, leaves))

    def _update(self, x: Array, reduced: Array, scales: Sequence[Array]) -> None:
        work = formulas.scale_dtype(x.dtype, reduced.dtype)
        a, b = (  # a scale that was a number is still on the host
            work.type(s.flat[0])
            if intake.device_of(s) != intake.device_of(x) and isinstance(s, np.ndarray)
            else layout.window(s, 0, (), s.dtype)
            for s in scales
        )
        self._kernel(
            Job(
                formulas.scaled("scaled_add", x.dtype, reduced.dtype, a.dtype, b.dtype, x.dtype),
                x,
                [x, reduced, a, b],
            )
        )
