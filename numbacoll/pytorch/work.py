"""`Work`: what PyTorch gets for a call that may not have finished."""

import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .callbacks import Barrier, in_order
from .compilers import eager

_probing = threading.local()


class Work(dist.Work):
    """As it is, one that has finished. A subclass says how to wait for its own."""

    _barrier: Barrier | None = None  # of its futures' callbacks

    def __init__(self, results: list[torch.Tensor], error: BaseException | None = None) -> None:
        super().__init__()
        self._results, self._error = results, error

    def is_completed(self) -> bool:
        return True

    def _await(self, seconds: float | None) -> None:
        """Return once it has finished and has any error, or raise when the time is up."""

    def _when_finished(self, callback: Callable[[], object]) -> bool:
        """Have a function called then, or give False if it has finished."""
        return False

    @eager
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._await(timeout.total_seconds() if timeout and timeout.days >= 0 else None)
        if self._error:
            raise self._error
        return True

    @eager
    def get_future(self) -> torch.futures.Future:
        promise = torch.futures.Future()
        if getattr(_probing, "found", None) is not None:
            _probing.found.append(self)
            return promise

        def fulfil() -> None:
            self._await(None)
            promise.set_result((self._results, self._error))

        if not self._when_finished(fulfil):
            fulfil()
        future = promise.then(_outcome)
        return in_order(future, self._barrier) if self._barrier else future

    def exception(self) -> BaseException | None:
        if self.is_completed():
            self._await(None)
        return self._error

    def is_success(self) -> bool:
        return self.is_completed() and not self.exception()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results


@eager
def _outcome(promise: torch.futures.Future) -> list[torch.Tensor]:
    """C++ sees an error in a future only if a callback has raised it, and not from `set_exception`."""
    results, error = promise.value()
    if error:
        raise error
    return results


def see_through_holders() -> None:
    """Let the methods of a plain `dist.Work` reach one of ours that it holds.

    What a `Backend` returns comes to the user inside a C++ holder, which passes on only some of them. It does
    pass `get_future` on, so that finds out whose work it holds. Other works behave as before.
    """
    get_future = dist.Work.get_future

    def held_by(holder: Any) -> Work | None:
        _probing.found = found = list[Work]()
        try:
            get_future(holder)
        except Exception:  # another back end's work need not have a future
            return None
        finally:
            _probing.found = None
        return found[0] if found else None

    def passing_on(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any) -> Any:
            work = held_by(self) if type(self) is dist.Work else None
            return own(self) if work is None else getattr(work, name)()

        return method

    for name in (
        "get_future",
        "is_completed",
        "is_success",
        "exception",
        "result",
        "source_rank",
        "_source_rank",
    ):
        setattr(dist.Work, name, passing_on(name, getattr(dist.Work, name)))
