"""send, recv and sendrecv."""

import contextlib
from typing import Any, NamedTuple

from ..algorithms.tasks import Task
from ..arrays import intake, layout
from ..arrays.intake import Array
from .request import Request, World


class Message(NamedTuple):
    """A half whose peer is None is skipped, and has no array."""

    text: str
    source: Array | None
    dst: int | None
    target: Array | None
    src: int | None
    copies: list[Task]


def check(world: World, x: Any, dst: Any, out: Any, src: Any) -> Message:
    dst = None if dst is None else world.peer(dst, "dst")
    src = None if src is None else world.peer(src, "src")
    if (dst == world.rank) != (src == world.rank):
        raise ValueError(
            f"rank {world.rank} would wait for itself; use sendrecv with both dst and src as itself"
        )
    source = None if dst is None else intake.view(x, "x")
    target = None if src is None else intake.target(out, "out")
    halves = [f"sends {intake.describe(source)} to rank {dst}"] if source is not None else []
    halves += [f"receives {intake.describe(target)} from rank {src}"] if target is not None else []
    request = Request(" and ".join(halves))
    if source is not None and target is not None:
        intake.common_device([("x", source), ("out", target)])
        if layout.overlap(source, target):
            source = request.copy_of(source)
    return Message(request.text, source, dst, target, src, request.copies)


def valid_peers(world: World, *peers: Any) -> list[int | None]:
    """Those that are waiting for a call that turned out bad, and must be told."""
    valid: list[int | None] = [None] * len(peers)
    for i, peer in enumerate(peers):
        with contextlib.suppress(TypeError, ValueError):
            valid[i] = None if world.peer(peer, "") == world.rank else int(peer)
    return valid
