"""What the parts of `Communicator` share: their state, and the names in their annotations."""

from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from ..calls.dispatcher import Dispatcher

T = TypeVar("T")
Out = TypeVar("Out")
Rank = SupportsIndex
Tag = SupportsIndex
ScalarT = TypeVar("ScalarT", bound=np.generic)


class Base:
    __slots__ = ("__dict__", "__weakref__", "_call")  # a method call finds a slot in half the time

    _call: Callable[..., Any]
    _dispatcher: Dispatcher
