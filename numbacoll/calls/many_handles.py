"""Waiting for several handles. Every communicator among them must advance meanwhile."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from . import posting
from .background import Handle
from .mailroom import Mailroom, MessageHandle

T = TypeVar("T")

_LONGEST_NAP = 0.002


def _one_mailroom(handles: list[Handle[Any]]) -> Mailroom | None:
    """If all are messages of one communicator, whose own wait then serves."""
    first = getattr(handles[0], "_mailroom", None)
    for handle in handles:
        if type(handle) is not MessageHandle or handle._mailroom is not first:
            break
    else:
        return first
    if strangers := [handle for handle in handles if not isinstance(handle, Handle)]:
        raise TypeError(f"only handles can be waited for, not {type(strangers[0]).__name__}")
    return None


def _poll(handles: list[Handle[Any]], is_enough: Callable[[list[bool]], bool]) -> list[bool]:
    """Which are done, once that is enough. After the shortest timeout, it waits for the first left."""
    began = time.monotonic()
    timeout = min(handle._timeout() or math.inf for handle in handles)
    while not is_enough(done := [handle.done() for handle in handles]):
        waited = time.monotonic() - began
        if waited > timeout:
            handles[done.index(False)].wait()
        time.sleep(min(waited / 8, _LONGEST_NAP))
    return done


def wait_all(handles: Iterable[Handle[T]]) -> list[T]:
    """Every handle's result, in order. It raises the first error, and the rest can still be waited for."""
    handles = list(handles)
    if handles and not _one_mailroom(handles):
        _poll(handles, all)
    return [handle.wait() for handle in handles]


def wait_any(handles: Iterable[Handle[Any]]) -> int:
    """The index of the first that has finished, whose `wait()` then returns at once."""
    if not (handles := list(handles)):
        raise ValueError("wait_any needs at least one handle")
    if mailroom := _one_mailroom(handles):
        return mailroom.attend(posting.WAIT, tuple(handle._call for handle in handles))
    return _poll(handles, any).index(True)
