"""Test hosts whose links have a rate, a delay and losses: network namespaces around a router of their own.

It needs root and iproute2; for a delay, Debian's vde-switch and vde-wirefilter; and for losses, nftables.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import namespaces

SUBNET, ROUTER = "10.77.0.0/24", "10.77.0.254"
_QUEUE_SECONDS = 0.1  # what a link buffers before it drops


class Links(NamedTuple):
    """Rates are in Mbit/s each way, or 0 for no limit."""

    hosts: int
    rate: float = 20
    delay: float = 20  # in ms, one way: between the sites if there are two, and otherwise between any hosts
    site_rate: float = 0  # of one link that parts the hosts into two sites; 0 for one site
    loss: int = 0  # the percentage of packets
    has_open_windows: bool = False  # TCP has no slow start, and large buffers

    def site_of(self, host: int) -> int:
        return 2 * host // self.hosts if self.site_rate else host

    def unavailable(self) -> str | None:
        """Say why such links cannot be made here, if they cannot."""
        tools = ["tc", *["vde_switch", "wirefilter"] * bool(self.delay), *["nft"] * bool(self.loss)]
        missing = [tool for tool in tools if not shutil.which(tool)]
        return f"not installed: {', '.join(missing)}" if missing else namespaces.unavailable()


def stop(process: subprocess.Popen[Any]) -> None:
    """Stop a process that `start` has made, with its children."""
    with contextlib.suppress(ProcessLookupError), process:
        os.killpg(process.pid, signal.SIGKILL)


class ShapedHosts:
    """Each host has a link to the router. What leaves a site goes through that site's delay line."""

    address = staticmethod(namespaces.Hosts.address)

    def __init__(self, links: Links) -> None:
        self.links, self.stem = links, f"nc{os.getpid()}-{secrets.token_hex(3)}"

    def __enter__(self) -> "ShapedHosts":
        links = self.links
        with contextlib.ExitStack() as self._undo:
            self.folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory()))
            for host in (None, *range(links.hosts)):
                subprocess.run(["ip", "netns", "add", self._name(host)], check=True)
                self._undo.callback(self._remove, self._name(host))
                self._run(host, "ip link set lo up", "sysctl -qew net.ipv6.conf.default.disable_ipv6=1")
            self._run(
                None,
                f"ip addr add {ROUTER}/32 dev lo",
                "sysctl -qw net.ipv4.ip_forward=1 net.unix.max_dgram_qlen=10000",
                "sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0",
            )
            for host in range(links.hosts):
                self._plug_in(host)
            for site in set(map(links.site_of, range(links.hosts))) if links.delay or links.site_rate else ():
                self._lay_line(site)
            if links.loss:
                self._run(
                    None,
                    "nft 'add table ip t; add chain ip t c { type filter hook forward priority 0; }'",
                    f"nft 'add rule ip t c oifname port* numgen random mod 100 < {links.loss} drop'",
                )
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @staticmethod
    def _remove(name: str) -> None:
        """Remove a namespace, and stop what runs in it, all of which was started from here."""
        for pid in subprocess.run(["ip", "netns", "pids", name], capture_output=True).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        subprocess.run(["ip", "netns", "delete", name])

    def _name(self, host: int | None) -> str:
        return f"{self.stem}-{'router' if host is None else host}"

    def prefix(self, host: int | None) -> list[str]:
        """Give what runs a command on a host, or with None on the router."""
        return ["ip", "netns", "exec", self._name(host)]

    def _run(self, host: int | None, *lines: str) -> None:
        subprocess.run([*self.prefix(host), "sh", "-ec", "\n".join(lines)], check=True)

    def start(self, host: int | None, command: list[Any], **options: Any) -> subprocess.Popen[Any]:
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True} | options
        process = subprocess.Popen([*self.prefix(host), *map(str, command)], **options)
        self._undo.callback(lambda: process.poll() is None and stop(process))
        return process

    def tracker(self) -> dict[str, str]:
        """Start a tracker on the first host, and give the environment that its workers need."""
        process, env = namespaces.start_tracker("--host", self.address(0), prefix=self.prefix(0))
        self._undo.enter_context(process)
        self._undo.callback(process.kill)
        return env

    def _shape(self, device: str, rate: float) -> str:
        queue = int(rate * 125_000 * max(_QUEUE_SECONDS, self.links.delay / 500))
        burst = max(4000, int(rate * 250))  # 2 ms, so that a late timer costs no bandwidth
        return (
            f"tc qdisc add dev {device} root tbf rate {rate}mbit burst {burst} limit {queue}" if rate else ":"
        )

    def _plug_in(self, host: int) -> None:
        port, address, links = f"port{host}", self.address(host), self.links
        tcp = "congctl cubic" + " initcwnd 8000 initrwnd 8000" * links.has_open_windows  # the usual default
        buffers = " ".join(f"net.ipv4.tcp_{way}mem='4096 16777216 33554432'" for way in "rw")
        self._run(
            None,
            f"ip link add {port} up type veth peer eth0 netns {self._name(host)}",
            f"ip route add {address} dev {port} src {ROUTER}",
            self._shape(port, links.rate),
        )
        self._run(
            host,
            f"ip addr add {address}/24 dev eth0 noprefixroute",
            "ip link set eth0 up",
            f"ip route add {SUBNET} via {ROUTER} dev eth0 onlink {tcp}",
            f"sysctl -qw {buffers}" if links.has_open_windows else ":",
            "sysctl -qw net.ipv4.tcp_no_metrics_save=1",  # or one library would learn from another
            self._shape("eth0", links.rate),
        )

    def _lay_line(self, site: int) -> None:
        near, far, hub, table = f"near{site}", f"far{site}", self.folder / f"hub{site}", 1000 + site
        links, mac = self.links, f"02:00:00:00:01:{site:02x}"
        hosts = [host for host in range(links.hosts) if links.site_of(host) == site]
        taps = [f"ip tuntap add {tap} mode tap" for tap in (near, far)]
        self._run(
            None,
            *(taps if links.delay else [f"ip link add {near} type veth peer {far}"]),
            f"ip link set {near} txqueuelen 20000 up",
            f"ip link set {far} address {mac} up",
            f"ip neigh add 10.77.1.1 lladdr {mac} dev {near}",
            f"ip route add {SUBNET} via 10.77.1.1 dev {near} onlink table {table}",
            *(
                f"ip rule add pref 1 iif port{a} to {self.address(b)} table main"
                for a in hosts
                for b in hosts
            ),
            *(f"ip rule add pref 2 iif port{host} table {table}" for host in hosts),
            self._shape(near, links.site_rate),
        )
        if links.delay:
            self._run(None, f"vde_switch --daemon --hub --tap {near} --sock {hub} </dev/null >/dev/null 2>&1")
            delayer = ["wirefilter", "-v", f"{hub}:tap://{far}", "-d", links.delay]
            self.start(
                None, delayer, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
