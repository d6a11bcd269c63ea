"""Joining under srun, mpirun and torchrun, from the variables that they set."""

import contextlib
import functools
import hashlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from numbacoll_tracker import Tracker, sockets
from numbacoll_tracker.client import Reminder
from numbacoll_tracker.protocol import Refused

from ..control.wire import check_same_user
from ..errors import RendezvousError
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
def completed(meeting: Meeting, timeout: float | None) -> Iterator[Meeting]:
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
    if not launch.one_host:
        raise RendezvousError(
            f"{launch.launcher.name} started {launch.size} ranks that may be on several hosts, "
            "so they need a tracker: start numbacoll-tracker, and set "
            "NUMBACOLL_TRACKER and NUMBACOLL_TOKEN for every rank"
        )
    identity = hashlib.sha256(repr((launch.job, meeting.job)).encode()).hexdigest()[:24]
    name = f"\0numbacoll-{os.geteuid()}-{identity}"
    with (
        _hosting(name) if launch.rank == 0 else contextlib.nullcontext(_find_tracker(name, timeout)) as found
    ):
        yield meeting._replace(tracker=found[0], token=found[1])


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
def _hosting(name: str) -> Iterator[tuple[str, str]]:
    """Tell processes of the same user where this one's tracker is.

    Once that has ended, a rank's next program waits for rank 0's, and does not take this one for it.
    """

    def serve() -> None:
        with contextlib.suppress(OSError):  # the listener has been shut down
            while True:
                with listener.accept()[0] as peer, contextlib.suppress(OSError, Refused):
                    check_same_user(peer)
                    peer.sendall(json.dumps(found).encode())

    with sockets.own(socket.socket(socket.AF_UNIX)) as listener:
        try:
            listener.bind(name)
        except OSError as error:
            raise RendezvousError(
                "another launch on this host has the same identity; give this one a tracker"
            ) from error
        listener.listen(4096)
        found = _own_tracker(os.getpid())
        (thread := threading.Thread(target=serve, name="numbacoll-launch", daemon=True)).start()
        try:
            yield found
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def _find_tracker(name: str, timeout: float | None) -> tuple[str, str]:
    deadline, reminder = time.monotonic() + (timeout or float("inf")), Reminder()
    while time.monotonic() < deadline:
        if reminder.is_due():
            reminder.say("rank 0 has not called init")
        with socket.socket(socket.AF_UNIX) as peer, contextlib.suppress(OSError, Refused, ValueError):
            peer.settimeout(timeout)
            peer.connect(name)
            check_same_user(peer)
            address, token = json.loads(peer.recv(1024))
            return address, token
        time.sleep(0.02)
    raise RendezvousError(f"rank 0 did not call init within {timeout:g} s")
