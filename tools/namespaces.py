"""Test hosts: network namespaces joined by veth pairs and a bridge. They touch no real interface."""

import os
import secrets
import shutil
import subprocess
import sys


def _ip(*args: str) -> None:
    subprocess.run(["ip", *args], check=True, capture_output=True)


def unavailable() -> str | None:
    """Why namespaces cannot be made here, if they cannot."""
    if not shutil.which("ip"):
        return "iproute2's ip is not installed"
    try:
        with Hosts(1):
            return None
    except subprocess.CalledProcessError as error:
        return f"network namespaces are not permitted: {error.stderr.decode().strip()}"


class Hosts:
    """Host `i` has the address 10.77.0.(i+1) on eth0. The switch, which has the bridge, is 10.77.0.254."""

    SWITCH = "10.77.0.254"

    def __init__(self, count: int) -> None:
        stem = f"nc{os.getpid()}-{secrets.token_hex(3)}"
        self.switch, self.names = f"{stem}-switch", [f"{stem}-{i}" for i in range(count)]
        self._trackers: list[subprocess.Popen[str]] = []

    def __enter__(self) -> "Hosts":
        try:
            for name in (self.switch, *self.names):
                _ip("netns", "add", name)
                _ip("-n", name, "link", "set", "lo", "up")
            _ip("-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge")
            _ip("-n", self.switch, "addr", "add", f"{self.SWITCH}/24", "dev", "bridge0")
            for i, name in enumerate(self.names):
                _ip(
                    "-n",
                    self.switch,
                    "link",
                    "add",
                    f"port{i}",
                    "type",
                    "veth",
                    "peer",
                    "eth0",
                    "netns",
                    name,
                )
                _ip("-n", self.switch, "link", "set", f"port{i}", "master", "bridge0", "up")
                _ip("-n", name, "addr", "add", f"{self.address(i)}/24", "dev", "eth0")
                _ip("-n", name, "link", "set", "eth0", "up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self._trackers:
            with tracker:
                tracker.kill()
        for name in (self.switch, *self.names):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    @staticmethod
    def address(host: int) -> str:
        return f"10.77.0.{host + 1}"

    def prefix(self, host: int | None) -> list[str]:
        """What runs a command on a host, or with None on the switch."""
        return ["ip", "netns", "exec", self.switch if host is None else self.names[host]]

    def cut(self, host: int, restore: bool = False) -> None:
        """Drop the host's packets silently: its own link stays up."""
        _ip(
            "-n",
            self.switch,
            "link",
            "set",
            f"port{host}",
            *(["master", "bridge0"] if restore else ["nomaster"]),
        )

    def tracker(self, *options: str, host: int | None = None) -> tuple[subprocess.Popen[str], dict[str, str]]:
        process, env = start_tracker(*(options or ("--host", self.SWITCH)), prefix=self.prefix(host))
        self._trackers.append(process)
        return process, env


def start_tracker(
    *options: str, prefix: list[str] | None = None, log: int | None = subprocess.DEVNULL
) -> tuple[subprocess.Popen[str], dict[str, str]]:
    """The daemon, and the environment that its workers need."""
    env = {"NUMBACOLL_TOKEN": secrets.token_hex(16)}
    command = [*(prefix or []), sys.executable, "-m", "numbacoll_tracker", *options]
    process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, stderr=log, text=True)
    assert process.stdout
    return process, env | {
        "NUMBACOLL_TRACKER": process.stdout.readline().removeprefix("listening on ").strip()
    }
