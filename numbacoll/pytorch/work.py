"""`Work`: what PyTorch gets for a call that may not have finished."""

import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .callbacks import Barrier, in_order

_promising = threading.Lock()


class Work(dist.Work):
    def __init__(
        self,
        results: list[torch.Tensor],
        wait_for: Callable[[Any, float | None], None],
        barrier: Barrier | None = None,
    ) -> None:
        """Begin unfinished.

        `wait_for(work, seconds)` returns once it has finished, or raises when the time is up.
        """
        super().__init__()
        self.is_finished = False
        self._results, self._wait_for, self._callback_barrier = results, wait_for, barrier
        self._error: Exception | None = None
        self._promises: list[torch.futures.Future] | None = []  # None once their callbacks have run
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def finish(self, error: Exception | None) -> None:
        """Mark the work as finished. This thread then runs the callbacks of its futures."""
        self._error, self.is_finished = error, True
        self._unfinished.release()
        while True:
            with _promising:
                promises, self._promises = self._promises, [] if self._promises else None
            if not promises:
                return
            for promise in promises:
                promise.set_result((self._results, error))

    def next_promise(self) -> torch.futures.Future | None:
        """Give a future that ends after the callbacks so far; or None if those have run."""
        promise = torch.futures.Future()
        with _promising:
            if self._promises is None:
                return None
            self._promises.append(promise)
        return promise

    def sleep_until_finished(self, seconds: float | None) -> None:
        if self._unfinished.acquire(timeout=-1 if seconds is None else seconds):
            self._unfinished.release()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if not self.is_finished:
            self._wait_for(self, timeout.total_seconds() if timeout and timeout.days >= 0 else None)
        if self._error:
            raise self._error
        return True

    def get_future(self) -> torch.futures.Future:
        if self.is_finished or not (promise := self.next_promise()):
            (promise := torch.futures.Future()).set_result((self._results, self._error))
        future = promise.then(_outcome)
        return in_order(future, self._callback_barrier) if self._callback_barrier else future

    def is_completed(self) -> bool:
        return self.is_finished

    def is_success(self) -> bool:
        return self.is_finished and not self._error

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results


def _outcome(promise: torch.futures.Future) -> list[torch.Tensor]:
    """C++ sees an error in a future only if a callback has raised it, and not from `set_exception`."""
    results, error = promise.value()
    if error:
        raise error
    return results
