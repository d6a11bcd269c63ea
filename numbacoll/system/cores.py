"""How many of the host's cores this process may use."""

import collections
import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import linux

# Each begins with the number of ranks on this host.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_CGROUPS = Path("/sys/fs/cgroup")

_share_in_world: int | None = None


@functools.cache
def allowed() -> int:
    """Count the cores that this process may run on."""
    return len(linux.cores_of(0))


def _cgroups_of(process: int | str) -> str:
    return linux.about_process(process, "cgroup")


def _quotas() -> Iterator[float]:
    """Yield the quotas, in cores, of this process's cgroups and those above them.

    A container sees its own as the root.
    """
    for line in _cgroups_of("self").splitlines():
        _, controllers, path = line.split(":", 2)
        is_first_version = "cpu" in controllers.split(",")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_first_version else ("cpu.max",)
        relative = Path(path.lstrip("/"))
        for folder in (relative, *relative.parents) if is_first_version or not controllers else ():
            with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                text = " ".join((_CGROUPS / controllers / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                yield quota / period if quota > 0 else math.inf


@functools.cache
def _quota() -> float:
    return min(_quotas(), default=math.inf)


def available() -> int:
    """Count the cores that this process can keep busy."""
    return math.ceil(min(allowed(), _quota()))


def share_with(pids: Sequence[int]) -> None:
    """Count on the processes of this host's ranks, this one among them, whatever has started them."""
    global _share_in_world
    if len(pids) == 1:
        return
    mine, users = linux.cores_of(0), collections.Counter[int]()
    for pid in pids:
        try:
            users.update(linux.cores_of(pid))
        except OSError:  # it is in another pid namespace
            users.update(mine)
    share = sum(1 / max(users[core], 1) for core in mine)
    if _quota() < math.inf:
        share = min(share, _quota() / max(1, list(map(_cgroups_of, pids)).count(_cgroups_of("self"))))
    _share_in_world = max(1, int(share + 0.01))


def threads() -> int:
    """Count the threads for elementwise math: `NUMBACOLL_NUM_THREADS`, or this rank's share of the cores."""
    if setting := os.environ.get("NUMBACOLL_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"NUMBACOLL_NUM_THREADS must be a positive integer, not {setting!r}")
        return int(setting)
    if _share_in_world:
        return _share_in_world
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _LOCAL_RANKS)
    ranks = next((int(count[0]) for count in counts if count), 1)
    return max(1, min(available(), math.ceil(min(os.cpu_count() or 1, _quota())) // ranks))


def thread_settings(ranks: int) -> dict[str, str]:
    """Environment variables that give each of several local ranks its share, unless the user has set them."""
    share = str(max(1, available() // ranks))
    return {name: os.environ.get(name, share) for name in ("NUMBACOLL_NUM_THREADS", "OMP_NUM_THREADS")}
