"""Processes that join by themselves, at any time, and write what they find to a file."""

import contextlib
import os
import subprocess
import sys

import cloudpickle

from numbacoll_tracker.client import Client
from ranks import wait_until

_PROGRAM = """
import pathlib, sys, cloudpickle
path = pathlib.Path(sys.argv[1])
fn, args = cloudpickle.loads(path.read_bytes())
try:
    result = fn(*args)
except Exception as error:
    result = error
path.with_suffix(".result").write_bytes(cloudpickle.dumps(result))
"""


class Workers:
    def __init__(self, folder, env):
        self.folder, self.env, self.processes = folder, env, []

    def start(self, fn, *args, prefix=(), env=None):
        """It gives the worker's number."""
        path = self.folder / f"worker{len(self.processes)}"
        path.write_bytes(cloudpickle.dumps((fn, args)))
        env = os.environ | self.env | {"PYTHONPATH": os.pathsep.join(sys.path)} | (env or {})
        self.processes.append(subprocess.Popen([*prefix, sys.executable, "-c", _PROGRAM, path], env=env))
        return len(self.processes) - 1

    def start_world(self, size, fn, *args, prefixes=None):
        for rank in range(size):
            env = {"NUMBACOLL_RANK": str(rank), "NUMBACOLL_WORLD_SIZE": str(size)}
            self.start(fn, *args, env=env, prefix=prefixes[rank] if prefixes else ())

    def result(self, number):
        """Or the exception that it raised."""
        assert self.processes[number].wait(120) == 0
        return cloudpickle.loads((self.folder / f"worker{number}.result").read_bytes())

    def results(self, *numbers):
        return [self.result(number) for number in numbers]

    def jobs(self):
        with contextlib.closing(
            Client(self.env["NUMBACOLL_TRACKER"], self.env["NUMBACOLL_TOKEN"], 5)
        ) as client:
            return client.status()

    def await_running(self, newcomers=0):
        wait_until(lambda: [len(job.get("newcomers", "forming")) for job in self.jobs()] == [newcomers])

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
