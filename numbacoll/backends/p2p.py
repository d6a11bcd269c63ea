"""`BackendTransfer`: moves a message's data through another library, once the engine has matched its ends."""

from collections.abc import Callable, Hashable

import numpy as np

from ..arrays.device import CPU, CUDA, DeviceArray
from ..arrays.intake import Array
from ..buffers.buffer import Buffer
from ..kernels.cuda import streams
from ..kernels.cuda.streams import Route
from ..p2p.blocking import MessageStep
from ..pyobjects.work import StepList
from ..transport import steps
from .driver import Driver
from .gpu_driver import GpuDriver
from .plans import PointerSlot, Values
from .staging import Staged
from .tasks import Copy, Task, Transmission, array_for


class BackendTransfer:
    def __init__(
        self,
        driver: Driver,
        key: int,
        values: Values,
        owners: list[object],
        route: Route | None,
        work: StepList,
    ) -> None:
        self._driver, self._key, self._route = driver, key, route
        self._values, self._owners = values, owners
        self._first, self._step = work.first, MessageStep(work.last.address)
        self._aside: Array | None = None
        self._staged: dict[bool, Staged] = {}  # by whether it is the receive
        self._jobs: dict[Hashable, Callable[[], None]] = {}
        self._is_ours = driver.kind.device_kind in (CPU, CUDA)  # so we can allocate and copy there
        if work.last.kind == steps.MESSAGE and self._is_ours:
            peers = self._step.dst, self._step.src
            self._step.by_host = driver.channel.rank in peers or driver.libraries.is_staged(peers)

    def _job(self, name: Hashable, peers: tuple[int, ...], task: Callable[[], Task]) -> Callable[[], None]:
        if name not in self._jobs:
            driver, key = self._driver, (self._key, name, len(self._values))
            plan = driver.plans.get(key) or driver.plan(key, [task()], len(self._values), peers)
            self._jobs[name] = driver.job(plan, self._values, self._owners, None, self._route)
        return self._jobs[name]

    def copying(self) -> Callable[[], None]:
        """Give the job that copies a message's source: to this rank itself, or aside if its target overlaps
        it.
        """
        return self._job(
            "copy", (), lambda: Copy(array_for(self._first.source), array_for(self._first.target))
        )

    def _make_room(self) -> Array:
        target = array_for(self._step.target)
        if isinstance(target, np.ndarray):
            return np.empty(target.shape, target.dtype)
        assert isinstance(self._driver, GpuDriver)
        room = self._driver.temporary(target.nbytes)
        slot = PointerSlot(len(self._values), room.data.ptr)
        self._values, self._owners = [*self._values, slot.pointer], [*self._owners, room]
        return DeviceArray(slot, slot.pointer, target.shape, None, target.dtype, target.device)

    def run(self, sends: bool, receives: bool, holds: bool) -> None:
        """Enqueue the send, the receive, or both. If it `holds`, what arrives waits for `deliver`.

        That needs a device that we can allocate on.
        """
        step, holds = self._step, holds and receives and self._is_ours
        if holds and self._aside is None:
            self._aside = self._make_room()

        src = step.sender if receives else step.src

        def message() -> Transmission:
            target = self._aside if holds else array_for(step.target) if receives else None
            return Transmission(array_for(step.source) if sends else None, step.dst, target, src)

        peers = {*[step.dst] * sends, *[src] * receives}
        self._job((sends, receives, holds, src), tuple(sorted(peers)), message)()

    def deliver(self) -> None:
        if (aside := self._aside) is not None:
            self._job("deliver", (), lambda: Copy(aside, array_for(self._step.target)))()

    def stage(self, receives: bool) -> Buffer:
        """Give the buffer of a send or receive whose payload goes over our own link, not the library's."""
        route = self._route or streams.route_for(self._driver.device, None)
        buffer = self._step.target if receives else self._step.source
        staged = self._staged[receives] = Staged(self._driver.channel, buffer, route, receives)
        return staged.buffer

    def unstage(self) -> None:
        """Take what has been received in that way to its array."""
        self._staged.pop(True).upload()

    def run_both(self) -> None:
        """Enqueue the send and the receive for a graph, whose messages are known to match."""
        self.run(bool(self._step.source), bool(self._step.target), False)
