"""Copying to memory that will not be read soon, without first fetching it into the cache."""

from ...numerics.elements import inlined
from .machine import copy_bytes, stream_line

LINE = 64


@inlined
def stream_bytes(target: int, source: int, count: int) -> int:
    """The stores are weakly ordered until this thread's next atomic update, as in any sync or lock."""
    head = min(count, -target % LINE)
    end = count - (count - head) % LINE
    if head:
        copy_bytes(target, source, head)
    for offset in range(head, end, LINE):
        stream_line(target + offset, source + offset)
    if end < count:
        copy_bytes(target + end, source + end, count - end)
    return 0
