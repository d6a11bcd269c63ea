"""Which back end a name means, and which one a call's arrays go to."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numbacoll_tracker.client import Client

from .. import errors
from ..arrays import gpu, intake
from ..arrays.device import CPU, CUDA
from ..arrays.intake import Array
from ..calls.messages import Message
from ..kernels import jobs
from ..kernels.cuda import streams
from .cpu import CpuBackend
from .driver import Driver
from .interface import Backend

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
    def __init__(self, cpu: CpuBackend, options: Options, first_local_rank: int) -> None:
        """A rank keeps the GPU of its `first_local_rank`, from `init`, through `split` and `shrink`."""
        self._cpu, self._options, self.first_local_rank = cpu, options, first_local_rank
        self._driver: Driver | None = None

    def device(self) -> int:
        return _gpu_index(self._options.device, self.first_local_rank)

    def _create(self, name: str) -> Driver:
        kind, device = load(name), self._options.device
        index = (
            self.device() if kind.device_kind == CUDA else self.first_local_rank if device is None else device
        )
        self._driver = Driver(self._cpu, name, kind, index, self._options.exact)
        return self._driver

    def start(self, tracker: Client | None) -> None:
        """A back end that was asked for by name joins now. With "auto", NCCL waits for a GPU array."""
        name = self._options.backend
        if name not in _OWN:
            driver = self._create(name)
            if name == "gloo":
                driver.kind = driver.kind.through(tracker)  # type: ignore[attr-defined]
            driver.connect()

    def driver(self, arrays: Sequence[Array]) -> Driver | None:
        """None for our own CPU path. The first array decides; the rest are known to be with it."""
        if not arrays:
            return None
        (kind, index), name = intake.device_of(arrays[0]), self._options.backend
        if kind == CPU and name in _OWN:
            return None
        driver = self._create("nccl") if (kind, name, self._driver) == (CUDA, "auto", None) else self._driver
        if driver is None or driver.kind.device_kind != kind:
            advice = "use backend='auto', which takes both" if kind in (CPU, CUDA) else "that needs a plug-in"
            raise TypeError(f"backend {name!r} does not take arrays on {kind}; {advice}")
        if kind != CPU and index != driver.device:
            raise ValueError(
                f"the array is on {kind}:{index}, but this rank uses {kind}:{driver.device}; see device="
            )
        return driver

    def copy(self, pairs: Sequence[Any]) -> None:
        for source, target in pairs:
            jobs.copy(target, source).bind()()

    def synchronize(self) -> None:
        if self._driver:
            self._driver.synchronize()

    # For programs on a GPU

    def unchecked_message(self, message: Message, rank: int) -> Callable[[], None]:
        _, source, dst, target, src, copies = message
        pairs: list[Any] = [*copies, *([(source, target)] if dst == rank else [])]
        steps = [jobs.copy(into, array).bind() for array, into in pairs]
        if dst != rank and (driver := self.driver([a for a in (source, target) if a is not None])):
            steps.append(driver.message(source, dst, target, src))

        def run() -> None:
            for step in steps:
                step()

        return run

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
