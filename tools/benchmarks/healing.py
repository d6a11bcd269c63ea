"""What `nc.elastic` costs a step, and how much a job loses to deaths."""

import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbacoll as nc

from .report import table

_STATES = {
    "One small array and a counter": lambda: [np.zeros(16)],
    "16 MiB in one array": lambda: [np.zeros(2 << 20)],
    "60 arrays of 4 KiB": lambda: [np.zeros(512) for _ in range(60)],
    "60 tensors of 4 KiB": lambda: [sys.modules["torch"].zeros(1024) for _ in range(60)],
}
_STEPS, _KILLS, _PERIOD = 1000, 8, 5.0

_JOB = """
import os, sys, time, numpy as np, numbacoll as nc
log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
gradient = np.empty(4 << 20, np.float32)

def step(comm, state):
    began = time.monotonic()
    os.write(log, f"{began} {os.getpid()} {comm.world_size} {state['steps']}\\n".encode())
    gradient.fill(1)
    comm.allreduce_scaled_add(state["weights"], gradient, op="max")
    state["steps"] += 1
    time.sleep(max(0, began + 0.05 - time.monotonic()))
    return os.path.exists(sys.argv[1] + ".stop")

state = nc.elastic(step, {"weights": np.zeros(4 << 20, np.float32), "steps": 0})
assert (state["weights"] == state["steps"]).all()
"""


def _overhead(comm: nc.Communicator, name: str) -> list[float]:
    """In µs: one copy of the state, made in the step; and the time between two steps."""
    import torch

    torch.set_num_threads(1)
    arrays, twins = _STATES[name](), _STATES[name]()
    copy = np.copyto if isinstance(arrays[0], np.ndarray) else torch.Tensor.copy_
    copying, between, ended = [], [], [time.perf_counter()]

    def step(comm: nc.Communicator, state: dict[str, Any]) -> bool:
        between.append(time.perf_counter() - ended[0])
        comm.barrier()
        began = time.perf_counter()
        for twin, array in zip(twins, arrays):
            copy(twin, array)
        copying.append(time.perf_counter() - began)
        state["steps"] += 1
        comm.barrier()
        ended[0] = time.perf_counter()
        return state["steps"] == _STEPS

    for array in (*arrays, *twins):
        array += 1  # so that it has pages of its own
    assert nc.elastic(step, {"arrays": arrays, "steps": 0}, job="steps", world_size=2)["steps"] == _STEPS
    return [1e6 * statistics.median(times) for times in (copying, between)]


class _Start(NamedTuple):
    """Of a step, on one rank."""

    time: float
    pid: int
    size: int
    step: int


def _starts(log: Path) -> list[_Start]:
    lines = map(str.split, log.read_text().split("\n")[:-1])
    return sorted(_Start(float(moment), *map(int, rest)) for moment, *rest in lines)


def _run(kills: bool) -> tuple[list[_Start], list[float]]:
    """The steps that began in its time, and the moments of the kills."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        (script := Path(folder, "job.py")).write_text(_JOB)
        line = [sys.executable, "-m", "numbacoll", "run", "-n", "4", "--max-replacements", "99", script, log]
        with subprocess.Popen(line, env=env, stderr=subprocess.DEVNULL) as launcher:
            while len(_starts(log)) < 40 and launcher.poll() is None:
                time.sleep(0.1)
            began, moments, rng = time.monotonic(), [], random.Random(0)
            for count in range(_KILLS * kills):
                time.sleep(began + (count + 0.2) * _PERIOD - time.monotonic())
                victim = rng.choice(_starts(log)[-4:]).pid
                time.sleep(rng.random() / 20)
                moments.append(time.monotonic())
                os.kill(victim, signal.SIGKILL)
            time.sleep((ended := began + _KILLS * _PERIOD) - time.monotonic())
            log.with_suffix(".stop").touch()
        assert launcher.returncode == 0
        return [start for start in _starts(log) if began < start.time < ended], moments


def _delays(starts: list[_Start], death: float) -> tuple[float, float]:
    """Until all three survivors have begun a step, and until the replacement has."""
    known, later = {s.pid for s in starts if s.time < death}, [s for s in starts if s.time > death]
    survivors = [start for start in later if start.size == 3][2]
    return survivors.time - death, next(start for start in later if start.pid not in known).time - death


def elastic(options: Namespace) -> None:
    rows = []
    for name in _STATES:
        rounds = [max(nc.spawn(_overhead, 2, (name,))) for _ in range(min(options.rounds, 3))]
        copying, between = map(statistics.median, zip(*rounds))
        rows.append([name, copying, between, between - copying])
    table("`nc.elastic` on two ranks, in µs", ["State", "One copy", "Between two steps", "More"], rows)

    (calm, _), (stormy, deaths) = _run(kills=False), _run(kills=True)
    steps = [starts[-1].step - starts[0].step for starts in (calm, stormy)]
    going_on, replaced = ([1e3 * t for t in times] for times in zip(*(_delays(stormy, d) for d in deaths)))
    table(
        f"Four ranks, and a kill every {_PERIOD:g} s: {steps[1]} steps, and {steps[0]} undisturbed "
        f"({steps[1] / steps[0]:.1%})",
        ["From a death, in ms", "Median", "Longest"],
        [
            ["Until all survivors have begun a step", statistics.median(going_on), max(going_on)],
            ["Until the replacement has", statistics.median(replaced), max(replaced)],
        ],
    )
