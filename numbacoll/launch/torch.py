"""The tracker as the rendezvous of `torch.distributed`."""

import datetime
import os
import socket

from numbacoll_tracker import Tracker
from numbacoll_tracker.membership import Member

from ..backends.store import Store
from ..control import host
from ..world import joining
from ..world.launchers import Meeting

_open: set["TrackerStore"] = set()  # PyTorch does not keep a Python store alive


class TrackerStore(Store):
    """Joins a job as `init` does. Pass it, its `rank` and its `world_size` to `init_process_group`."""

    def __init__(
        self,
        tracker: str | None = None,
        *,
        world_size: int | None = None,
        rank: int | None = None,
        job: str | None = None,
        token: str | None = None,
        timeout: float | None = 600.0,
    ) -> None:
        with joining.located(tracker, world_size, rank, job, token, timeout) as meeting:
            self._join(meeting, timeout)

    def _join(self, meeting: Meeting, timeout: float | None) -> None:
        self._own = None if meeting.tracker else Tracker(world_size=1)
        if self._own:
            meeting = meeting._replace(**self._own.worker_args())
        client = joining.connect(meeting, timeout)
        super().__init__(client, b"")
        member = Member(socket.gethostname(), os.getpid(), host.identity(), client.local_host, 0)
        terms = {"job": meeting.job, "world_size": meeting.world_size, "rank": meeting.rank}
        try:
            with joining.tracker_errors(meeting.tracker):
                self.rank, self.world_size, self._world, _ = client.join(
                    member, timeout, backend="store", exact=False, **terms
                )
        except BaseException:
            self.close()
            raise
        self.set_timeout(datetime.timedelta(seconds=timeout or 10**9))
        _open.add(self)

    def close(self) -> None:
        """Close the store.

        The tracker forgets the keys when the last rank has closed its store, or exited.
        """
        super().close()
        if self._own:
            self._own.close()
        _open.discard(self)
