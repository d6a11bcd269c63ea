"""`Stage`: a scenario's hosts, tracker and processes, and the events that those report."""

import contextlib
import ctypes
import json
import mmap
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import namespaces

HANG_SECONDS = 90
_CLONE_NEWNET = 0x40000000


def holdings() -> set[str]:
    """Name this process's descriptors and threads."""
    found = {f"{thread.name} {thread.ident}" for thread in threading.enumerate()}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # that of the listing itself
            found.add(f"{name}: {os.readlink(f'/proc/self/fd/{name}')}")
    return found


class Stage:
    """Processes are numbered as they start. Events of `victims` do not count."""

    def __init__(self, hosts: int, stack: contextlib.ExitStack) -> None:
        self._stack, self.folder = stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.hosts = stack.enter_context(namespaces.Hosts(hosts)) if hosts > 1 else None
        self.tracker, self._env = self.hosts.tracker() if self.hosts else namespaces.start_tracker()
        stack.enter_context(self.tracker)
        stack.callback(self.tracker.kill)
        self._events = os.open(self.folder / "events", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        stack.callback(os.close, self._events)
        self.pids: list[int] = []
        self.homes: list[int] = []
        self.victims: set[int] = set()
        self.injected: list[str] = []
        self.progress = memoryview(mmap.mmap(-1, 8)).cast("q")  # all processes share it

    # In a process

    def tell(self, event: str, **fields: Any) -> None:
        os.write(self._events, f"{json.dumps({'rank': len(self.pids), 'event': event, **fields})}\n".encode())

    def is_finishing(self) -> bool:
        return (self.folder / "finish").exists()

    # Outside

    def fork(self, home: int, work: Callable[[], None]) -> int:
        if pid := os.fork():
            self._stack.callback(os.waitpid, pid, 0)
            self._stack.callback(os.kill, pid, signal.SIGKILL)
            self.pids.append(pid)
            self.homes.append(home)
            return len(self.pids) - 1
        try:
            if self.hosts:
                with open(f"/var/run/netns/{self.hosts.names[home]}") as namespace:
                    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            os.environ.update(self._env)
            work()
        except BaseException:
            (draft := self.folder / str(os.getpid())).write_text(traceback.format_exc())
            draft.rename(self.folder / f"crash{len(self.pids)}")
        finally:
            os._exit(0)

    def story(self) -> str:
        return (self.folder / "events").read_text()

    def events(self, kind: str, of_victims_too: bool = False) -> list[dict[str, Any]]:
        found = [event for event in map(json.loads, self.story().split("\n")[:-1]) if event["event"] == kind]
        return [event for event in found if of_victims_too or event["rank"] not in self.victims]

    @property
    def innocent(self) -> list[int]:
        return [number for number in range(len(self.pids)) if number not in self.victims]

    def wait(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            for crash in self.folder.glob("crash*"):
                raise AssertionError(f"process {crash.name[5:]} raised\n{crash.read_text()}")
            assert time.monotonic() < deadline, "hang"
            time.sleep(0.003)

    def has_ended(self, number: int) -> bool:
        return bool(os.waitid(os.P_PID, self.pids[number], os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def pause(self, number: int) -> None:
        os.kill(self.pids[number], signal.SIGSTOP)
        time.sleep(0.3)
        os.kill(self.pids[number], signal.SIGCONT)

    def stop(self, number: int, until: Callable[[], object]) -> None:
        """As an operator would, kill it once it has been named."""
        self.victims.add(number)
        os.kill(self.pids[number], signal.SIGSTOP)
        self.wait(until)
        self.kill(number)

    def kill(self, number: int) -> None:
        self.victims.add(number)
        os.kill(self.pids[number], signal.SIGKILL)

    def cut(self, home: int) -> None:
        assert self.hosts
        self.hosts.cut(home)
        self.victims |= {number for number, host in enumerate(self.homes) if host == home}

    def finish(self) -> None:
        (self.folder / "finish").touch()
        self.wait(lambda: len(self.events("end")) == len(self.innocent))
        for event in self.events("end"):
            assert not event["leaked"], f"process {event['rank']} leaked {event['leaked']}"
