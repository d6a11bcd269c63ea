"""Tasks as a list of a back end's calls and our own kernels, all compiled in advance."""

import itertools
from collections.abc import Hashable, Iterable, Iterator

from ..arrays.intake import Array
from ..kernels.cuda import packing
from ..numerics import dtypes
from .actions import Actions, as_bytes, flat
from .combining import Combiner, World, chunk_bytes
from .plans import Action
from .tasks import Allgather, Broadcast, Copy, Move, Reduce, Run, Task, Transmission

PACKED_BYTES = 4 << 20  # up to here, copying an array twice should cost less than three launches of its own


class Lowering:
    """A call's arrays are independent once their copies are made, so its actions go in four stages."""

    def __init__(self, make: Actions, world: World) -> None:
        self._make, self._world, self._kind = make, world, make.kind
        self._rank, self._size = world.rank, world.size
        self._before: list[Action] = []
        self._together: list[Action] = []  # the library's calls, as one group
        self._in_turn: list[Action] = []  # those that share the scratch memory
        self._after: list[Action] = []
        self._to_pack: dict[Hashable, list[Reduce]] = {}

    def add(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if isinstance(task, Copy):
                self._before += self._make.copy(task.target, task.source)
            elif isinstance(task, Move):
                self._move(task)
            elif isinstance(task, Allgather):
                self._allgather(task)
            elif isinstance(task, Broadcast):
                self._broadcast(task)
            elif isinstance(task, Transmission):
                self._message(task)
            elif task.source.size:
                self._reduce(task)
        for alike in self._to_pack.values():
            for bucket in self._buckets(alike):
                self._combine(bucket)
        together = self._make.grouped(self._together)
        self._make.plan.actions += [*self._before, *together, *self._in_turn, *self._after]

    def _contiguous(self, array: Array, read: bool, written: bool) -> Array:
        """Libraries take no strides, so a strided array is copied whole."""
        if array.flags.c_contiguous:
            return array
        if not self._make.has_kernels:
            raise ValueError(f"arrays on {self._kind.device_kind} must be contiguous")
        temporary_like = self._make.plan.temporary_like(array)
        self._before += self._make.copy(temporary_like, array) if read else []
        self._after += self._make.copy(array, temporary_like) if written else []
        return temporary_like

    # Moving data

    def _message(self, task: Transmission) -> None:
        sends = [] if task.source is None else [(task.dst, self._contiguous(task.source, True, False))]
        receives = [] if task.target is None else [(task.src, self._contiguous(task.target, False, True))]
        self._together += self._make.exchange(sends, receives)

    def _broadcast(self, task: Broadcast) -> None:
        buffer = as_bytes(self._contiguous(task.array, self._rank == task.root, self._rank != task.root))
        self._together += self._make.call("broadcast", buffer, task.root) if buffer.size else []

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
            self._together += self._make.call("allgather", as_bytes(source), as_bytes(target))

    def _move(self, task: Move) -> None:
        whole: dict[int, Array] = {}
        for runs, written in ((task.sends, False), (task.receives, True)):
            arrays = {id(run.array): run.array for run in runs}
            whole |= {key: self._contiguous(array, not written, written) for key, array in arrays.items()}
        sends, receives = (
            {run.peer: as_bytes(whole[id(run.array)], run.offset, run.length) for run in runs}
            for runs in (task.sends, task.receives)
        )
        self._together += self._make.exchange(sends.items(), receives.items())
        if self._rank in sends and self._rank in receives:
            self._in_turn += self._make.copy(receives[self._rank], sends[self._rank])

    # Reductions

    def _is_the_librarys(self, task: Reduce) -> bool:
        """Tell whether the library combines it: where that gives the defined value, or need not."""
        dtype, op, exact = task.source.dtype, task.op, self._world.exact
        if not isinstance(op, str) or task.scanned is not None or (task.scales and dtypes.is_half(dtype)):
            return False
        if exact is None:
            exact = dtypes.is_half(dtype) and self._make.has_kernels
        may_differ = task.root is None and not task.parts and not exact
        return self._kind.is_exact(dtype, op, self._size) or (may_differ and self._kind.reduces(dtype, op))

    def _reduce(self, task: Reduce) -> None:
        in_place = task.target is task.source
        source = flat(self._contiguous(task.source, True, in_place))
        target = source if in_place else task.target
        if target is not None and not in_place:
            target = flat(self._contiguous(target, bool(task.scales), True))
        task = task._replace(source=source, target=target)
        if self._is_the_librarys(task) and not task.scales:
            self._together += self._library_reduce(task)
        elif not self._make.has_kernels:
            raise TypeError(
                f"on {self._kind.device_kind}, only the back end's own allreduce can combine {source.dtype}"
            )
        elif task.parts or task.scales or source.nbytes > PACKED_BYTES:
            self._combine([task])
        else:
            self._to_pack.setdefault((source.dtype, task.op, task.root, task.scanned), []).append(task)

    def _library_reduce(self, task: Reduce) -> list[Action]:
        call, source, target = self._make.call, task.source, task.target
        if task.root is not None:
            return call("reduce", source, source if target is None else target, task.op, task.root)
        if not task.parts:
            return call("allreduce", source, target, task.op)
        if len(set(task.parts)) == 1:
            return call("reduce_scatter", source, target, task.op)
        actions = []
        for root, (start, count) in enumerate(zip(itertools.accumulate(task.parts, initial=0), task.parts)):
            part = flat(source, start, count)
            if count:
                actions += call("reduce", part, target if root == self._rank else part, task.op, root)
        return actions

    def _buckets(self, tasks: list[Reduce]) -> Iterator[list[Reduce]]:
        """Cut them into lists that one launch can pack into one chunk."""
        bucket, room = list[Reduce](), chunk_bytes(self._make)
        for task in tasks:
            if bucket and (len(bucket) == packing.MOST_ARRAYS or task.source.nbytes > room):
                yield bucket
                bucket, room = [], chunk_bytes(self._make)
            bucket.append(task)
            room -= packing.padded(task.source.nbytes)
        yield bucket

    def _combine(self, bucket: list[Reduce]) -> None:
        """Reduce one array with our own kernels; or several, packed into one."""
        task, unpacking = bucket[0], []
        combiner = Combiner(self._make, self._world, task.op, task.source.dtype)
        source, target = task.source, task.target
        if len(bucket) > 1:
            source = combiner.reserve(sum(packing.padded(t.source.nbytes) for t in bucket) // source.itemsize)
            self._in_turn += self._make.pack(source, [t.source for t in bucket], inward=True)
            if target is not None:
                target, unpacking = source, self._make.pack(source, [t.target for t in bucket], inward=False)
        if target is not None and task.scanned is not None:
            combiner.scan(source, target, task.scanned)
        elif target is not None and task.parts:
            combiner.reduce_scatter(source, target, task.parts)
        elif target is not None and task.scales and self._is_the_librarys(task):
            combiner.update_from_library(source, target, task.scales)
        else:
            combiner.reduce(source, target, task.root, task.scales or ())
        self._in_turn += combiner.actions + unpacking
