"""Which back end a name means, and which one a call's arrays go to."""

import importlib
from dataclasses import dataclass, field

from .. import errors
from ..arrays import gpu
from ..arrays.device import CPU, CUDA
from ..buffers import views
from ..buffers.buffer import Buffer
from ..collectives import catalogue
from ..kernels.cuda import alarms
from .driver import Driver
from .gpu_driver import GpuDriver
from .interface import Backend
from .joining import Peers
from .staging import Staged
from .started import Started

ENTRY_POINTS = "numbacoll.backends"
_OWN = ("auto", "shm", "tcp")
_BUNDLED = {"nccl": "NcclBackend", "gloo": "GlooBackend"}


@dataclass(frozen=True)
class Options:
    backend: str
    device: int | None
    exact: bool | None
    algorithms: catalogue.Overrides = field(default_factory=catalogue.overrides_in)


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
    """Choose a rank's GPU. Where a launcher shows each rank one GPU, that one is number 0 for all."""
    count = gpu.device_count()
    if device is not None and device >= count:
        raise ValueError(f"device={device}, but this process sees {count} GPUs")
    return local_rank % count if device is None else device


class Router:
    def __init__(self, peers: Peers, options: Options, first_local_rank: int) -> None:
        """Begin with no back end.

        A rank keeps the GPU of its `first_local_rank`, from `init`, through `split` and `shrink`.
        """
        self._peers, self._options, self.first_local_rank = peers, options, first_local_rank
        self.takes_host_arrays = options.backend not in _OWN  # or else refuses them
        self._driver: Driver | None = None
        self.gpu: GpuDriver | None = None  # that same one, if it is for CUDA
        self.unjoined: list[Started] = []  # the started calls that their callers' streams do not wait for yet
        self.drivers: dict[int, Driver] = {}  # for compiled code: by a buffer's device and index

    def device(self) -> int:
        return _gpu_index(self._options.device, self.first_local_rank)

    def _create(self, name: str) -> Driver:
        kind, device, exact = load(name), self._options.device, self._options.exact
        if kind.device_kind == CUDA:
            self._driver = self.gpu = GpuDriver(self._peers, name, kind, self.device(), exact, self.unjoined)
        else:
            index = self.first_local_rank if device is None else device
            self._driver = Driver(self._peers, name, kind, index, exact)
        return self._driver

    def start(self) -> None:
        """Join a back end that was asked for by name. With "auto", NCCL waits for a GPU array."""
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

    def stage(self, buffer: Buffer, receives: bool) -> Staged | None:
        """Prepare a posted message, which takes our own links. An array on the host needs nothing."""
        driver = self.driver_for(buffer)
        if not isinstance(driver, GpuDriver):
            if buffer.device:
                kind = driver.kind.device_kind
                remedy = "use its blocking form, with no compress"
                raise TypeError(f"this call cannot copy arrays on {kind} to the host; {remedy}")
            return None
        route = driver.route([buffer.stream] if buffer.stream else None)
        return Staged(driver.channel, buffer, route.for_any_thread() if receives else route, receives)

    def synchronize(self) -> None:
        if self.gpu:
            self.gpu.synchronize()

    def check_functions(self) -> None:
        """Raise if an elementwise function has raised on this rank's GPU, or on any if it has none yet."""
        alarms.of_device(self.gpu.device).check() if self.gpu else alarms.check_all()

    def has_lost_work(self) -> bool:
        """Tell whether a call has returned whose work on the GPU then failed."""
        return bool(self.gpu and self.gpu.has_lost_work)

    def close(self) -> None:
        if self._driver:
            self._driver.close()
