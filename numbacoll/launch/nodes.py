"""How the launchers on several hosts divide a job's ranks between them."""

import contextlib
import os
import socket

from numbacoll_tracker.membership import Member

from ..control import host
from ..world import joining

_PATIENCE = 600.0


def node_index(tracker: str, job: str, nodes: int, ranks_each: int) -> int:
    """This host's place, in natural order. Launchers that differ in their counts are refused."""
    meeting = joining.locate(tracker, nodes, None, job, None, _PATIENCE)
    with contextlib.closing(joining.connect(meeting, _PATIENCE)) as client, joining.tracker_errors(tracker):
        member = Member(socket.gethostname(), os.getpid(), host.identity(), client.local_host, 0)
        terms = {"job": f"{job}-launchers", "world_size": nodes, "rank": None, "exact": False}
        return client.join(member, _PATIENCE, backend=f"run -n {ranks_each}", **terms).rank
