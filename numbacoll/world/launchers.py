"""Joining under srun, mpirun and torchrun, from the variables that they set."""

import contextlib
import functools
import hashlib
import json
import os
import re
import socket
import threading
import time
from typing import NamedTuple

from numbacoll_tracker import Tracker, sockets
from numbacoll_tracker.client import Reminder
from numbacoll_tracker.protocol import Refused

from ..control.wire import check_same_user
from ..errors import RendezvousError
from ..jit import system


class Meeting(NamedTuple):
    tracker: str | None
    token: str
    job: str | None
    world_size: int | None
    rank: int | None


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int
    one_host: bool
    job: str


_RESTARTS = "TORCHELASTIC_RESTART_COUNT"  # each host has its own count
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "csh", "tcsh", "fish")

# Innermost first, since srun may start mpirun or torchrun. Each row: the rank's variable, the
# world size's, the one that equals the size (or, for Slurm, 1) on one host, and those naming the launch.
_LAUNCHERS = {
    "torchrun": (
        "RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        f"MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID {_RESTARTS}",
    ),
    "mpirun": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMIX_NAMESPACE OMPI_MCA_ess_base_jobid",
    ),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "PMI_KVSNAME PMI_JOBID"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "SLURM_JOB_ID SLURM_STEP_ID"),
}


def _is_in_sruns_shell() -> bool:
    """As after `srun -n 4 --pty bash`, where only the first task's shell has a user to start anything."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    line = system.about_process(os.environ.get("SLURM_TASK_PID", "0"), "cmdline").split("\0")[:-1]
    program, *arguments = line or [os.environ.get("SLURM_JOB_NAME", "")]
    return os.path.basename(program).lstrip("-") in _SHELLS and all(a.startswith("-") for a in arguments)


def _launcher_pid(variable: str) -> int:
    """The nearest ancestor that was not started with that variable, as wrappers such as `sh -c` were."""
    pid = os.getppid()
    while f"\0{variable}=" in "\0" + system.about_process(pid, "environ"):
        parent = re.search(r"^PPid:\s*(\d+)", system.about_process(pid, "status"), re.MULTILINE)
        pid = int(parent[1]) if parent else 0
    return pid


def detect() -> Launch | None:
    env = os.environ
    for launcher, (rank, size, local, names) in _LAUNCHERS.items():
        if launcher == "mpiexec" and local not in env and "SLURM_STEP_NUM_TASKS" in env:
            continue  # srun's own PMI
        if launcher == "torchrun" and env.get("ROLE_NAME") == "numbacoll":
            continue  # `numbacoll run` has set them, for PyTorch alone
        if launcher == "srun" and _is_in_sruns_shell():
            continue
        if env.get(rank, "").isdecimal() and env.get(size, "").isdecimal():
            one_host = env.get(local) == ("1" if launcher == "srun" else env[size])
            identity = [env.get(name, "") for name in names.split() if one_host or name != _RESTARTS]
            if one_host and not any(identity):
                identity = [str(_launcher_pid(rank))]
            job = f"{launcher}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"
            return Launch(launcher, int(env[rank]), int(env[size]), one_host, job)
    return None


def complete(meeting: Meeting, timeout: float | None) -> Meeting:
    """Fill in the launcher's rank and size, unless the caller is describing a world of its own."""
    launch = detect()
    if (
        launch is None
        or meeting.world_size not in (None, launch.size)
        or (launch.size == 1 and meeting.tracker)
    ):
        return meeting
    rank = launch.rank if meeting.rank is None else meeting.rank
    meeting = meeting._replace(world_size=launch.size, rank=rank, job=meeting.job or launch.job)
    if meeting.tracker or launch.size == 1:
        return meeting
    if not launch.one_host:
        raise RendezvousError(
            f"{launch.launcher} started {launch.size} ranks that may be on several hosts, "
            "so they need a tracker: start numbacoll-tracker, and set "
            "NUMBACOLL_TRACKER and NUMBACOLL_TOKEN for every rank"
        )
    name = f"\0numbacoll-{os.geteuid()}-{launch.job}"
    address, token = _host_tracker(name) if launch.rank == 0 else _find_tracker(name, timeout)
    return meeting._replace(tracker=address, token=token)


def is_replacement(meeting: Meeting) -> bool:
    """Whether `numbacoll run` has started this process in the place of one of that job's."""
    return meeting.tracker is not None and os.environ.get("NUMBACOLL_REPLACES") == meeting.job


def note_joining(meeting: Meeting) -> None:
    """From now on, a replacement may join other worlds as any process does."""
    if is_replacement(meeting):
        del os.environ["NUMBACOLL_REPLACES"]


def note_leaving() -> None:
    """Of an elastic job. Then `numbacoll run` no longer replaces this process."""
    if folder := os.environ.get("NUMBACOLL_DEPARTURES"):
        with contextlib.suppress(OSError):
            os.mkdir(os.path.join(folder, str(os.getpid())))


@functools.cache
def _host_tracker(name: str) -> tuple[str, str]:
    """Rank 0 runs the tracker, and tells processes of the same user where it is."""
    listener = sockets.own(socket.socket(socket.AF_UNIX))
    try:
        listener.bind(name)
    except OSError as error:
        listener.close()
        raise RendezvousError(
            "another launch on this host has the same identity; give this one a tracker"
        ) from error
    listener.listen(4096)
    args = Tracker().worker_args()

    def serve() -> None:
        while True:
            with listener.accept()[0] as peer, contextlib.suppress(OSError, Refused):
                check_same_user(peer)
                peer.sendall(json.dumps([args["tracker"], args["token"]]).encode())

    threading.Thread(target=serve, name="numbacoll-launch", daemon=True).start()
    return args["tracker"], args["token"]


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
