"""Starting each library's ranks, in turn and several times over, so that drift hits all alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from numbacoll import machine
from numbacoll.bench.collectives import Case

Figures = dict[tuple[str, Case], float]  # microseconds, by library and case


def _once(library: str, cases: Sequence[Case], ranks: int, budget: float) -> list[float]:
    with tempfile.NamedTemporaryFile("r") as results:
        program = ["-m", "benchmarks.rank", library, json.dumps([budget, cases]), results.name]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        launcher = [sys.executable, "-m", "numbacoll", "run", "-n", str(ranks)]
        if library.startswith("mpi"):
            transport = (
                ["self,tcp", "--mca", "btl_tcp_if_include", "lo"] if library == "mpi-tcp" else ["self,sm"]
            )
            launcher = [
                str(Path(sys.executable).with_name("mpirun")),
                "--allow-run-as-root",
                "-n",
                str(ranks),
            ]
            launcher += ["--oversubscribe"] * (ranks > machine.cores())
            launcher += ["--mca", "btl", *transport, "--mca", "pml", "ob1", sys.executable]
        if library == "xgboost":
            from xgboost.tracker import RabitTracker

            tracker = RabitTracker(ranks, "127.0.0.1")
            tracker.start()
            env["XGBOOST_TRACKER"] = json.dumps(tracker.worker_args())
        subprocess.run([*launcher, *program], env=env, check=True, stdout=subprocess.DEVNULL)
        if library == "xgboost":
            tracker.wait_for()
        measured = json.load(results)
    if wrong := [case for case, (_, count) in zip(cases, measured) if count]:
        raise SystemExit(f"{library} gave wrong results for {wrong}")
    return [seconds * 1e6 for seconds, _ in measured]


def compare(entries: Sequence[tuple[str, Sequence[Case]]], ranks: int, rounds: int, budget: float) -> Figures:
    """The median over the rounds."""
    samples: Mapping[tuple[str, Case], list[float]] = {
        (name, case): [] for name, cases in entries for case in cases
    }
    for _ in range(rounds):
        for library, cases in entries:
            for case, time in zip(cases, _once(library, cases, ranks, budget)):
                samples[library, case].append(time)
    return {key: statistics.median(times) for key, times in samples.items()}
