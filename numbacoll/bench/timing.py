"""Timing a call."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

BATCHES = 7


def race(
    calls: Sequence[Callable[[], object]],
    budget: float,
    slowest: Callable[[float], float] = float,
    synchronize: Callable[[], object] = lambda: None,
) -> list[float]:
    """Give each call's seconds: the median over batches that take about `budget` seconds in all.

    The calls take turns batch by batch, so that a machine whose speed drifts treats them alike.
    `slowest` gives the largest of all ranks' times, and `synchronize` waits for a device.
    """

    def batch(call: Callable[[], object], count: int) -> float:
        synchronize()
        slowest(0.0)
        began = time.perf_counter()
        for _ in itertools.repeat(None, count):
            call()
        synchronize()
        return slowest(time.perf_counter() - began) / count

    def count_for(call: Callable[[], object]) -> int:
        call()
        estimate = batch(call, max(1, min(1000, int(budget / 20 / batch(call, 2)))))
        return max(1, int(budget / BATCHES / estimate))

    counts = list(map(count_for, calls))
    rounds = [list(map(batch, calls, counts)) for _ in range(BATCHES)]
    return list(map(statistics.median, zip(*rounds)))


def seconds_per_call(
    call: Callable[[], object],
    budget: float,
    slowest: Callable[[float], float] = float,
    synchronize: Callable[[], object] = lambda: None,
) -> float:
    return race([call], budget, slowest, synchronize)[0]
