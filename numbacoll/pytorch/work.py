"""`Work`: what PyTorch gets for a call that may not have finished."""

import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_promising = threading.Lock()


class Work(dist.Work):
    def __init__(self, results: list[torch.Tensor], attend: Callable[[Any, float | None], None]) -> None:
        """`attend(work, seconds)` returns once it has finished, or raises when the time is up."""
        super().__init__()
        self.is_finished = False
        self._results, self._attend = results, attend
        self._error: Exception | None = None
        self._promises: list[torch.futures.Future] = []
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def finish(self, error: Exception | None) -> None:
        """This thread then runs the callbacks of its futures."""
        with _promising:
            self._error, self.is_finished = error, True
        self._unfinished.release()
        while self._promises:
            self._promises.pop(0).set_result((self._results, error))

    def sleep_until_finished(self, seconds: float | None) -> None:
        if self._unfinished.acquire(timeout=-1 if seconds is None else seconds):
            self._unfinished.release()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if not self.is_finished:
            self._attend(self, timeout.total_seconds() if timeout and timeout.days >= 0 else None)
        if self._error:
            raise self._error
        return True

    def get_future(self) -> torch.futures.Future:
        promise = torch.futures.Future()
        with _promising:
            if not (is_finished := self.is_finished):
                self._promises.append(promise)
        if is_finished:
            promise.set_result((self._results, self._error))
        return promise.then(_outcome)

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
