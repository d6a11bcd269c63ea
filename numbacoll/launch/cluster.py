"""What the Dask and Ray launchers share: a tracker beside rank 0, and one task for each rank."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numbacoll_tracker import Tracker

from . import outcomes
from .outcomes import Outcome

GRACE_SECONDS = 2.0  # after a failure, for the other ranks to report what they saw

_trackers: dict[str, Tracker] = {}


def start_tracker(host: str, world_size: int, advertise: str | None = None) -> dict[str, Any]:
    """Start a tracker on a worker, since the others can reach that, and may not reach the driver."""
    tracker = Tracker(host, world_size=world_size, advertise=advertise)
    _trackers[tracker.address] = tracker
    return tracker.worker_args()


def stop_tracker(address: str) -> None:
    """Stop the tracker at that address. Ranks that are still waiting to join then give up."""
    with contextlib.suppress(KeyError):
        _trackers.pop(address).close()


def collect(poll: Callable[[], Mapping[int, Outcome | str]], size: int) -> list[Any]:
    """Give the ranks' results, or raise the first cause.

    `poll` waits a moment, and gives each ended rank's outcome, or the way in which it was lost.
    """
    deadline = float("inf")
    while len(ended := poll()) < size and time.monotonic() < deadline:
        if any(isinstance(end, str) or end.error is not None for end in ended.values()):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    return outcomes.results(
        {rank: end for rank, end in ended.items() if not isinstance(end, str)},
        {rank: end for rank, end in ended.items() if isinstance(end, str)},
    )


def run_rank(fn: Callable[..., Any], init_kwargs: Mapping[str, Any], *args: Sequence[Any]) -> Outcome:
    return outcomes.run_rank(fn, args, init_kwargs)
