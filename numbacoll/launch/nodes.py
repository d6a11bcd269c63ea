"""How the launchers on several hosts divide a job's ranks between them."""

import contextlib
import os
import socket
from typing import NamedTuple

from numbacoll_tracker import sockets
from numbacoll_tracker.membership import Member

from ..control import host
from ..world import joining

_TIMEOUT = 600.0


class Place(NamedTuple):
    node: int
    first_host: str  # these two are for PyTorch's store
    first_port: int


def meet_launchers(tracker: str, job: str, nodes: int, ranks_each: int, port: int) -> Place:
    """Give this host's place, in natural order. Launchers that differ in their counts are refused."""
    with (
        joining.located(tracker, nodes, None, job, None, _TIMEOUT) as meeting,
        contextlib.closing(joining.connect(meeting, _TIMEOUT)) as client,
        joining.tracker_errors(tracker),
    ):
        member = Member(socket.gethostname(), os.getpid(), host.identity(), client.local_host, 0)
        terms = {"job": f"{job}-launchers", "world_size": nodes, "rank": None, "exact": False}
        index = client.join(member, _TIMEOUT, backend=f"run -n {ranks_each}", **terms).rank
        if index == 0:
            own = (
                "" if sockets.is_loopback(client.local_host) else client.local_host
            )  # empty beside the tracker
            client.store("set", "first", value=f"{own} {port}".encode())
        first_host, first_port = client.get("first", _TIMEOUT).decode().split(" ")
        return Place(index, first_host or client.tracker_host, int(first_port))
