"""`KernelJob`: a formula over broadcast operands, for Python to run on either target."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays.device import DeviceArray
from ..arrays.intake import Array
from ..jit.structs import PyObject
from ..numerics import dtypes, formulas
from ..numerics.dtypes import DType
from ..numerics.formulas import Formula
from ..pyobjects.arena import Arena, owner_of
from . import sweeps, threads
from .cpu import catalogue

Operand = Array | np.generic


class Walk(NamedTuple):
    """A `Sweep` in Python's terms."""

    starts: list[int]
    axes: list[tuple[int, tuple[int, ...]]]  # each one's length, and each operand's stride along it

    @property
    def size(self) -> int:
        return math.prod(length for length, _ in self.axes)


class KernelJob(NamedTuple):
    """Inputs broadcast to `out`, and either lie exactly on it or not at all. A number is a NumPy scalar."""

    formula: Formula
    out: Array
    inputs: Sequence[Operand]

    def _sweep(self) -> tuple[sweeps.Sweep, object]:
        """Give the job's sweep, with what keeps it alive."""
        arena, operands = Arena.new(), (self.out, *self.inputs)
        held = owner_of(arena)
        held.append(operands)
        return sweeps.arrange_arrays(arena, PyObject(id(operands)), self.formula.inputs[-1] is None), held

    def walk(self) -> Walk:
        sweep, _held = self._sweep()
        count = sweep.operand_count
        strides = sweep.strides.first(count * sweep.axis_count)
        lengths = sweep.lengths.first(sweep.axis_count)
        axes = [(length, tuple(strides[i * count : (i + 1) * count])) for i, length in enumerate(lengths)]
        return Walk(sweep.starts.first(count), axes)

    def on_cpu(self) -> Callable[[], None]:
        sweep, held = self._sweep()
        sweep.kernel = catalogue.kernel(self.formula, sweeps.letters(sweep))
        return functools.partial(lambda _held: threads.share_out(sweep), held)


def _in_words(array: Array, word: DType) -> Array:
    """View an array with one more axis, along the bytes of an element."""
    if not isinstance(array, DeviceArray):
        return array[..., None].view(word)
    shape, strides = (*array.shape, array.itemsize // word.itemsize), (*array.strides, word.itemsize)
    return DeviceArray(array.owner, array.pointer, shape, strides, word, array.device)


def copy(target: Array, source: Array) -> KernelJob:
    if not dtypes.is_numeric(source.dtype):
        starts = [array.pointer for array in (target, source) if isinstance(array, DeviceArray)]
        word = np.dtype(f"u{math.gcd(8, source.itemsize, *starts, *target.strides, *source.strides)}")
        target, source = _in_words(target, word), _in_words(source, word)
    return KernelJob(formulas.identity(source.dtype), target, [source])
