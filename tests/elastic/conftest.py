"""Elastic jobs whose ranks are threads, for the tests in which none dies."""

import concurrent.futures
import functools

import pytest

import numbacoll as nc
from numbacoll_tracker import Tracker


@pytest.fixture
def together():
    """`together(size, fn)` calls `fn(rank, elastic)` for each rank, and lists the results or exceptions."""

    def run(size, fn, **options):
        with Tracker() as tracker, concurrent.futures.ThreadPoolExecutor(size) as pool:
            options |= tracker.worker_args() | {"world_size": size, "timeout": 60}
            joins = [functools.partial(nc.elastic, rank=rank, **options) for rank in range(size)]
            futures = [pool.submit(fn, rank, join) for rank, join in enumerate(joins)]
            return [future.exception() or future.result() for future in futures]

    return run
