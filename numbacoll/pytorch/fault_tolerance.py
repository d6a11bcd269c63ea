"""The adapter for torchft, which makes a new group for each quorum."""

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from .core import GroupCore
from .failures import Identity
from .group import Group
from .methods import NAME


class TorchftGroup(ProcessGroupWrapper):
    """Takes the place of torchft's `ProcessGroupGloo`, and has the same `timeout`.

    Example:
        manager = torchft.Manager(pg=TorchftGroup(), ...)
    """

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        identity = Identity("torchft", list(range(world_size)), rank)
        return Group(GroupCore.of_own_world(store, identity, self._timeout.total_seconds()), store)

    def getBackendName(self) -> str:
        return f"torchft-{NAME}"

    def shutdown(self) -> None:
        if self._pg is not None:
            self._pg.shutdown()
        super().shutdown()
