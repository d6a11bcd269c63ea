"""Joining under srun, mpirun and torchrun, from the variables that they set."""

import contextlib
import functools
import hashlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numbacoll_tracker import Tracker, sockets
from numbacoll_tracker.client import Reminder
from numbacoll_tracker.protocol import plain

from ..errors import RendezvousError
from . import handoff
from .beacon import Beacon
from .detection import OURS, LaunchInfo, detect


class Meeting(NamedTuple):
    tracker: str | None
    token: str
    job: str | None
    world_size: int | None
    rank: int | None


def inherits_ours() -> bool:
    """Tell whether `NUMBACOLL_RANK` and the like are meant for a launcher that has started this process."""
    launch = detect() if os.environ.get(OURS.rank) or os.environ.get(OURS.size) == "1" else None
    return launch is not None and launch.launcher is not OURS and launch.size != 1


@contextlib.contextmanager
def completed(meeting: Meeting, timeout: float | None, ports: object) -> Iterator[Meeting]:
    """Fill in the launcher's rank and size, unless the caller is describing a world of its own.

    The block must end before the world has formed. Until then, rank 0 tells the others of its tracker.
    """
    launch = _launch_of(meeting)
    if launch is None:
        yield meeting
        return
    rank = launch.rank if meeting.rank is None else meeting.rank
    meeting = meeting._replace(world_size=launch.size, rank=rank, job=meeting.job or launch.job)
    if meeting.tracker or launch.size == 1:
        yield meeting
        return
    identity = hashlib.sha256(repr((launch.job, meeting.job)).encode()).hexdigest()[:24]
    if launch.one_host:
        with _on_one_host(launch, identity, timeout) as (tracker, token):
            yield meeting._replace(tracker=tracker, token=token)
        return
    if not launch.is_unique and meeting.job == launch.job:
        raise RendezvousError(
            f"{launch} has started ranks that may be on several hosts, and does not tell this launch from "
            "others; set NUMBACOLL_JOB to a name of its own for every rank"
        )
    beacon = Beacon.of(identity, sockets.ports_in(ports), meeting.token)
    with contextlib.ExitStack() as until_placed:
        if launch.rank == 0:
            address = until_placed.enter_context(beacon.shown())
        else:
            address = _await(lambda: beacon.look_for(launch.first_host), timeout, _where_else(launch))
        yield meeting._replace(tracker=address, token=beacon.token)


def _where_else(launch: LaunchInfo) -> str:
    if launch.first_host:
        return f", or cannot be reached at {plain(launch.first_host)}; see NUMBACOLL_PORTS for a firewall"
    return (
        f", or host {plain(socket.gethostname())} does not share its home directory; if so, set "
        "MASTER_ADDR to rank 0's host, and NUMBACOLL_TOKEN to a random text, for every rank"
    )


def _launch_of(meeting: Meeting) -> LaunchInfo | None:
    if meeting.world_size == 1 or None not in meeting:
        return None
    try:
        launch = detect()
    except RendezvousError:
        if meeting.tracker and meeting.world_size:
            return None
        raise
    if launch is None or launch.launcher is OURS or meeting.world_size not in (None, launch.size):
        return None
    if launch.size is None and not meeting.tracker:
        raise RendezvousError(
            f"{launch} has started this process, and does not tell the size of the world; set "
            "NUMBACOLL_WORLD_SIZE, and for more than one rank NUMBACOLL_TRACKER and NUMBACOLL_TOKEN"
        )
    return None if launch.size in (None, 1) and meeting.tracker else launch


def is_replacement(meeting: Meeting) -> bool:
    """Tell whether `numbacoll run` has started this process in the place of one of that job's."""
    return meeting.tracker is not None and os.environ.get("NUMBACOLL_REPLACES") == meeting.job


def note_joining(meeting: Meeting) -> None:
    """Note that this process has joined, so that a replacement may now join other worlds too."""
    if is_replacement(meeting):
        del os.environ["NUMBACOLL_REPLACES"]


def note_leaving() -> None:
    """Note that this process has left its elastic job, so that `numbacoll run` no longer replaces it."""
    if folder := os.environ.get("NUMBACOLL_DEPARTURES"):
        with contextlib.suppress(OSError):
            os.mkdir(os.path.join(folder, str(os.getpid())))


@functools.cache
def _own_tracker(pid: int) -> tuple[str, str]:
    args = Tracker().worker_args()
    return args["tracker"], args["token"]


@contextlib.contextmanager
def _on_one_host(launch: LaunchInfo, identity: str, timeout: float | None) -> Iterator[Sequence[str]]:
    """Give the address and token of rank 0's tracker, which it hands to processes of the same user.

    Once that has ended, a rank's next program waits for rank 0's, and does not take this one for it.
    """
    with contextlib.ExitStack() as until_placed:
        if launch.rank:
            found = _await(lambda: handoff.fetch(identity, timeout).decode(), timeout).split()
        else:
            found = list(_own_tracker(os.getpid()))
            try:
                until_placed.enter_context(handoff.offering(identity, " ".join(found).encode()))
            except OSError as error:
                raise RendezvousError(
                    "another launch on this host has the same identity; give this one a tracker"
                ) from error
        yield found


def _await(look: Callable[[], str | None], timeout: float | None, otherwise: str = "") -> str:
    began, reminder = time.monotonic(), Reminder()
    while not (found := look()):
        if timeout and time.monotonic() - began > timeout:
            raise RendezvousError(f"rank 0 did not call init within {timeout:g} s{otherwise}")
        if reminder.is_due():
            reminder.say(f"rank 0 has not called init{otherwise}")
        time.sleep(min(0.02 + (time.monotonic() - began) / 20, 0.5))
    return found
