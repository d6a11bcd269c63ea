"""Starting each library's ranks, in turn and several times over, so that drift hits all alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import environment
from numbacoll.bench.collectives import Case

Subject = Case | str  # a call on arrays of one size, or the name of a pattern or program


class Mpi(NamedTuple):
    group: str  # of dependencies, which has its environment
    launcher: list[str]
    env: dict[str, str]


_OPEN_MPI = ["mpirun", "--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl"]
MPIS = {
    "Open MPI": Mpi("peers", [*_OPEN_MPI, "self,sm"], {}),
    "MPICH": Mpi("mpich", ["mpiexec", "-launcher", "fork"], {}),
    # numba-mpi does not find the library that mpi4py would otherwise load.
    "Intel MPI": Mpi(
        "intel-mpi", ["mpiexec", "-bootstrap", "fork"], {"I_MPI_FABRICS": "shm", "MPI4PY_MPIABI": "mpich"}
    ),
}
OPEN_MPI_OVER_TCP = Mpi("peers", [*_OPEN_MPI, "self,tcp", "--mca", "btl_tcp_if_include", "lo"], {})


class Job(NamedTuple):
    """One set of processes, in which the libraries take turns on each subject."""

    libraries: Sequence[str]
    subjects: Sequence[Subject]
    mpi: Mpi | None = None
    algorithms: str = ""


def _once(job: Job, ranks: int, budget: float) -> list[list[float]]:
    with tempfile.NamedTemporaryFile("r") as results:
        program = ["-m", "benchmarks.rank", json.dumps([budget, job.libraries, job.subjects]), results.name]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NUMBACOLL_ALGORITHMS": job.algorithms}
        launcher = [sys.executable, "-m", "numbacoll", "run", "-n", str(ranks)]
        if job.mpi:
            programs: Path = environment.prepare(job.mpi.group)
            env |= job.mpi.env | {"PATH": f"{programs}{os.pathsep}{env['PATH']}"}
            env["LD_LIBRARY_PATH"] = str(programs.parent / "lib")
            launcher = [*job.mpi.launcher, "-n", str(ranks), str(programs / "python")]
            launcher += ["-m", "mpi4py"]  # so that one rank's exception ends the job
        if "xgboost" in job.libraries:
            from xgboost.tracker import RabitTracker

            tracker = RabitTracker(ranks, "127.0.0.1")
            tracker.start()
            env["XGBOOST_TRACKER"] = json.dumps(tracker.worker_args())
        subprocess.run(
            [*launcher, *program], env=env, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        if "xgboost" in job.libraries:
            tracker.wait_for()
        return json.load(results)


class Figure(NamedTuple):
    """Medians over the rounds."""

    times: list[float]  # each library's microseconds
    ratio: float  # the last library's time over the first's, within a round


def compare(
    jobs: dict[str, Job], ranks: int, rounds: int, budget: float
) -> dict[tuple[str, Subject], Figure]:
    samples: dict[tuple[str, Subject], list[list[float]]] = {}
    for _ in range(rounds):
        for name, job in jobs.items():
            for subject, times in zip(job.subjects, _once(job, ranks, budget)):
                samples.setdefault((name, subject), []).append(times)
    return {
        key: Figure(list(map(statistics.median, zip(*times))), statistics.median(t[-1] / t[0] for t in times))
        for key, times in samples.items()
    }


def beside_every_mpi(subjects: Sequence[Subject], algorithms: str = "") -> dict[str, Job]:
    return {name: Job(["numbacoll", "mpi"], subjects, mpi, algorithms) for name, mpi in MPIS.items()}
