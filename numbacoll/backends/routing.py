"""Which back end a name means, and which one a call's arrays go to."""

import importlib
from dataclasses import dataclass

from .. import errors
from ..algorithms import steps
from ..algorithms.messages import MessageStep
from ..algorithms.steps import Step, Work
from ..algorithms.uneven import Exchange
from ..arrays import gpu, views
from ..arrays.arena import keep
from ..arrays.buffers import Buffer
from ..arrays.device import CPU, CUDA
from ..jit.structs import PyObject
from ..kernels.cuda import streams
from .carrier import Carrier
from .device_copies import launch_copies
from .driver import Driver, Peers
from .interface import Backend
from .tasks import Translation

ENTRY_POINTS = "numbacoll.backends"
_OWN = ("auto", "shm", "tcp")
_BUNDLED = {"nccl": "NcclBackend", "gloo": "GlooBackend"}


@dataclass(frozen=True)
class Options:
    backend: str
    device: int | None
    exact: bool


def load(name: str) -> type[Backend]:
    if name in _BUNDLED:
        return getattr(importlib.import_module(f"{__package__}.{name}"), _BUNDLED[name])
    from importlib.metadata import entry_points

    plugins = entry_points(group=ENTRY_POINTS)
    if name in plugins.names:
        kind = plugins[name].load()
        if not (isinstance(kind, type) and issubclass(kind, Backend)):
            raise TypeError(
                f"the plug-in {name!r} names {kind!r}, which is not a subclass of numbacoll.backends.Backend"
            )
        return kind
    if name == "bkcl":
        raise errors.Error(
            "Kunlun's BKCL library needs a plug-in, which numbacoll does not ship; "
            f"install one that registers 'bkcl' under the entry point group {ENTRY_POINTS!r}"
        )
    raise ValueError(
        f"backend must be one of {', '.join([*_OWN, *_BUNDLED, *sorted(plugins.names)])}; not {name!r}"
    )


def check(options: Options) -> None:
    """Refuse now what could only fail later."""
    if options.device is not None and options.device < 0:
        raise ValueError(f"device must be a GPU's index, not {options.device}")
    if options.backend not in _OWN and load(options.backend).device_kind == CUDA:
        _gpu_index(options.device, 0)


def _gpu_index(device: int | None, local_rank: int) -> int:
    """Where a launcher shows each rank one GPU, that one is number 0 for all."""
    count = gpu.device_count()
    if device is not None and device >= count:
        raise ValueError(f"device={device}, but this process sees {count} GPUs")
    return local_rank % count if device is None else device


class Router:
    def __init__(self, peers: Peers, options: Options, first_local_rank: int) -> None:
        """A rank keeps the GPU of its `first_local_rank`, from `init`, through `split` and `shrink`."""
        self._peers, self._options, self.first_local_rank = peers, options, first_local_rank
        self.takes_host_arrays = options.backend not in _OWN  # or else refuses them
        self._driver: Driver | None = None

    def device(self) -> int:
        return _gpu_index(self._options.device, self.first_local_rank)

    def _create(self, name: str) -> Driver:
        kind, device = load(name), self._options.device
        index = (
            self.device() if kind.device_kind == CUDA else self.first_local_rank if device is None else device
        )
        self._driver = Driver(self._peers, name, kind, index, self._options.exact)
        return self._driver

    def start(self) -> None:
        """A back end that was asked for by name joins now. With "auto", NCCL waits for a GPU array."""
        if self._options.backend not in _OWN:
            self._create(self._options.backend).connect()

    def _driver_for(self, buffer: Buffer) -> Driver:
        (kind, index), name = views.device_of(buffer), self._options.backend
        driver = self._create("nccl") if (kind, name, self._driver) == (CUDA, "auto", None) else self._driver
        if driver is None or driver.kind.device_kind != kind:
            advice = "use backend='auto', which takes both" if kind in (CPU, CUDA) else "that needs a plug-in"
            raise TypeError(f"backend {name!r} does not take arrays on {kind}; {advice}")
        if kind != CPU and index != driver.device:
            raise ValueError(
                f"the array is on {kind}:{index}, but this rank uses {kind}:{driver.device}; see device="
            )
        return driver

    def lower(self, work: Work, subject: Buffer, text: str, in_background: bool) -> None:
        """Hand a call's steps on arrays to the back end. `subject` is one array; the rest are with it.

        Everything is compiled and allocated now, so that nothing can fail on one rank alone after the check.
        """
        driver, listed = self._driver_for(subject), steps.listed(work.first)
        if listed[0].kind == steps.SIZES:
            Exchange(listed[0].argument).carries = False
        elif listed[-1].kind in (steps.MESSAGE, steps.COPY):  # the latter is a message to this rank itself
            launch_copies(work)
            if listed[-1].kind == steps.MESSAGE:
                message = MessageStep(listed[-1].address)
                carrier = Carrier(driver, message)
                message.carrier = keep(work.arena, PyObject(id(carrier)))
        else:
            self._lower_collective(work, driver, subject, text, in_background)

    def _lower_collective(
        self, work: Work, driver: Driver, subject: Buffer, text: str, in_background: bool
    ) -> None:
        listed, channel = steps.listed(work.first), self._peers.channel
        translation = Translation(channel.rank, channel.size)
        tasks = [task for step in listed if not step.internal for task in translation.tasks(step)]
        like = translation.array(subject)
        job = driver.prepare(text, like, tasks)
        job = streams.carried([like], job) if in_background else job
        opening: list[Step] = [step for step in listed if step.internal] or [steps.add_check(work)]
        steps.relink(work, [*opening, steps.add_python(work, PyObject(id(job)))])

    def synchronize(self) -> None:
        if self._driver:
            self._driver.synchronize()

    # For programs on a GPU

    def launch(self, graph: streams.Graph) -> None:
        if self._driver is None:
            return graph.launch()
        with self._driver.enqueueing(graph.array, graph):
            graph.launch()

    def hold(self, graph: streams.Graph) -> None:
        """NCCL cannot close while a graph refers to it."""
        if self._driver:
            self._driver.graphs.add(graph)

    def close(self) -> None:
        if self._driver:
            self._driver.close()
