"""Which of a call's buffers share memory with each other."""

from collections.abc import Sequence

from ..arrays import layout
from ..buffers import views
from ..buffers.buffer import Buffer, Buffers
from ..buffers.overlap import coincide, overlap
from ..jit.functions import compiled, inline
from ..jit.intrinsics import mix
from .arena import Arena, allocate
from .pytrees import Ranked, Ranking, sort

Pair = tuple[int, int, int]  # two indices, and a hash of how the two lie on each other


@compiled
def _geometry(first: Buffer, second: Buffer) -> int:
    """Hash which elements of the two lie on each other. It is 0 if each lies on its own counterpart."""
    if coincide(first, second):
        return 0
    hashed = mix(1, second.data - first.data)
    for axis in range(first.ndim):
        hashed = mix(hashed, first.strides[axis] if first.shape[axis] > 1 else 0)
    for axis in range(second.ndim):
        hashed = mix(hashed, second.strides[axis] if second.shape[axis] > 1 else 0)
    return hashed


@inline
def _by_address(arena: Arena, buffers: Buffers, count: int) -> Ranking:
    ranking = Ranking(allocate(arena, count * Ranked.BYTES))
    for i in range(count):
        ranking[i].key, ranking[i].index = buffers[i].low if buffers[i] else 0, i
    sort(ranking, count)
    return ranking


@compiled
def hash_of(arena: Arena, buffers: Buffers, count: int) -> int:
    """Hash how these share memory, which gives 0 if they do not. Null ones are left out."""
    ranking, total = _by_address(arena, buffers, count), 0
    for i in range(count):
        j = i + 1
        while j < count and ranking[i].key and ranking[j].key < buffers[ranking[i].index].high:
            a, b = min(ranking[i].index, ranking[j].index), max(ranking[i].index, ranking[j].index)
            if overlap(buffers[a], buffers[b]):
                total += mix(mix(mix(1, a), b), _geometry(buffers[a], buffers[b]))
            j += 1
    return total


def pairs_in(buffers: Sequence[Buffer]) -> list[Pair]:
    """List those that share memory, for Python."""
    indices = [i for i, buffer in enumerate(buffers) if buffer]
    found = layout.overlapping_pairs([views.layout_of(buffers[i]) for i in indices])
    pairs = sorted((indices[a], indices[b]) for a, b in found)
    return [(a, b, _geometry(buffers[a], buffers[b])) for a, b in pairs]
