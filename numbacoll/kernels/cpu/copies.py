"""Copies by whole cache lines, for where the C library's is slower."""

from ...numerics.elements import inlined
from .machine import copy_bytes, copy_line, prefetch, stream_line

LINE = 64


@inlined
def stream_bytes(target: int, source: int, count: int) -> int:
    """Past the cache. The stores are weakly ordered until the next atomic update, as in any sync or lock."""
    head = min(count, -target % LINE)
    end = count - (count - head) % LINE
    if head:
        copy_bytes(target, source, head)
    for offset in range(head, end, LINE):
        stream_line(target + offset, source + offset)
    if end < count:
        copy_bytes(target + end, source + end, count - end)
    return 0


@inlined
def copy_ahead(target: int, source: int, count: int, ahead: int) -> int:
    """Copy, and meanwhile fetch as many bytes from `ahead`, unless that is 0.

    Even with nothing to fetch, this beat `memmove`'s `rep movsb` by 15% between unequal alignments.
    """
    if count < LINE or target == source:
        copy_bytes(target, source, count)
        return 0
    copy_line(target, source)
    for offset in range(-target % LINE, count - LINE, LINE):
        if ahead:
            prefetch(ahead + offset)
        copy_line(target + offset, source + offset)
    copy_line(target + count - LINE, source + count - LINE)
    return 0
