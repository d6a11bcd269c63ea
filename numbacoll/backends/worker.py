"""`Worker`: a daemon thread that runs jobs in order."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Unlike an executor's thread, it cannot hold the process up at exit while stuck in a library."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Run the next job.

        It is a method of its own, so that no finished job's arrays are held while the thread idles.
        """
        if (entry := self._jobs.get()) is None:
            return False
        future, job = entry
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        return True

    def close(self, timeout: float | None = None) -> None:
        self._jobs.put(None)
        self._thread.join(timeout)
