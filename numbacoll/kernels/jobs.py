"""`Job`: a formula over broadcast operands, with its axes sorted and collapsed once for either target."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import layout
from ..arrays.device import DeviceArray, c_strides
from ..arrays.intake import Array
from ..arrays.layout import Axis
from ..numerics import formulas
from ..numerics.formulas import Formula

Operand = Array | np.generic


class Walk(NamedTuple):
    """Operands are in the order: output, inputs, and the index if the formula has one."""

    starts: list[int]  # from each operand's pointer to its first element
    axes: list[Axis]  # innermost first; at least one

    @property
    def size(self) -> int:
        return math.prod(length for length, _ in self.axes)


class Job(NamedTuple):
    """Inputs broadcast to `out`, and either lie exactly on it or not at all. A number is a NumPy scalar."""

    formula: Formula
    out: Array
    inputs: Sequence[Operand]
    fresh: bool = False  # `out` has just been allocated

    def walk(self) -> Walk:
        """Visit the output in memory order."""
        shape = self.out.shape
        table = [
            (0,) * (len(shape) - x.ndim) + tuple(s if n > 1 else 0 for n, s in zip(x.shape, x.strides))
            for x in (self.out, *self.inputs)
        ]
        if self.formula.inputs[-1] is None:
            table.append(c_strides(shape, 1))
        starts, axes = [0] * len(table), []
        for length, strides in zip(shape, zip(*table)):
            if strides[0] < 0:
                starts = [start + (length - 1) * stride for start, stride in zip(starts, strides)]
                strides = tuple(-stride for stride in strides)
            axes.append((length, strides))
        axes = layout.collapse(sorted(axes[::-1], key=lambda axis: axis[1][0]))
        sizes = tuple(x.itemsize if x.ndim else 0 for x in self.inputs)
        lone = (self.out.itemsize, *sizes, 1)[: len(table)]  # the same kernel as for many elements
        return Walk(starts, axes if axes and 0 not in shape else [(math.prod(shape), lone)])

    def bind(self) -> Callable[[], None]:
        """Compile and plan now; the result runs the job on the operands' contents at that time."""
        if isinstance(self.out, DeviceArray):
            from .cuda import launch

            return launch.bind(self)
        from .cpu import sweeps

        return sweeps.bind(self)


def copy(target: Array, source: Array) -> Job:
    return Job(formulas.identity(source.dtype), target, [source])
