"""`Group`: a whole process group in Python, for where PyTorch does not make one around our `Backend`."""

import datetime
import secrets
from typing import Any

import torch
import torch.distributed as dist

from .. import errors
from .core import GroupCore
from .failures import Identity
from .methods import NAME, GroupMethods
from .work import Work

_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
HAS_BACKENDS = _VERSION >= (2, 14)  # that are written in Python

if _VERSION < (2, 13):
    raise errors.Error(f"the back end {NAME} needs PyTorch 2.13 or later, not {torch.__version__}")


class _InGloosPlace:
    """What PyTorch 2.13 gets as a group's back end. It changes timeouts only on those that it knows."""

    def __init__(self, group: "Group") -> None:
        self._group, self._set_default_timeout = group, group.set_timeout

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return dist.ProcessGroupGloo

    supports_coalescing = supports_splitting = supports_shrinking = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


class _WholeGroup(GroupMethods, dist.ProcessGroup):
    """PyTorch would ask a back end for all of this."""

    def __init__(self, rank: int, size: int, store: dist.Store) -> None:
        super().__init__(rank, size)
        self._store, self._name, self._description = store, "", ""
        if HAS_BACKENDS:
            from .backend import GroupsBackend

            self._backend = GroupsBackend(self, rank, size)

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"No backend type associated with device type {torch.device(device).type}")
        return self if HAS_BACKENDS else _InGloosPlace(self)  # type: ignore[arg-type]

    supports_coalescing = supports_splitting = supports_shrinking = False


class Group(_WholeGroup):
    def __init__(self, core: GroupCore, store: dist.Store) -> None:
        super().__init__(core.identity.rank, core.identity.size, store)
        self.core = core


class ReconfigurableGroup(_WholeGroup):
    """It has no members until `reconfigure`. A `Backend` in Python could not change its rank and size."""

    supports_reconfigure = property(lambda self: True)

    def __init__(self, store: dist.Store, identity: Identity, timeout: float) -> None:
        super().__init__(identity.rank, identity.size, store)
        self._identity, self._timeout, self._handle = identity, timeout, f"{NAME}:{secrets.token_hex(16)}"
        self._used: set[int] = set()
        self._core: GroupCore | None = None

    @property
    def core(self) -> GroupCore:  # type: ignore[override]
        if not self._core:
            raise dist.DistBackendError("the process group has no members until it has been reconfigured")
        return self._core

    def getRank(self) -> int:
        return self._identity.rank

    def getSize(self) -> int:
        return self._identity.size

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Work:
        """Leave the present members, and join those whose handles are given: in order, unless as a set."""
        handles = list(opts.handles) if isinstance(opts.handles, list) else sorted(opts.handles)
        if self._handle not in handles or len(set(handles)) < len(handles):
            raise ValueError("the handles must all differ, and include this process's own")
        if opts.uuid in self._used:
            raise ValueError(f"this group has had the uuid {opts.uuid} before; give a new one each time")
        if opts.hints:
            raise ValueError(f"the back end {NAME} takes no hints, such as {next(iter(opts.hints))!r}")
        self._used.add(opts.uuid)
        is_busy = bool(self._core and not self._core.queue.background.is_idle())
        self.abort("it has gone on to other members") if is_busy else self.shutdown()
        identity = Identity(self._identity.name, list(range(len(handles))), handles.index(self._handle))
        store = dist.PrefixStore(f"reconfigure/{opts.uuid}", self._store)
        timeout = opts.timeout.total_seconds() if opts.timeout else self._timeout
        self._core, self._identity = GroupCore.of_own_world(store, identity, timeout), identity
        self._core.comm._channel.timeout = self._timeout
        return Work([])

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds()
        if self._core:
            super().set_timeout(timeout)

    def abort(self, reason: str = "its process group was aborted") -> None:
        if core := self._core:
            self._core = None
            core.abort(reason)

    def shutdown(self) -> None:
        if core := self._core:
            self._core = None
            core.close()
