"""`Carrier`: moves a message's data through another library, once the engine has matched its ends."""

from collections.abc import Callable

from ..algorithms.messages import MessageStep
from ..arrays import intake, views
from ..arrays.device import CPU, CUDA
from ..arrays.intake import Array
from ..kernels import dispatch, jobs
from .driver import Driver


class Carrier:
    def __init__(self, driver: Driver, step: MessageStep) -> None:
        self._driver, self._dst, self._src = driver, step.dst, step.src
        self._source = views.array_of(step.source) if step.source else None
        self._target = views.array_of(step.target) if step.target else None
        self._aside: Array | None = None
        self._prepared: dict[tuple[bool, bool, bool], Callable[[], None]] = {}

    def carry(self, sends: bool, receives: bool, holds: bool) -> None:
        """If it `holds`, what arrives waits for `deliver`. That needs a device that we can allocate on."""
        if (sends, receives, holds) not in self._prepared:
            target = self._target if receives else None
            if holds and target is not None and self._driver.kind.device_kind in (CPU, CUDA):
                target = self._aside = intake.twin(target) if self._aside is None else self._aside
            source = self._source if sends else None
            self._prepared[sends, receives, holds] = self._driver.message(
                source, self._dst, target, self._src
            )
        self._prepared[sends, receives, holds]()

    def deliver(self) -> None:
        if self._aside is not None and self._target is not None:
            dispatch.bind(jobs.copy(self._target, self._aside))()

    def carry_both(self) -> None:
        """For a graph, whose messages are known to match."""
        self.carry(self._source is not None, self._target is not None, False)
