"""A pytest plug-in for distributed tests. It is active wherever numbacoll is installed."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from numbacoll_tracker import Tracker

from ..jit import sources
from ..launch import outcomes, processes

__all__ = ["run_ranks"]

LIMIT_SECONDS = 300.0
TIMEOUT_SECONDS = 60.0

sources.load_from_the_copy()  # again, if the package was imported before pytest began


def _run_threads(
    fn: Callable[..., Any], size: int, args: Sequence[Any], init_kwargs: dict[str, Any], limit: float
) -> list[Any]:
    ended: dict[int, outcomes.Outcome] = {}
    with Tracker(world_size=size) as tracker:

        def rank(number: int) -> None:
            ended[number] = outcomes.run_rank(
                fn, args, init_kwargs | tracker.worker_args() | {"rank": number}
            )

        threads = [
            threading.Thread(target=rank, args=(r,), name=f"rank {r}", daemon=True) for r in range(size)
        ]
        deadline = time.monotonic() + limit
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
    done = dict(ended)
    return outcomes.results(
        done, {r: f"rank {r} was still running after {limit:g} s" for r in range(size) if r not in done}
    )


def run(
    fn: Callable[..., Any],
    world_size: int,
    *args: Any,
    threads: bool = False,
    limit: float = LIMIT_SECONDS,
    **init_kwargs: Any,
) -> list[Any]:
    """Run a function on that many ranks. This is what the `run_ranks` fixture gives."""
    __tracebackhide__ = True
    init_kwargs.setdefault("timeout", TIMEOUT_SECONDS)
    return (_run_threads if threads else processes.run_processes)(fn, world_size, args, init_kwargs, limit)


@pytest.fixture
def run_ranks(request: pytest.FixtureRequest) -> Callable[..., list[Any]]:
    """Give a function `run_ranks(fn, world_size, *args, threads=False, limit=300, **init_kwargs)`.

    It calls `fn(comm, *args)` on each rank, and gives the results in rank order. A failure is raised
    with every failed rank's traceback. No two calls share a port, so tests can run in parallel.
    """
    processes.send_by_value(request.module)  # pytest may have imported it under a name that others cannot
    return run
