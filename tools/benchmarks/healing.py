"""What `nc.elastic` and its checkpoints cost a step, and how much a job loses to deaths."""

import collections
import itertools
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
_SAVED_ROWS = 1 << 17  # of 4 KiB

_START = """
import os, sys, time, numpy as np, numbacoll as nc
log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)

def timed(work, seconds):
    def step(comm, state):
        began = time.monotonic()
        os.write(log, f"{began} {os.getpid()} {comm.world_size} {state['steps']}\\n".encode())
        work(comm, state)
        state["steps"] += 1
        time.sleep(max(0, began + seconds - time.monotonic()))
        return os.path.exists(sys.argv[1] + ".stop")

    return step
"""
_SHARED_JOB = """
gradient = np.empty(4 << 20, np.float32)

def work(comm, state):
    gradient.fill(1)
    comm.allreduce_scaled_add(state["weights"], gradient, op="max")

state = nc.elastic(timed(work, 0.05), {"weights": np.zeros(4 << 20, np.float32), "steps": 0})
assert (state["weights"] == state["steps"]).all()
"""
_SHARDED_JOB = """
COUNT = 4096  # of a rank's rows. Each has its own number, to which every step adds one.

def work(comm, state):
    state["rows"] += 1
    ends = np.concatenate(comm.allgatherv(state["rows"][:, ::1023].copy()))
    assert (ends == np.arange(4 * COUNT)[:, None] + state["steps"] + 1).all()

numbers = int(os.environ["NUMBACOLL_RANK"]) * COUNT + np.arange(COUNT, dtype=np.float32)
nc.elastic(timed(work, 0.2), {"rows": numbers[:, None].repeat(1024, 1), "steps": 0}, sharded=["rows"])
"""
_JOBS = {
    "16 MiB of shared weights, steps of 50 ms": _SHARED_JOB,
    "16 MiB of sharded rows each, steps of 200 ms": _SHARDED_JOB,
}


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


def _sharded_overhead(comm: nc.Communicator) -> list[float]:
    """In µs: one copy of a rank's rows; one exchange of them; and the time between two steps."""
    twin, copying, sending, between, ended = np.ones((4096, 1024), np.float32), [], [], [], [0.0]

    def step(comm: nc.Communicator, state: dict[str, Any]) -> bool:
        between.append(time.perf_counter() - ended[0])
        for times, action in (
            (copying, lambda: np.copyto(twin, state["rows"])),
            (sending, lambda: comm.sendrecv(state["rows"], 1 - comm.rank, twin, 1 - comm.rank)),
        ):
            comm.barrier()
            began = time.perf_counter()
            action()
            times.append(time.perf_counter() - began)
        state["steps"] += 1
        comm.barrier()
        ended[0] = time.perf_counter()
        return state["steps"] == _STEPS

    nc.elastic(step, {"rows": twin + 1, "steps": 0}, sharded=["rows"], job="steps", world_size=2)
    return [1e6 * statistics.median(times) for times in (copying, sending, between)]


def _hold_up(comm: nc.Communicator, folder: str) -> list[float]:
    """In ms: one copy of the state; the time between two steps; and what a checkpoint adds to those.

    The last is given for the median checkpoint and for the worst.
    """
    twin, copying, ended = np.ones(16 << 20, np.float32), [], [0.0]
    written, between = set[Path](), collections.defaultdict[int, list[float]](list)

    def step(comm: nc.Communicator, state: dict[str, Any]) -> bool:
        if ended[0]:
            between[len(written)].append(time.perf_counter() - ended[0])
        state["weights"] += 1
        began = time.perf_counter()
        np.copyto(twin, state["weights"])
        copying.append(time.perf_counter() - began)
        written.update(Path(folder).glob("step-*"))
        time.sleep(0.05)
        ended[0] = time.perf_counter()
        return len(written) == 15

    state = nc.elastic(step, {"weights": twin + 1}, checkpoint=folder, checkpoint_every=1, world_size=1)
    assert np.array_equal(nc.load_checkpoint(folder)["weights"], state["weights"])
    usual = statistics.median(itertools.chain(*between.values()))
    added = [sum(times) - usual * len(times) for times in between.values()]
    return [1e3 * t for t in (statistics.median(copying), usual, statistics.median(added), max(added))]


def _peak_of_loading(comm: nc.Communicator, folder: str, rows: int) -> float:
    """Give in MiB how far this rank's resident memory has risen in a job that starts with so many rows."""

    def resident(field: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) / 1024

    state, before = {"rows": np.ones((rows, 1024), np.float32)}, resident("VmRSS:")
    nc.elastic(
        lambda *_: True, state, sharded=["rows"], checkpoint=folder, job="rows", world_size=comm.world_size
    )
    assert len(state["rows"]) == _SAVED_ROWS // comm.world_size and state["rows"].min() == 1
    return resident("VmHWM:") - before


def _checkpoints() -> None:
    with tempfile.TemporaryDirectory() as folder:
        heading = ["State", "One copy", "Between two steps", "A checkpoint adds", "At most"]
        table("Writing, in ms", heading, [["64 MiB in one array", *nc.spawn(_hold_up, 1, (folder,))[0]]])
    with tempfile.TemporaryDirectory() as folder:
        nc.spawn(_peak_of_loading, 2, (folder, _SAVED_ROWS // 2))
        whole = _SAVED_ROWS // 256
        rows = [[n, whole // n, max(nc.spawn(_peak_of_loading, n, (folder, 0)))] for n in (4, 8, 16)]
        table(f"Loading {whole} MiB of sharded rows, in MiB", ["Ranks", "A rank's part", "Its peak"], rows)


class _Start(NamedTuple):
    """Of a step, on one rank."""

    time: float
    pid: int
    size: int
    step: int


def _starts(log: Path) -> list[_Start]:
    lines = map(str.split, log.read_text().split("\n")[:-1])
    return sorted(_Start(float(moment), *map(int, rest)) for moment, *rest in lines)


def _run(job: str, kills: bool) -> tuple[list[_Start], list[float]]:
    """The steps that began in its time, and the moments of the kills."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        (script := Path(folder, "job.py")).write_text(_START + job)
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

    heading = ["State", "One copy", "One transfer", "Between two steps"]
    table("Sharded rows, in µs", heading, [["16 MiB for each rank", *max(nc.spawn(_sharded_overhead, 2))]])
    _checkpoints()

    outcomes = []
    for name, job in _JOBS.items():
        (calm, _), (stormy, deaths) = _run(job, kills=False), _run(job, kills=True)
        undisturbed, done = (starts[-1].step - starts[0].step for starts in (calm, stormy))
        delays = zip(*(_delays(stormy, death) for death in deaths))
        texts = [f"{1e3 * statistics.median(times):.0f} ({1e3 * max(times):.0f})" for times in delays]
        outcomes.append([name, done, undisturbed, f"{done / undisturbed:.1%}", *texts])
    table(
        f"Four ranks, and a kill every {_PERIOD:g} s; the median and the longest time from a death, in ms",
        ["Job", "Steps", "Undisturbed", "Share", "The survivors go on", "The replacement does"],
        outcomes,
    )
