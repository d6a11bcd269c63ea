"""`Carrier`: moves a message's data through another library, once the engine has matched its ends."""

from collections.abc import Callable, Hashable

import numpy as np

from ..algorithms.messages import MessageStep
from ..algorithms.steps import Work
from ..arrays.device import CPU, CUDA, DeviceArray
from ..arrays.intake import Array
from ..kernels.cuda.streams import Route
from .driver import Driver
from .plans import Slot, Values
from .tasks import Copy, Message, Task, array_for


class Carrier:
    def __init__(
        self, driver: Driver, key: int, values: Values, owners: list[object], route: Route | None, work: Work
    ) -> None:
        self._driver, self._key, self._route = driver, key, route
        self._values, self._owners = values, owners
        self._first, self._step = work.first, MessageStep(work.last.address)
        self._aside: Array | None = None
        self._jobs: dict[Hashable, Callable[[], None]] = {}

    def _job(self, name: Hashable, peers: tuple[int, ...], task: Callable[[], Task]) -> Callable[[], None]:
        if name not in self._jobs:
            driver, key = self._driver, (self._key, name, len(self._values))
            plan = driver.plans.get(key) or driver.plan(key, [task()], len(self._values), peers)
            self._jobs[name] = driver.job(plan, self._values, self._owners, self._route)
        return self._jobs[name]

    def copying(self) -> Callable[[], None]:
        """For a call that opens with a copy: to this rank itself, or of a source that its target overlaps."""
        return self._job(
            "copy", (), lambda: Copy(array_for(self._first.source), array_for(self._first.target))
        )

    def _make_room(self) -> Array:
        target = array_for(self._step.target)
        if isinstance(target, np.ndarray):
            return np.empty(target.shape, target.dtype)
        room = self._driver.temporary(target.nbytes)
        slot = Slot(len(self._values), room.data.ptr)
        self._values, self._owners = [*self._values, slot.pointer], [*self._owners, room]
        return DeviceArray(slot, slot.pointer, target.shape, None, target.dtype, target.device)

    def carry(self, sends: bool, receives: bool, holds: bool) -> None:
        """If it `holds`, what arrives waits for `deliver`. That needs a device that we can allocate on."""
        step, holds = self._step, holds and receives and self._driver.kind.device_kind in (CPU, CUDA)
        if holds and self._aside is None:
            self._aside = self._make_room()

        src = step.sender if receives else step.src

        def message() -> Message:
            target = self._aside if holds else array_for(step.target) if receives else None
            return Message(array_for(step.source) if sends else None, step.dst, target, src)

        peers = {*[step.dst] * sends, *[src] * receives}
        self._job((sends, receives, holds, src), tuple(sorted(peers)), message)()

    def deliver(self) -> None:
        if (aside := self._aside) is not None:
            self._job("deliver", (), lambda: Copy(aside, array_for(self._step.target)))()

    def carry_both(self) -> None:
        """For a graph, whose messages are known to match."""
        self.carry(bool(self._step.source), bool(self._step.target), False)
