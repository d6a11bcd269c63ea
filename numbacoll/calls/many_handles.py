"""Waiting for several handles. Every communicator among them must advance meanwhile."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from . import posting
from .background import Handle
from .mailroom import MessageHandle

T = TypeVar("T")

_LONGEST_NAP = 0.002


def _poll(handles: Sequence[Handle[Any]], wants_all: bool) -> list[bool]:
    """Give which are done, once all or any are. After the shortest timeout, it waits for the first left.

    For all, it is enough that their `wait` can return, since that orders the streams behind any GPU work.
    """
    if strangers := [handle for handle in handles if not isinstance(handle, Handle)]:
        raise TypeError(f"only handles can be waited for, not {type(strangers[0]).__name__}")
    began = time.monotonic()
    timeout = min(handle._timeout() or math.inf for handle in handles)
    while not (all if wants_all else any)(
        done := [h._can_return() if wants_all else h.done() for h in handles]
    ):
        waited = time.monotonic() - began
        if waited > timeout:
            handles[done.index(False)].wait()
        time.sleep(min(waited / 8, _LONGEST_NAP))
    return done


def wait_all(handles: Iterable[Handle[T]]) -> list[T]:
    """Every handle's result, in order. It raises the first error, and the rest can still be waited for."""
    given = tuple(handles)
    if not given:
        return []
    first = given[0]
    if type(first) is MessageHandle:
        results_of = first._keeper.results_of
        if results := results_of(posting.WAIT_ALL, given):
            return results
    _poll(given, wants_all=True)
    return [handle.wait() for handle in given]


def wait_any(handles: Iterable[Handle[Any]]) -> int:
    """The index of the first that has finished, whose `wait()` then returns at once."""
    if not (given := tuple(handles)):
        raise ValueError("wait_any needs at least one handle")
    mailrooms = {handle._keeper if type(handle) is MessageHandle else None for handle in given}
    if (mailroom := mailrooms.pop()) and not mailrooms:
        return mailroom.attend(posting.WAIT_ANY, given)
    return _poll(given, wants_all=False).index(True)
