"""Tasks as a list of a back end's calls and our own kernels, all compiled and allocated in advance."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..arrays import layout
from ..arrays.device import CPU, CUDA, DeviceArray
from ..arrays.intake import Array
from ..kernels import jobs
from ..kernels.cuda.launch import Launch
from ..kernels.jobs import Job
from ..numerics import combining_tree, dtypes, formulas, ops
from ..numerics.dtypes import BYTE, DType
from .interface import Backend
from .plans import Action, Plan, Slot, library_call
from .tasks import Allgather, Broadcast, Copy, Message, Move, Reduce, Run, Task

SCRATCH_BYTES = 32 << 20


def _flat(array: Array, start: int = 0, count: int | None = None) -> Array:
    return layout.window(
        array, start * array.itemsize, (array.size - start if count is None else count,), array.dtype
    )


def _bytes(array: Array, offset: int = 0, length: int | None = None) -> Array:
    return layout.window(array, offset, (array.nbytes if length is None else length,), BYTE)


def _grouped(kind: type[Backend], actions: Sequence[Action]) -> Action:
    def bind(library: Any) -> Callable[[int], None]:
        calls = [action(library) for action in actions]

        def run(stream: int) -> None:
            with kind.group():
                for call in calls:
                    call(stream)

        return run

    return bind


class Lowering:
    """A call's arrays are independent once their copies are made, so its actions go in four stages."""

    def __init__(
        self, plan: Plan, kind: type[Backend], rank: int, size: int, exact: bool, scratch: Callable[[], Array]
    ) -> None:
        self._plan, self._kind, self._rank, self._size = plan, kind, rank, size
        self._exact, self._scratch = exact, scratch
        self._ours = kind.device_kind in (CPU, CUDA)  # whether our kernels run there
        self._before: list[Action] = []
        self._together: list[Action] = []  # the library's calls, as one group
        self._in_turn: list[Action] = []  # those that share the scratch memory
        self._after: list[Action] = []

    def add(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if isinstance(task, Copy):
                self._before += self._copy(task.target, task.source)
            elif isinstance(task, Move):
                self._move(task)
            elif isinstance(task, Allgather):
                self._allgather(task)
            elif isinstance(task, Broadcast):
                self._broadcast(task)
            elif isinstance(task, Message):
                self._message(task)
            elif task.source.size:
                self._reduce(task)
        together = [_grouped(self._kind, self._together)] if len(self._together) > 1 else self._together
        self._plan.actions += [*self._before, *together, *self._in_turn, *self._after]

    # Each of these gives the actions for one thing, which may be none.

    def _call(self, name: str, *args: Any) -> list[Action]:
        return [library_call(name, *map(self._plan.follow, args))]

    def _kernel(self, job: Job, numbers: Sequence[tuple[int, Slot]] = ()) -> list[Action]:
        """`numbers` are the operands that each call has its own value for."""
        if not job.out.size:
            return []
        if not isinstance(job.out, DeviceArray):
            run = job.on_cpu()
            return [lambda library: lambda stream: run()]
        operands, plan, launch = (
            list(map(self._plan.follow, (job.out, *job.inputs))),
            self._plan,
            Launch(job),
        )

        def with_numbers(stream: int) -> None:
            for k, slot in numbers:
                launch.set_number(k, operands[k].dtype.type(plan.values[slot.place]))
            launch(stream)

        return [lambda library: with_numbers if numbers else launch]

    def _copy(self, target: Array, source: Array) -> list[Action]:
        if self._ours:
            return self._kernel(jobs.copy(target, source))
        self._plan.follow(target), self._plan.follow(source)
        return [
            lambda library: lambda stream: layout.coincide(target, source) or library.copy(target, source)
        ]

    def _exchange(
        self, sends: Iterable[tuple[int, Array]], receives: Iterable[tuple[int, Array]]
    ) -> list[Action]:
        out, into = (
            [(p, self._plan.follow(_bytes(a))) for p, a in pairs if p != self._rank and a.size]
            for pairs in (sends, receives)
        )
        return self._call("exchange", out, into) if out or into else []

    # Tasks

    def _contiguous(self, array: Array, read: bool, written: bool) -> Array:
        """Libraries take no strides, so a strided array is copied whole."""
        if array.flags.c_contiguous:
            return array
        if not self._ours:
            raise ValueError(f"arrays on {self._kind.device_kind} must be contiguous")
        twin = self._plan.twin(array)
        self._before += self._copy(twin, array) if read else []
        self._after += self._copy(array, twin) if written else []
        return twin

    def _message(self, task: Message) -> None:
        sends = [] if task.source is None else [(task.dst, self._contiguous(task.source, True, False))]
        receives = [] if task.target is None else [(task.src, self._contiguous(task.target, False, True))]
        self._together += self._exchange(sends, receives)

    def _broadcast(self, task: Broadcast) -> None:
        buffer = _bytes(self._contiguous(task.array, self._rank == task.root, self._rank != task.root))
        self._together += self._call("broadcast", buffer, task.root) if buffer.size else []

    def _allgather(self, task: Allgather) -> None:
        length, ranks = task.source.nbytes, range(self._size)
        if not self._kind.gathers:
            sends = [Run(rank, task.source, 0, length) for rank in ranks]
            self._move(Move(sends, [Run(rank, task.target, rank * length, length) for rank in ranks]))
        elif length:
            source, target = (
                self._contiguous(task.source, True, False),
                self._contiguous(task.target, False, True),
            )
            self._together += self._call("allgather", _bytes(source), _bytes(target))

    def _move(self, task: Move) -> None:
        flat: dict[int, Array] = {}
        for runs, written in ((task.sends, False), (task.receives, True)):
            arrays = {id(run.array): run.array for run in runs}
            flat |= {key: self._contiguous(array, not written, written) for key, array in arrays.items()}
        sends, receives = (
            {run.peer: _bytes(flat[id(run.array)], run.offset, run.length) for run in runs}
            for runs in (task.sends, task.receives)
        )
        self._together += self._exchange(sends.items(), receives.items())
        if self._rank in sends and self._rank in receives:
            self._in_turn += self._copy(receives[self._rank], sends[self._rank])

    def _reduce(self, task: Reduce) -> None:
        in_place, dtype, op = task.target is task.source, task.source.dtype, task.op
        source = self._contiguous(task.source, True, in_place)
        target = source if in_place else task.target
        if target is not None and not in_place:
            target = self._contiguous(target, bool(task.scales), True)
        is_exact = isinstance(op, str) and self._kind.is_exact(dtype, op, self._size)
        may_differ = (
            task.root is None and not task.parts and not self._exact
        )  # as the manual says of allreduce
        native = is_exact or (may_differ and isinstance(op, str) and self._kind.reduces(dtype, op))
        if native and not task.scales and task.scanned is None:
            self._together += self._library_reduce(
                task, _flat(source), None if target is None else _flat(target)
            )
        elif self._ours and task.scanned is not None and target is not None:
            self._scan(op, source, target, task.scanned)
        elif self._ours:
            self._reduce_in_scratch(task, source, target, native)
        else:
            raise TypeError(
                f"on {self._kind.device_kind}, only the back end's own allreduce can combine {dtype}"
            )

    def _library_reduce(self, task: Reduce, source: Array, target: Array | None) -> list[Action]:
        if task.root is not None:
            return self._call("reduce", source, source if target is None else target, task.op, task.root)
        if not task.parts:
            return self._call("allreduce", source, target, task.op)
        if len(set(task.parts)) == 1:
            return self._call("reduce_scatter", source, target, task.op)
        actions = []
        for root, (start, count) in enumerate(zip(itertools.accumulate(task.parts, initial=0), task.parts)):
            part = _flat(source, start, count)
            if count:
                actions += self._call("reduce", part, target if root == self._rank else part, task.op, root)
        return actions

    def _piece(self, dtype: DType) -> int:
        """Scratch holds a piece from each rank, as many partial results, and the whole chunk's result."""
        return max(16, SCRATCH_BYTES // (3 * self._size * dtypes.widened(dtype).itemsize) // 16 * 16)

    def _reduce_in_scratch(self, task: Reduce, source: Array, target: Array | None, native: bool) -> None:
        dtype, op = source.dtype, task.op
        wide, piece = dtypes.widened(dtype), self._piece(dtype)
        if task.parts and target is not None:
            starts = list(itertools.accumulate(task.parts, initial=0))
            for done in range(0, task.parts[0], piece):
                shares = [
                    _flat(source, s + done, max(0, min(piece, n - done))) for s, n in zip(starts, task.parts)
                ]
                self._combine(op, shares, _flat(target, done, shares[self._rank].size), piece)
            return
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
                self._in_turn += self._call("allreduce", chunk, result, op)
            else:
                results = self._split(result)
                self._combine(op, self._split(chunk), results[self._rank], piece)
                wanting = range(self._size) if task.root is None else [task.root]
                self._in_turn += self._exchange(
                    [(r, results[self._rank]) for r in wanting],
                    list(enumerate(results)) * (target is not None),
                )
            if task.scales and target is not None:
                self._update(_flat(target, start, chunk.size), result, task.scales)

    def _split(self, chunk: Array) -> list[Array]:
        each = -(-chunk.size // self._size // 16) * 16
        return [_flat(chunk, r * each, max(0, min(each, chunk.size - r * each))) for r in range(self._size)]

    def _buffers(self, piece: int, dtype: DType, count: int) -> Callable[[DType], Array]:
        """What gives out the scratch memory, `count` elements at a time."""
        slots: Iterator[int] = itertools.count(0, piece * dtypes.widened(dtype).itemsize)
        return lambda kind: layout.window(self._scratch(), next(slots), (count,), kind)

    def _scan(self, op: ops.Op, source: Array, target: Array, ranks: int) -> None:
        """A rank sends each piece to all after it."""
        piece, me = self._piece(source.dtype), self._rank
        for start in range(0, source.size, piece):
            mine, result = (_flat(x, start, min(piece, source.size - start)) for x in (source, target))
            buffer = self._buffers(piece, source.dtype, mine.size)
            before = [buffer(source.dtype) for _ in range(me)]
            self._in_turn += self._exchange([(r, mine) for r in range(me + 1, self._size)], enumerate(before))
            self._fold(op, [*before, mine][:ranks] or [ops.identity(op, source.dtype)], result, buffer)

    def _combine(self, op: ops.Op, shares: Sequence[Array], result: Array, piece: int) -> None:
        """Send each rank its share, and give this rank's the defined value."""
        buffer = self._buffers(piece, shares[0].dtype, result.size)
        leaves = [shares[r] if r == self._rank else buffer(shares[0].dtype) for r in range(self._size)]
        self._in_turn += self._exchange(enumerate(shares), enumerate(leaves))
        self._fold(op, leaves, result, buffer)

    def _fold(
        self, op: ops.Op, leaves: Sequence[Array], result: Array, buffer: Callable[[DType], Array]
    ) -> None:
        dtype = leaves[0].dtype
        wide = dtypes.widened(dtype)

        def fold(tree: combining_tree.Subtree, into: Array | None) -> Array:
            if tree[1] - tree[0] == 1:
                return leaves[tree[0]]
            left, right = (fold(child, None) for child in combining_tree.children(tree))
            divide = op == "avg" and into is not None
            into = buffer(wide) if into is None else into
            divisor = [ops.divisor_dtype(dtype).type(len(leaves))] * divide
            self._in_turn += self._kernel(
                Job(
                    ops.combine(op, left.dtype, right.dtype, into.dtype, divide),
                    into,
                    [left, right, *divisor],
                )
            )
            return into

        if len(leaves) > 1:
            fold((0, len(leaves)), result)
        else:
            self._in_turn += self._kernel(Job(formulas.cast(dtype, result.dtype), result, leaves))

    def _update(self, x: Array, reduced: Array, scales: Sequence[Array | Slot]) -> None:
        work = formulas.scale_dtype(x.dtype, reduced.dtype)
        a, b = (work.type(0) if isinstance(s, Slot) else layout.window(s, 0, (), s.dtype) for s in scales)
        formula = formulas.scaled("scaled_add", x.dtype, reduced.dtype, a.dtype, b.dtype, x.dtype)
        numbers = [(k, scale) for k, scale in enumerate(scales, 3) if isinstance(scale, Slot)]
        self._in_turn += self._kernel(Job(formula, x, [x, reduced, a, b]), numbers)
