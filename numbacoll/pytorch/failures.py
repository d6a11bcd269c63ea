"""Our errors as a PyTorch program expects them: as `RuntimeError`s, and with global ranks."""

import functools
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from numbacoll_tracker.protocol import name_ranks

from .. import errors

E = TypeVar("E", bound=BaseException)


@functools.cache
def _also_pytorchs(kind: type) -> type:
    return type(kind.__name__, (kind, dist.DistBackendError), {"__module__": kind.__module__})


class Identity(NamedTuple):
    """Of a process group."""

    name: str
    ranks: list[int]  # its members' global ones
    rank: int  # this process's, within it

    @property
    def size(self) -> int:
        return len(self.ranks)

    def translated(self, error: E) -> E:
        if not isinstance(error, errors.Error) or isinstance(error, dist.DistBackendError):
            return error
        ours: type = type(error)
        kind, text = _also_pytorchs(ours), str(error)
        if not isinstance(error, errors.RankError):
            return kind(text)
        faulty = [self.ranks[rank] for rank in error.ranks]
        if faulty and self.ranks != list(range(len(self.ranks))):
            text += f"\nThose are ranks within group {self.name!r}. At fault: global {name_ranks(faulty)}."
        return kind(text, faulty)
