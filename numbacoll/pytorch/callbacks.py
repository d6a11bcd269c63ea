"""Gives the callbacks of a group's futures the same place among its calls on every rank.

Left to itself, a callback runs before the calls that were started after its future's, or after them, as the
timing has it. So it waits for all that were started before it was attached. On a future that has finished it
runs at once, as torchft relies on; its calls then take that same place. Only PyTorch's own type of future can
carry an error to C++, and so that type's two methods are wrapped. Other futures pass through.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

Barrier = Callable[
    [], Any
]  # gives a future that ends after the calls started so far, or None if they all have

_barriers: "weakref.WeakKeyDictionary[Any, Barrier]" = weakref.WeakKeyDictionary()


def in_order(future: Any, barrier: Barrier) -> Any:
    """Let callbacks wait for the barrier, on that future and on those that are chained to it."""
    _barriers[future] = barrier
    return future


def _after_barrier(attach: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(attach)
    def method(future: Any, callback: Callable[[Any], Any]) -> Any:
        if (barrier := _barriers.get(future)) is None:
            return attach(future, callback)
        last = None if future.done() else barrier()
        chained = attach(last, lambda _: callback(future)) if last else attach(future, callback)
        return chained and in_order(chained, barrier)

    return method


for _name in ("then", "add_done_callback"):
    setattr(torch._C.Future, _name, _after_barrier(getattr(torch._C.Future, _name)))
