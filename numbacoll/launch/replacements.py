"""`Replacements`: which of `numbacoll run`'s failures get a new process, and leave the job running."""

import os
from collections.abc import Callable

from .group import RankProcesses, describe_exit

_NOT_ADMITTED = "numbacoll.errors.RendezvousError: "


class Replacements:
    def __init__(
        self, limit: int, folder: str, start: Callable[[int], None], say: Callable[[str], None]
    ) -> None:
        """Begin to replace at most `limit` ranks.

        A process that has left its elastic job makes an entry in `folder`, named by its pid.
        """
        self._limit, self._folder, self._start, self._say = limit, folder, start, say
        self._started: set[int] = set()
        self._count = 0

    def excuse(self, group: RankProcesses, rank: int, error: str | None) -> bool:
        """Tell whether the job goes on without a failed rank, and replace it if it died.

        `error` is what its script raised; None if it died. One that dies after leaving has lost work that no
        replacement would do. A replacement that is not let in, as when the job has just ended, has lost none.
        """
        pid = group.processes[rank].pid
        if error is not None:
            return pid in self._started and error.startswith(_NOT_ADMITTED)
        if self._count == self._limit or os.path.exists(os.path.join(self._folder, str(pid))):
            return False
        self._count += 1
        how = describe_exit(group.exits[rank])
        self._say(f"rank {rank} (pid {pid}) {how}; starting replacement {self._count} of {self._limit}")
        self._start(rank)
        self._started.add(group.processes[rank].pid)
        return True
