"""How many of the host's cores this process may use."""

import functools
import os
import sys

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


@functools.cache
def available() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def threads() -> int:
    """For elementwise math: `NUMBACOLL_NUM_THREADS`, or this rank's share of the cores."""
    if setting := os.environ.get("NUMBACOLL_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"NUMBACOLL_NUM_THREADS must be a positive integer, not {setting!r}")
        return int(setting)
    ranks = next((int(os.environ[name]) for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()), 1)
    return max(1, min(available(), (os.cpu_count() or 1) // max(ranks, 1)))


def thread_settings(ranks: int) -> dict[str, str]:
    """Environment variables that give each of several local ranks its share, unless the user has set them."""
    share = str(max(1, available() // ranks))
    return {name: os.environ.get(name, share) for name in ("NUMBACOLL_NUM_THREADS", "OMP_NUM_THREADS")}
