"""Which back end a name means, and which one a call's arrays go to."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import errors
from ..arrays import gpu, views
from ..arrays.buffers import Buffer
from ..arrays.device import CPU, CUDA
from ..kernels.cuda.graphs import Graph
from ..kernels.cuda.streams import Route
from .driver import Driver
from .interface import Backend
from .joining import Peers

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
        self.drivers: dict[int, Driver] = {}  # for compiled code: by a buffer's device and index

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

    def driver_for(self, buffer: Buffer) -> Driver:
        (kind, index), name = views.device_of(buffer), self._options.backend
        driver = self._create("nccl") if (kind, name, self._driver) == (CUDA, "auto", None) else self._driver
        if driver is None or driver.kind.device_kind != kind:
            advice = "use backend='auto', which takes both" if kind in (CPU, CUDA) else "that needs a plug-in"
            raise TypeError(f"backend {name!r} does not take arrays on {kind}; {advice}")
        if kind != CPU and index != driver.device:
            raise ValueError(
                f"the array is on {kind}:{index}, but this rank uses {kind}:{driver.device}; see device="
            )
        self.drivers[buffer.device << 32 | index] = driver
        return driver

    def synchronize(self) -> None:
        if self._driver:
            self._driver.synchronize()

    # For programs on a GPU

    def _driver_on(self, gpu_index: int) -> Driver | None:
        driver = self._driver
        return driver if driver and (driver.kind.device_kind, driver.device) == (CUDA, gpu_index) else None

    def capture(self, gpu_index: int, steps: Sequence[Callable[[], object]]) -> Graph:
        driver = self._driver_on(gpu_index)
        return driver.capture(steps) if driver else Graph(gpu_index, steps)

    def launch(self, graph: Graph, route: Route) -> None:
        driver = self._driver_on(graph.device)
        driver.enqueue(graph.launch, graph, route) if driver else graph.launch(route.stream)

    def close(self) -> None:
        if self._driver:
            self._driver.close()
