"""Ranks as processes that a test can kill and stop, and still hear from the others."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle

from numbacoll_tracker import Tracker


class Ranks:
    def __init__(self, fn, size, *args, env=None, prefixes=None, ranks=None, **init_kwargs):
        self._stack = contextlib.ExitStack()
        env = env or self._stack.enter_context(Tracker()).worker_env()
        job = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        cloudpickle.dump((fn, args, {"timeout": 60, "world_size": size} | init_kwargs), job)
        job.flush()
        self.processes, self._replies = {}, {}
        for rank in range(size) if ranks is None else ranks:
            reply = self._replies[rank] = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            files = (job.fileno(), reply.fileno())
            self.processes[rank] = subprocess.Popen(
                [
                    *(prefixes[rank] if prefixes else []),
                    sys.executable,
                    "-m",
                    "numbacoll.launch.child",
                    *map(str, files),
                ],
                env=os.environ | env | {"NUMBACOLL_RANK": str(rank), "PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=files,
            )

    def result(self, rank):
        self.processes[rank].wait(120)
        reply = self._replies[rank]
        reply.seek(0)
        assert reply.read(1) == b"\1", f"rank {rank} ended with status {self.processes[rank].returncode}"
        outcome = cloudpickle.load(reply)
        assert outcome.error is None, f"rank {rank} raised\n{outcome.trace}"
        return outcome.value

    def results(self, *ranks):
        return [self.result(rank) for rank in ranks or self.processes]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()
        self._stack.close()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def command(*args, env=None, prefix=(), **options):
    """Run the `numbacoll` command to its end."""
    line = [*prefix, sys.executable, "-m", "numbacoll", *map(str, args)]
    return subprocess.run(
        line, env=os.environ | (env or {}), capture_output=True, text=True, timeout=200, **options
    )


def mpirun(size, *args):
    """Run a Python script under Open MPI."""
    launcher = [
        Path(sys.executable).with_name("mpirun"),
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        str(size),
    ]
    options = ["--mca", "btl", "self,sm", "--mca", "pml", "ob1"]
    return subprocess.run(
        [*launcher, *options, sys.executable, *args], capture_output=True, text=True, timeout=200
    )
