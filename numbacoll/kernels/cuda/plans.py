"""From a job to a kernel variant and the 64-bit words that it is launched with. Needs no GPU.

A thread takes a group of `lanes` neighbouring elements at a time. The words are: the number of
groups, the elements before them (the head), those before and after them together; a length, a
multiplier and a shift for each axis but the outermost; and for each operand its pointer (or the
number itself) and its stride along each axis.
"""

from typing import NamedTuple

import numpy as np

from ...numerics.formulas import Formula
from ..jobs import Job, Walk

ENTRY = "numbacoll_kernel"
GROUPS, HEAD, EDGES, DIVISORS = range(4)
VECTOR_BYTES = 16
_WIDEST_GROUP = 64  # bytes of one operand; past that, registers run short

# How an operand moves within a group: with it, not at all, not in the whole job, or by its stride.
VECTOR, CONSTANT, UNIFORM, NUMBER, STRIDED = "vkuns"


class Variant(NamedTuple):
    formula: Formula
    modes: str
    lanes: int
    axes: int
    wide: bool  # indices and offsets need 64 bits

    def operand(self, k: int) -> int:
        """Where an operand's words begin."""
        return DIVISORS + 3 * (self.axes - 1) + k * (1 + self.axes)

    @property
    def words(self) -> int:
        return self.operand(len(self.modes))


def divisor(length: int, bits: int) -> tuple[int, int]:
    """`m` and `s` such that `n // length == (mulhi(n, m) + n) >> s`, for any `n` below `2**(bits-1)`."""
    shift = (length - 1).bit_length()
    return (2**bits * (2**shift - length)) // length + 1, shift


def number_words(value: np.generic) -> list[int]:
    return np.frombuffer(value.tobytes().ljust(16, b"\0"), np.uint64).tolist()


def _grouping(walk: Walk, pointers: list[int], sizes: list[int]) -> tuple[int, int]:
    """The lanes in a group, and the head after which every access is aligned; one lane if there is none."""
    (length, inner), outer = walk.axes[0], walk.axes[1:]
    moving = [k for k, size in enumerate(sizes) if size and inner[k]]
    lanes = VECTOR_BYTES // min(sizes[k] for k in moving)
    if any(inner[k] != sizes[k] or lanes * sizes[k] > _WIDEST_GROUP for k in moving):
        return 1, 0
    if outer and (length % lanes or any(strides[k] % VECTOR_BYTES for _, strides in outer for k in moving)):
        return 1, 0
    for head in range(1 if outer else lanes):
        if all((pointers[k] + head * sizes[k]) % VECTOR_BYTES == 0 for k in moving):
            return lanes, min(head, length)
    return 1, 0


def plan(job: Job) -> tuple[Variant, list[int]]:
    walk, operands = job.walk(), [job.out, *job.inputs]
    sizes = [dtype.itemsize if dtype else 0 for dtype in (job.formula.output, *job.formula.inputs)]
    pointers = [0 if isinstance(x, np.generic) else start for x, start in zip([*operands, None], walk.starts)]
    for k, x in enumerate(operands):
        unit = x.itemsize // (2 if x.dtype.kind == "c" else 1)
        if pointers[k] % unit or any(strides[k] % unit for _, strides in walk.axes):
            raise ValueError(f"a GPU array of {x.dtype} must lie at multiples of {unit} bytes")
    lanes, head = _grouping(walk, pointers, sizes)
    (length, inner), outer = walk.axes[0], walk.axes[1:]
    per_row, tail = divmod(length - head, lanes)
    groups = per_row * (walk.size // length if length else 0)
    reach = max(sum((n - 1) * abs(strides[k]) for n, strides in walk.axes) for k in range(len(sizes)))
    wide = max(reach, groups) >= 2**31 - 2**24  # the grid's stride must not overflow either

    words = [groups, head, head + tail]
    for count in [per_row, *(n for n, _ in outer)][:-1]:
        words += [count, *divisor(count, 64 if wide else 32)]
    modes = ""
    for k, size in enumerate(sizes):
        strides = [strides[k] for _, strides in walk.axes]
        if k < len(operands) and isinstance(number := operands[k], np.generic):
            modes += NUMBER
            words += number_words(number) + [0] * len(outer)
            continue
        moves = (
            inner[k] == size
            and lanes * size >= VECTOR_BYTES
            and pointers[k] % VECTOR_BYTES == -head * size % VECTOR_BYTES
        )
        moves = moves and not any(stride % VECTOR_BYTES for stride in strides[1:])
        modes += (
            VECTOR if moves else STRIDED if inner[k] or not size else CONSTANT if any(strides) else UNIFORM
        )
        words += [pointers[k] + head * inner[k], *strides]
    return Variant(job.formula, modes, lanes, len(walk.axes), wide), [word % 2**64 for word in words]
