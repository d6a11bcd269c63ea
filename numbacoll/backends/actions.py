"""`Actions`: makes what a plan is a list of, which are a library's calls and our own kernels."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..arrays import layout
from ..arrays.device import CPU, CUDA, DeviceArray
from ..arrays.intake import Array
from ..kernels import jobs
from ..kernels.cuda import packing
from ..kernels.cuda.alarms import Alarm
from ..kernels.cuda.launch import Launch, PackingLaunch
from ..kernels.jobs import KernelJob
from ..numerics.dtypes import BYTE
from .interface import Backend
from .plans import Action, Plan, PointerSlot, library_call

Transfers = Iterable[tuple[int, Array]]  # each has a peer, and what goes to it or comes from it


def flat(array: Array, start: int = 0, count: int | None = None) -> Array:
    """View some elements of a contiguous array."""
    return layout.window(
        array, start * array.itemsize, (array.size - start if count is None else count,), array.dtype
    )


def as_bytes(array: Array, offset: int = 0, length: int | None = None) -> Array:
    return layout.window(array, offset, (array.nbytes if length is None else length,), BYTE)


def _on_the_host(run: Callable[[], object]) -> list[Action]:
    return [lambda library: lambda stream: run()]


def _pack_on_the_host(packed: Any, arrays: Sequence[Any], inward: bool) -> None:
    lengths = [packing.padded(array.nbytes) // packed.itemsize for array in arrays]
    for array, start, length in zip(arrays, itertools.accumulate(lengths, initial=0), lengths):
        if inward:
            packed[start : start + array.size] = array
            packed[start + array.size : start + length] = array[-1]
        else:
            array[...] = packed[start : start + array.size]


class Actions:
    """Each method gives the actions for one thing, which may be none."""

    def __init__(self, plan: Plan, kind: type[Backend], rank: int, alarm: Alarm | None) -> None:
        """Prepare to add one rank's actions to a plan.

        A reducer's exception on a GPU sets the `alarm` off.
        """
        self.plan, self.kind, self.rank, self._alarm = plan, kind, rank, alarm
        self.has_kernels = kind.device_kind in (CPU, CUDA)

    def call(self, name: str, *args: Any) -> list[Action]:
        return [library_call(name, *map(self.plan.follow, args))]

    def exchange(self, sends: Transfers, receives: Transfers) -> list[Action]:
        """Leave out what is empty or is this rank's own, and move the rest."""
        out, into = (
            [(p, self.plan.follow(as_bytes(a))) for p, a in pairs if p != self.rank and a.size]
            for pairs in (sends, receives)
        )
        return self.call("exchange", out, into) if out or into else []

    def grouped(self, actions: Sequence[Action]) -> list[Action]:
        """Let the library enqueue these calls as one."""
        kind = self.kind

        def bind(library: Any) -> Callable[[int], None]:
            calls = [action(library) for action in actions]

            def run(stream: int) -> None:
                with kind.group():
                    for call in calls:
                        call(stream)

            return run

        return [bind] if len(actions) > 1 else list(actions)

    def kernel(self, job: KernelJob, numbers: Sequence[tuple[int, PointerSlot]] = ()) -> list[Action]:
        """Give the actions that run a kernel.

        `numbers` are the operands that each call has its own value for, counting the output as 0.
        """
        if not job.out.size:
            return []
        if not isinstance(job.out, DeviceArray):
            return _on_the_host(job.on_cpu())
        plan, launch = self.plan, Launch(job, self._alarm)
        operands = list(map(plan.follow, (job.out, *job.inputs)))

        def with_numbers(stream: int) -> None:
            for k, slot in numbers:
                launch.set_number(k, operands[k].dtype.type(plan.values[slot.place]))
            launch(stream)

        return [lambda library: with_numbers if numbers else launch]

    def copy(self, target: Array, source: Array) -> list[Action]:
        if self.has_kernels:
            return self.kernel(jobs.copy(target, source))
        self.plan.follow(target), self.plan.follow(source)
        return [
            lambda library: lambda stream: layout.coincide(target, source) or library.copy(target, source)
        ]

    def pack(self, packed: Array, arrays: Sequence[Any], inward: bool) -> list[Action]:
        """Copy flat arrays into one, or back, as `packing` lays them out."""
        if not isinstance(packed, DeviceArray):
            return _on_the_host(lambda: _pack_on_the_host(packed, arrays, inward))
        launch = PackingLaunch(self.plan.follow(packed), list(map(self.plan.follow, arrays)), inward)
        return [lambda library: launch]
