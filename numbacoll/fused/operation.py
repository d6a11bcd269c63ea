"""`Operation`: checks an elementwise call once, and sends each repeat of it straight to the kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import gpu, intake, layout
from ..arrays.device import CPU, CUDA
from ..arrays.intake import Array, Family
from ..kernels import jobs
from ..kernels.cpu import catalogue, frames, sweeps
from ..kernels.jobs import Job, Operand
from ..numerics import dtypes
from ..numerics.dtypes import DType
from ..numerics.formulas import Formula
from . import recording
from .recording import RECORDERS, Step

MAX_PLANS = 512


class Typed(NamedTuple):
    """What a particular operation makes of its arguments."""

    inputs: list[Operand]
    broadcast: int  # how many of them give the shape; the rest are scales
    result: DType
    formula: Callable[[DType], Formula]  # given the output's dtype
    by_type: bool = True  # whether any numbers of the same types would do as well


class Work(NamedTuple):
    steps: list[Callable[[], None]]

    def run(self) -> None:
        for step in self.steps:
            step()


class Operation:
    def __init__(self, labels: Sequence[str], typed: Callable[..., Typed]) -> None:
        self._labels, self._typed = labels, typed
        self._repeats: dict[int, tuple[Any, ...]] = {}
        self._gpu_repeats: dict[Any, Callable[..., Any]] = {}
        self._fingerprint: Callable[..., int] = lambda *operands: 0  # the real one loads on first use

    def call(self, *operands: Any, out: Any = None) -> Any:
        repeat = self._repeats.get(self._fingerprint(out, *operands))
        if repeat is None or RECORDERS:
            return self._first(operands, out)
        run, plan, size, fresh = repeat
        if fresh:
            out = np.empty(*fresh)
        if run(plan, 0, size, out, *operands):
            raise sweeps.raised()
        return out

    def _gpu_key(self, operands: tuple[Any, ...], out: Any) -> Any:
        return self._fingerprint(out, *operands), *map(gpu.layout_key, (out, *operands))

    def _first(self, operands: tuple[Any, ...], out: Any) -> Any:
        if self._gpu_repeats and not RECORDERS:
            repeat = self._gpu_repeats.get(self._gpu_key(operands, out))
            if repeat and (result := repeat(out, operands)) is not None:
                return result
        if len(operands) != len(self._labels):
            raise TypeError(f"the function takes {len(self._labels)} operands, not {len(operands)}")
        self._fingerprint = catalogue.fingerprint()
        typed = self._typed(*operands)
        result, target, fresh = self._output(typed, operands, out)
        copies, inputs = _unshared(target, typed)
        job = Job(typed.formula(target.dtype), target, inputs, out is None)

        if recorder := recording.current():
            reads = [x for x in typed.inputs if not isinstance(x, np.generic)]
            recorder.steps.append(Step(Work([step.bind() for step in (*copies, job)]), reads, [target]))
            return result
        Work([step.bind() for step in (*copies, job)]).run()
        if out is None and type(result) is np.ndarray and not result.ndim:
            return result[()]
        arrays = [
            x for x, y in zip((result, *operands), (target, *inputs)) if sweeps.source_of(y) == frames.ARRAY
        ]
        small = all(type(x) in (int, bool) and -(2**63) <= x < 2**63 for x in operands if isinstance(x, int))
        if typed.by_type and small and not copies:
            if all(type(x) is np.ndarray for x in arrays):
                _remember(self._repeats, self._fingerprint(out, *operands), (*sweeps.prepare(job), fresh))
            elif all(map(gpu.is_cupy, arrays)):
                from ..kernels.cuda import launch

                _remember(self._gpu_repeats, self._gpu_key(operands, out), launch.repeater(job, fresh))
        return result

    def _output(self, typed: Typed, operands: Sequence[Any], out: Any) -> tuple[Any, Array, Any]:
        """What to return, its view, and the arguments of `np.empty` if it is new."""
        shaping = list(zip(self._labels, typed.inputs))[: typed.broadcast]
        try:
            shape = _broadcast([x.shape for _, x in shaping])
        except ValueError:
            listing = ", ".join(f"{label} has shape {x.shape}" for label, x in shaping if x.ndim)
            raise ValueError(f"the operands do not broadcast: {listing}") from None
        arrays = [(label, x) for label, x in zip(self._labels, typed.inputs) if not isinstance(x, np.generic)]
        fresh, label = None, "out"
        if out is None:
            intake.common_device(arrays)
            families = [
                Family.of(x, y) for x, y in zip(operands, typed.inputs) if not isinstance(y, np.generic)
            ]
            family = max(families, default=Family())
            full = [x for _, x in arrays if x.shape == shape]
            if family == Family() and full and all(x.flags.fnc for x in full):  # type: ignore[union-attr]
                fresh = (shape, typed.result, "F")
                out = np.empty(*fresh)  # type: ignore[call-overload]
            else:
                fresh, out = (shape, typed.result), family.empty(shape, typed.result)  # type: ignore[assignment]
        elif out is operands[0]:
            label = self._labels[0]
        target = intake.target(out, label)
        kind, _ = intake.common_device([*arrays, (label, target)])
        if kind not in (CPU, CUDA):
            raise TypeError(f"elementwise math runs on the CPU and on CUDA GPUs, not on {kind}")
        if target.shape != shape:
            raise ValueError(f"{label} has shape {target.shape}, but the operands broadcast to {shape}")
        if not dtypes.casts_same_kind(typed.result, target.dtype):
            raise TypeError(f"{label} is {target.dtype}, which cannot hold a result of {typed.result}")
        return out, target, fresh


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """`np.broadcast_shapes`, which stops at 32 dimensions."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        (length,) = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1} or {1}
        result.append(length)
    return tuple(result)


def _unshared(target: Array, typed: Typed) -> tuple[list[Job], list[Operand]]:
    """The inputs, each replaced by a copy if writing `target` would change it too early."""
    copies, inputs = [], []
    for k, x in enumerate(typed.inputs):
        if not isinstance(x, np.generic):
            if not layout.coincide(x, target) and layout.overlap(x, target):
                copies.append(jobs.copy(intake.twin(x), x))
                x = copies[-1].out
            if k >= typed.broadcast:
                x = layout.window(x, 0, (), x.dtype)
        inputs.append(x)
    return copies, inputs


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= MAX_PLANS:
        cache.clear()
    cache[key] = value


def operand(x: Any, label: str) -> Operand:
    """An operand that is not a Python number."""
    if isinstance(x, np.generic):
        dtypes.check(x.dtype, label)
        return x
    return intake.view(x, label)


def weak_type(x: Any) -> type | None:
    """The type of a Python number, which does not widen the arrays beside it."""
    return None if isinstance(x, np.generic) else next((t for t in intake.NUMBERS if isinstance(x, t)), None)
