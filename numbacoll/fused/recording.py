"""Which threads are recording a program, and what a recorded step is."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..arrays.intake import Array


class Step(NamedTuple):
    work: Any  # a collective's request, a message, or an elementwise job
    reads: Sequence[Array]
    writes: Sequence[Array]


class Recorder(NamedTuple):
    owner: object  # whose collectives it takes; None for `record()` without a communicator
    steps: list[Step]


# By thread. It is almost always empty, which is all that the hot paths look at.
RECORDERS: dict[int, Recorder] = {}


def current() -> Recorder | None:
    return RECORDERS.get(threading.get_ident())
