"""Which launcher has started this process. Launchers nest, and each leaves its variables to all below it."""

import hashlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import RendezvousError
from ..system import linux


class Launcher(NamedTuple):
    """The names of the variables that it sets."""

    name: str
    rank: str
    size: str = ""
    local: str = ""  # it equals the size on one host; or for Slurm, 1
    identity: tuple[str, ...] = ()


class LaunchInfo(NamedTuple):
    launcher: Launcher
    rank: int
    size: int | None  # None if the launcher does not tell
    one_host: bool
    job: str
    is_unique: bool  # its job differs from that of any other launch
    first_host: str  # rank 0's, if the launcher or the user tells it

    def __str__(self) -> str:
        names = filter(os.environ.__contains__, (self.launcher.rank, self.launcher.size))
        return f"{self.launcher.name} ({', '.join(f'{name}={os.environ[name]}' for name in names)})"


_RESTARTS = "TORCHELASTIC_RESTART_COUNT"  # each host has its own count
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "csh", "tcsh", "fish")

OURS = Launcher("numbacoll", "NUMBACOLL_RANK", "NUMBACOLL_WORLD_SIZE")
_TORCHRUN = Launcher(
    *("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    identity=("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", _RESTARTS),
)
_SRUN = Launcher(
    *("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"),
    identity=("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_LAUNCHERS = (
    OURS,
    _TORCHRUN,
    Launcher(
        *("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        identity=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    _SRUN,
    Launcher("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_KVSNAME", "PMI_JOBID")),
    Launcher("mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    Launcher("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", identity=("FLUX_JOB_ID",)),
    # These tell the size only to a program that speaks their protocol.
    *(
        Launcher("a launcher", rank)
        for rank in ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
    ),
)


def _is_in_sruns_shell() -> bool:
    """Tell whether this is the shell of `srun -n 4 --pty bash`, where only the first task has a user to start
    anything.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    line = linux.about_process(os.environ.get("SLURM_TASK_PID", "0"), "cmdline").split("\0")[:-1]
    program, *arguments = line or [os.environ.get("SLURM_JOB_NAME", "")]
    return os.path.basename(program).lstrip("-") in _SHELLS and all(a.startswith("-") for a in arguments)


def _origin(launcher: Launcher) -> tuple[int, int]:
    """Find the nearest ancestor that was not started with its variables, and give its depth and pid."""
    own = [name for name in launcher.identity if not name.startswith("MASTER_")]  # users set those too
    names = filter(os.environ.__contains__, (launcher.rank, launcher.size, *own))
    settings, depth, pid = {f"{name}={os.environ[name]}" for name in names}, 0, os.getppid()
    while settings <= set(linux.about_process(pid, "environ").split("\0")):
        parent = re.search(r"^PPid:\s*(\d+)", linux.about_process(pid, "status"), re.MULTILINE)
        depth, pid = depth + 1, int(parent[1]) if parent else 0
    return depth, pid


def _first_host(launcher: Launcher) -> str:
    if launcher is _SRUN:  # as in "gpu[03-07,09]-ib,cpu1"
        return re.sub(r"\[(\d+)[^]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    return os.environ.get("MASTER_ADDR", "").strip("[]")


def _launches() -> Iterator[tuple[int, LaunchInfo]]:
    """Yield those that the variables tell of, each with how far up it began."""
    env = {OURS.rank: "0", **os.environ} if os.environ.get(OURS.size) == "1" else os.environ
    for launcher in _LAUNCHERS:
        if not all(env.get(name, "").isdecimal() for name in (launcher.rank, launcher.size) if name):
            continue
        if launcher is _TORCHRUN and env.get("ROLE_NAME") == "numbacoll":
            continue  # `numbacoll run` has set them, for PyTorch alone
        size, (depth, pid) = int(env[launcher.size]) if launcher.size else None, _origin(launcher)
        one_host = env.get(launcher.local) == ("1" if launcher is _SRUN else str(size))
        identity = [env.get(name, "") for name in launcher.identity if one_host or name != _RESTARTS]
        if one_host and not any(identity):
            identity = [str(pid)]
        job = f"{launcher.name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"
        yield (
            depth,
            LaunchInfo(
                launcher, int(env[launcher.rank]), size, one_host, job, any(identity), _first_host(launcher)
            ),
        )


def detect() -> LaunchInfo | None:
    """Give the innermost launch. It raises if that cannot be told."""
    launches = list(_launches())
    nearest = min((depth for depth, _ in launches), default=0)
    innermost = [launch for depth, launch in launches if depth == nearest]
    if not innermost or (innermost[0].launcher is _SRUN and _is_in_sruns_shell()):
        return None
    first = innermost[0]
    if first.launcher is OURS and (first.size != 1 or _is_in_sruns_shell()):
        return first  # users set ours beside a launcher's, to join several launches
    for other in innermost:
        if other.rank != first.rank or other.size not in (None, first.size):
            raise RendezvousError(
                f"cannot tell whether {first} or {other} has started this process; unset the variables of "
                "the one that has not"
            )
    return first if first.launcher is OURS else next((one for one in innermost if one.one_host), first)
