"""`Request`, and the checks that all calls share."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..algorithms.tasks import Copy, Task
from ..arrays import intake, layout
from ..arrays.device import DeviceArray
from ..arrays.intake import Array, Family


class World(NamedTuple):
    rank: int
    size: int
    device: Callable[[], int]  # the index of this rank's GPU

    def peer(self, value: Any, label: str) -> int:
        try:
            rank = operator.index(value)
        except TypeError:
            raise TypeError(f"{label} must be an integer, not {type(value).__name__}") from None
        if not 0 <= rank < self.size:
            raise ValueError(f"{label}={rank} is out of range; the ranks are 0 to {self.size - 1}")
        return rank


@dataclass(slots=True)
class Request:
    text: str  # what all ranks must agree on
    finish: Callable[[], Any] = lambda: None  # gives the call's result
    tasks: list[Task] = field(default_factory=list)
    copies: list[Task] = field(default_factory=list)  # these go first
    numbers: list[Task] = field(default_factory=list)  # for Python numbers, which never need a back end
    cuts: tuple[slice, ...] = ()  # if any, the call returns a list of these parts of that result
    scalars: bool = False  # the result is not simply the arrays written
    unique: bool = False  # its text does not say all that its plan depends on, so the plan is not kept
    stand_ins: dict[int, Array] = field(
        default_factory=dict
    )  # float64 arrays for the arguments that are numbers
    refill: Callable[[Any], Callable[[], Any]] | None = (
        None  # takes a lone number's next value; gives `finish`
    )

    def protect(self, source: Array, targets: Sequence[Array | None], in_place: bool = False) -> Array:
        """`source`, or a copy of it if writing the targets would change it too early."""
        for target in targets:
            if (
                target is not None
                and not (in_place and layout.coincide(source, target))
                and layout.overlap(source, target)
            ):
                return self.copy_of(source)
        return source

    def copy_of(self, source: Array) -> Array:
        copy = intake.twin(source)
        self.copies.append(Copy(source, copy))
        return copy

    def by_device(self) -> list["Request"]:
        """The tasks of several calls, as one request for the host's arrays and one for a device's."""
        parts: dict[bool, Request] = {}
        for name in ("copies", "tasks"):
            for task in getattr(self, name):
                on_device = isinstance((task.reads or task.writes)[0], DeviceArray)
                getattr(parts.setdefault(on_device, Request(self.text, unique=True)), name).append(task)
        return [parts[on_device] for on_device in sorted(parts)] or [self]


class Uneven(NamedTuple):
    """A call whose sizes no rank knows alone. Given every rank's `claim`, `resolve` gives the request."""

    text: str
    claim: Any
    resolve: Callable[[list[Any]], Request]


def result_array(x: Any, source: Array, out: Any, shape: tuple[int, ...]) -> tuple[Any, Array]:
    """What to return, and its view: `out` once it is checked, or a new array of `x`'s kind."""
    if out is None:
        out = Family.of(x, source).empty(shape, source.dtype)
    target = intake.target(out, "out")
    intake.common_device([("x", source), ("out", target)])
    if target.dtype != source.dtype or target.shape != shape:
        problem = TypeError if target.dtype != source.dtype else ValueError
        raise problem(f"out must be {intake.describe(source, shape)}, not {intake.describe(target)}")
    return out, target


def first_axis(array: Array, label: str, length: int | None = None) -> int:
    if array.ndim == 0:
        raise ValueError(f"{label} needs a first axis, and it has no dimensions")
    if length is not None and array.shape[0] != length:
        raise ValueError(
            f"{label}'s first axis must have one entry for each of the {length} ranks, not {array.shape[0]}"
        )
    return array.shape[0]
