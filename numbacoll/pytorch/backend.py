"""`CpuBackend`: the back end as PyTorch has it from 2.14, where it can stand beside NCCL in one group."""

import datetime
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .core import GroupCore
from .failures import Identity
from .methods import NAME, GroupMethods
from .work import see_through_holders

see_through_holders()


class _Backend(GroupMethods, c10d.Backend):
    _may_be_traced = False

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size)
        self._options = c10d.Backend.Options(NAME, datetime.timedelta(seconds=timeout))

    @property
    def options(self) -> Any:
        return self._options


# In PyTorch 2.14, reading such a property that a subclass lacks recurses until the process crashes.
for _name, _member in vars(c10d.Backend).items():
    if _name.startswith("supports_") and isinstance(_member, property):
        setattr(_Backend, _name, property(lambda self: False))


class GroupsBackend(_Backend):
    """It serves the calls that reach a whole group in Python by way of PyTorch's dispatcher."""

    def __init__(self, group: Any, rank: int, size: int) -> None:
        super().__init__(rank, size, 0)
        self._group = weakref.ref(group)
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, self)

    core: Any = property(lambda self: self._group().core)


class CpuBackend(_Backend):
    def __init__(self, core: GroupCore) -> None:
        super().__init__(core.identity.rank, core.identity.size, core.comm._channel.timeout or 0)
        self.core, core.backend = core, self  # PyTorch 2.14 does not keep it alive, and an open core stays

    @property
    def supports_splitting(self) -> bool:
        return True

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Do nothing, since only a new group's own members take part in forming it."""

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "CpuBackend | None":
        if (parent := self.core.identity).rank not in ranks:
            return None
        identity = Identity(opts.group_name, [parent.ranks[rank] for rank in ranks], ranks.index(parent.rank))
        return CpuBackend(self.core.part(store, identity, opts._timeout.total_seconds()))

    def get_error(self) -> Any:
        return (
            c10d.ErrorType.COMM_ERROR if self.core.comm._channel.liveness.failure else c10d.ErrorType.SUCCESS
        )
