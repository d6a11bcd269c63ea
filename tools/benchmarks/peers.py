"""Starting each library's ranks, in turn and several times over, so that drift hits all alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from numbacoll.bench.collectives import Case
from numbacoll.kernels.cpu import cores

Turn = tuple[str, Case]  # a library and a case
Figures = dict[Turn, float]  # microseconds


def _once(turns: Sequence[Turn], ranks: int, budget: float) -> list[float]:
    libraries = dict(turns)
    with tempfile.NamedTemporaryFile("r") as results:
        program = ["-m", "benchmarks.rank", json.dumps([budget, turns]), results.name]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        launcher = [sys.executable, "-m", "numbacoll", "run", "-n", str(ranks)]
        if "mpi" in libraries or "mpi-tcp" in libraries:
            transport = (
                ["self,tcp", "--mca", "btl_tcp_if_include", "lo"] if "mpi-tcp" in libraries else ["self,sm"]
            )
            launcher = [
                str(Path(sys.executable).with_name("mpirun")),
                "--allow-run-as-root",
                "-n",
                str(ranks),
            ]
            launcher += ["--oversubscribe"] * (ranks > cores.available())
            launcher += ["--mca", "btl", *transport, "--mca", "pml", "ob1", sys.executable]
        if "xgboost" in libraries:
            from xgboost.tracker import RabitTracker

            tracker = RabitTracker(ranks, "127.0.0.1")
            tracker.start()
            env["XGBOOST_TRACKER"] = json.dumps(tracker.worker_args())
        subprocess.run([*launcher, *program], env=env, check=True, stdout=subprocess.DEVNULL)
        if "xgboost" in libraries:
            tracker.wait_for()
        measured = json.load(results)
    if wrong := [turn for turn, (_, count) in zip(turns, measured) if count]:
        raise SystemExit(f"wrong results from {wrong}")
    return [seconds * 1e6 for seconds, _ in measured]


def compare(jobs: Sequence[Sequence[Turn]], ranks: int, rounds: int, budget: float) -> Figures:
    """The median over the rounds. Each job is a fresh set of processes."""
    samples: dict[Turn, list[float]] = {}
    for _ in range(rounds):
        for turns in jobs:
            for turn, time in zip(turns, _once(turns, ranks, budget)):
                samples.setdefault(turn, []).append(time)
    return {turn: statistics.median(times) for turn, times in samples.items()}


def turns(cases: Sequence[Case], *libraries: str) -> list[Turn]:
    """Libraries of one job take each case one after the other, on the same cores."""
    return [(library, case) for case in cases for library in libraries]
