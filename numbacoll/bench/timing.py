"""Timing a call."""

import itertools
import statistics
import time
from collections.abc import Callable

BATCHES = 7


def seconds_per_call(
    call: Callable[[], object],
    budget: float,
    slowest: Callable[[float], float] = float,
    settle: Callable[[], object] = lambda: None,
) -> float:
    """The median over batches that take about `budget` seconds in all.

    `slowest` gives the largest of all ranks' times, and `settle` waits for a device.
    """

    def batch(count: int) -> float:
        settle()
        slowest(0.0)
        began = time.perf_counter()
        for _ in itertools.repeat(None, count):
            call()
        settle()
        return slowest(time.perf_counter() - began) / count

    call()
    estimate = batch(2)
    estimate = batch(max(1, min(1000, int(budget / 20 / estimate))))
    count = max(1, int(budget / BATCHES / estimate))
    return statistics.median(batch(count) for _ in range(BATCHES))
