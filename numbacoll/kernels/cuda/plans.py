"""From a job to a kernel variant and the 64-bit words that it is launched with. Needs no GPU.

In each turn, a thread takes a group of `lanes` elements, so that it has several loads under way. The
output's layout decides which elements those are:

- `FLAT`: the output is one run of memory. A group is 16 aligned bytes of it, and may span rows. The few
  elements before the first group (the head) and after the last are the edges, and go one to a thread.
- `ROWS`: the output's rows are whole, aligned groups, so one division locates a group in every operand.
- `SPREAD`: any other output. A group's elements are a warp apart, so that a warp's stores lie together.

With a transposed input, the last two are `tiled`: a block of threads takes a rectangle of the two inner
axes, so that it uses whole sectors of every operand, and they meet in the L1 cache.

The words are: the number of turns, the head, and the edges; if it is tiled, the bits of a tile's width
and height, and the lengths of those two axes; a length, a multiplier and a shift for each axis but the
outermost; for each operand its pointer (or the number itself) and its stride along each axis; and for a
user's function, the rest of its captured values, where to report an exception, and the function's number.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from ...numerics.formulas import Formula
from ..jobs import KernelJob, Walk

ENTRY = "numbacoll_kernel"
BLOCK, WARP = 256, 32  # threads
TURNS, HEAD, EDGES, TILE = range(4)
VECTOR_BYTES = 16
_WIDEST_GROUP = 64  # bytes of one operand; past that, registers run short
_MOST_SPREAD = 8  # lanes, each of which has its own addresses
_TILE_BYTES = 64  # of the output in a tile's row: two sectors, and few cache lines of a transposed input

FLAT, ROWS, SPREAD = "flat", "rows", "spread"
# How an operand moves within a group: with it, not at all, not in the whole job, by its inner stride, or
# so that each element must be located.
VECTOR, CONSTANT, UNIFORM, NUMBER, STRIDED, GATHERED = "vkunsg"

Axes = list[tuple[int, tuple[int, ...]]]


class Variant(NamedTuple):
    formula: Formula
    order: str
    modes: str
    lanes: int
    axes: int
    tiled: bool
    wide: bool  # indices and offsets need 64 bits

    @property
    def is_builtin(self) -> bool:
        """Whether its code can be cached. A user's function, unlike ours, may also raise."""
        return isinstance(self.formula.function, str)

    @property
    def divisors(self) -> int:
        """Where the axes' words begin."""
        return TILE + 4 * self.tiled

    def operand(self, k: int) -> int:
        """Give the place where an operand's words begin."""
        return self.divisors + 3 * (self.axes - 1) + k * (1 + self.axes)

    @property
    def alarm(self) -> int:
        """Where the two words for a user's function begin."""
        return self.operand(len(self.modes)) + self.formula.captured_words

    @property
    def words(self) -> int:
        return self.alarm + 2 * (not self.is_builtin)


def divisor(length: int, bits: int) -> tuple[int, int]:
    """Find `m` and `s` such that `n // length == (mulhi(n, m) + n) >> s`, for any `n` below `2**(bits-1)`."""
    shift = (length - 1).bit_length()
    return (2**bits * (2**shift - length)) // length + 1, shift


def number_words(value: np.generic) -> list[int]:
    return np.frombuffer(value.tobytes().ljust(16, b"\0"), np.uint64).tolist()


def _is_linear(axes: Axes, k: int) -> bool:
    """Tell whether one stride takes that operand through all of its elements."""
    return all(outer[k] == length * inner[k] for (length, inner), (_, outer) in itertools.pairwise(axes))


def _transposed_axis(axes: Axes, sizes: list[int]) -> int:
    """Find the axis along which an input's elements lie together, if a block would miss them; or give 0."""
    length, inner = axes[0]
    for k, size in enumerate(sizes):
        steps = [(abs(strides[k]), axis) for axis, (_, strides) in enumerate(axes) if strides[k]]
        if size and inner[k] and (axis := min(steps)[1]) and (axis > 1 or length * sizes[0] > _TILE_BYTES):
            return axis
    return 0


class _Planner:
    """Its lists have an entry for each operand. The size of the element's index is 0."""

    def __init__(self, job: KernelJob, walk: Walk) -> None:
        self.operands = [job.out, *job.inputs]
        self.sizes = [dtype.itemsize if dtype else 0 for dtype in (job.formula.output, *job.formula.inputs)]
        self.numbers = {k: x for k, x in enumerate(self.operands) if isinstance(x, np.generic)}
        self.pointers = [0 if k in self.numbers else start for k, start in enumerate(walk.starts)]
        self.axes, self.size = list(walk.axes), walk.size
        self._check_alignment()
        self.tiled = bool(axis := _transposed_axis(self.axes, self.sizes))
        if self.tiled:
            self.axes.insert(1, self.axes.pop(axis))
        self.order, self.lanes, self.head = self._grouping()

    def _check_alignment(self) -> None:
        for k, x in enumerate(self.operands):
            unit = x.itemsize // (2 if x.dtype.kind == "c" else 1)
            if self.pointers[k] % unit or any(strides[k] % unit for _, strides in self.axes):
                raise ValueError(f"a GPU array of {x.dtype} must lie at multiples of {unit} bytes")

    def _is_vector(self, k: int, order: str, lanes: int, head: int) -> bool:
        size, outer = self.sizes[k], (strides[k] for _, strides in self.axes[1:])
        return (
            self.axes[0][1][k] == size
            and lanes * size >= VECTOR_BYTES
            and (self.pointers[k] + head * size) % VECTOR_BYTES == 0
            and (_is_linear(self.axes, k) if order == FLAT else not any(s % VECTOR_BYTES for s in outer))
        )

    def _grouping(self) -> tuple[str, int, int]:
        """Choose the order, the lanes in a group, and the head after which most accesses are aligned."""
        (length, inner), own = self.axes[0], self.sizes[0]
        moving = [k for k, size in enumerate(self.sizes) if size and inner[k]]
        lanes = min(VECTOR_BYTES // min(self.sizes[k] for k in moving), _WIDEST_GROUP // own)
        if lanes * max(self.sizes[k] for k in moving) <= _WIDEST_GROUP:
            if len(self.axes) > 1 and length % lanes == 0 and self._is_vector(0, ROWS, lanes, 0):
                return ROWS, lanes, 0
            heads = [head for head in range(lanes) if self._is_vector(0, FLAT, lanes, head)]
            if heads and not self.tiled:
                head = max(heads, key=lambda h: sum(self._is_vector(k, FLAT, lanes, h) for k in moving))
                return FLAT, lanes, head
        return SPREAD, min(_MOST_SPREAD, VECTOR_BYTES // own), 0

    def mode(self, k: int) -> str:
        if k in self.numbers:
            return NUMBER
        if not any(strides[k] for _, strides in self.axes):
            return UNIFORM
        if self.order == SPREAD or (self.order == FLAT and not _is_linear(self.axes, k)):
            return GATHERED
        if self._is_vector(k, self.order, self.lanes, self.head):
            return VECTOR
        return STRIDED if self.axes[0][1][k] else CONSTANT

    def counts(self) -> tuple[list[int], list[int]]:
        """Give the words before the divisors, and the lengths by which a number is taken apart."""
        lengths, head, edges, tile = [length for length, _ in self.axes], min(self.head, self.size), 0, []
        lengths[0] //= self.lanes if self.order == ROWS else 1
        if self.tiled:
            cells = BLOCK * (self.lanes if self.order == SPREAD else 1)
            across = _TILE_BYTES // self.sizes[0] // (self.lanes if self.order == ROWS else 1)
            width, height = (1 << (length - 1).bit_length() for length in lengths[:2])
            width = min(width, max(across, cells // height))
            height = min(height, cells // width)
            tile = [width.bit_length() - 1, height.bit_length() - 1, *lengths[:2]]
            lengths[:2] = -(-lengths[0] // width), -(-lengths[1] // height)
        turns = math.prod(lengths) << sum(tile[:2])
        if self.order == FLAT:
            turns = (self.size - head) // self.lanes
            edges = self.size - turns * self.lanes
        elif self.order == SPREAD:
            turns, edges = -(-turns // (WARP * self.lanes)) * WARP, turns
        return [turns, head, edges, *tile], lengths


def plan(job: KernelJob) -> tuple[Variant, list[int]]:
    """Give the variant and its words. In a `SPREAD` one, the edges' word has the count of all numbers."""
    planner = _Planner(job, job.walk())
    axes, operands = planner.axes, range(len(planner.sizes))
    words, lengths = planner.counts()
    reach = max(sum((n - 1) * abs(strides[k]) for n, strides in axes) for k in operands)
    wide = max(reach, words[TURNS] * planner.lanes) >= 2**31 - 2**24  # nor may the grid's stride overflow
    for length in lengths[:-1]:
        words += [length, *divisor(length, 64 if wide else 32)]
    for k in operands:
        if k in planner.numbers:
            words += number_words(planner.numbers[k]) + [0] * (len(axes) - 1)
        else:
            words += [planner.pointers[k], *(strides[k] for _, strides in axes)]
    modes = "".join(map(planner.mode, operands))
    variant = Variant(job.formula, planner.order, modes, planner.lanes, len(axes), planner.tiled, wide)
    return variant, [word % 2**64 for word in words] + [0] * (variant.words - len(words))
