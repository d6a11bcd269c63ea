"""Collectives between hosts whose links have a rate and a delay, beside Gloo, Open MPI and the links' limit.

All ranks start a call at one moment of the machine's clock, and its time runs until the last has returned.
A figure is the best of a few calls, which follow one that opens the connections. Every result is checked.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from shaping import SUBNET, Links, ShapedHosts, stop

from .hosts_rank import LIBRARIES
from .report import size_name, table

_CALLS = ("allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall")
_PAYLOAD_SHARE = 1448 / 1514  # of a full Ethernet frame
_LEAD_SECONDS = 0.03  # for every rank to hear when to start
_PATIENCE_SECONDS = 300
_REPEATS = 2

Case = tuple[str, int]  # a call, and the bytes of a rank's largest array
_JOIN: Case = ("join", 0)


class _Figure(NamedTuple):
    seconds: float
    bytes: int = 0  # that the busiest host has sent, with all headers


def _limit(links: Links, name: str, size: int) -> float:
    """Give the seconds of the bytes that must cross the tightest link, and one delay."""

    def crossing(inside: int) -> float:
        if name in ("allgather", "reduce_scatter"):
            return size * max(inside, links.hosts - inside) / links.hosts
        return size * inside * (links.hosts - inside) / links.hosts if name == "alltoall" else size

    # Whoever sends them, each element of an allreduce makes 2(H - 1) hops.
    for_a_host = 2 * (links.hosts - 1) * size / links.hosts if name == "allreduce" else crossing(1)
    loads = (for_a_host, links.rate), (crossing(links.hosts // 2), links.site_rate)
    return max(load / (rate * 125_000 * _PAYLOAD_SHARE) for load, rate in loads if rate) + links.delay / 1000


def _sent(pid: int) -> int:
    line = next(line for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines() if "eth0:" in line)
    return int(line.partition(":")[2].split()[8])


class _Job:
    """One library's ranks, one on each host."""

    def __init__(self, hosts: ShapedHosts, library: str) -> None:
        self._hosts, self._library, self._size = hosts, library, hosts.links.hosts
        self._processes: list[subprocess.Popen[Any]] = []
        self._ranks: list[Connection] = []

    def launch(self) -> None:
        path = str(self._hosts.folder / f"{self._library}.socket")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen(self._size)
            listener.settimeout(_PATIENCE_SECONDS)
            self._start(path)
            self._ranks = [Connection(listener.accept()[0].detach()) for _ in range(self._size)]
        self._pids = self._hear()

    def _start(self, path: str) -> None:
        hosts, command = (
            self._hosts,
            [sys.executable, "-Wignore", "-m", f"{__name__}_rank", self._library, path],
        )
        env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}
        if self._library == "Open MPI":
            self._processes = [hosts.start(0, [*self._mpirun(), *command, self._size], env=env)]
            return
        if self._library == "numbacoll":
            env |= hosts.tracker()
            env["TRACKER"] = env.pop("NUMBACOLL_TRACKER")
        env["TORCH_CPP_LOG_LEVEL"] = "ERROR"
        self._processes = [
            hosts.start(rank, [*command, self._size, rank], env=env, stdout=subprocess.DEVNULL)
            for rank in range(self._size)
        ]

    def _mpirun(self) -> list[Any]:
        """Give its command, whose "ssh" enters a host's namespace under a host name of its own."""
        folder, stem = self._hosts.folder, self._hosts.stem
        (folder / "hosts").write_text("".join(f"{self._hosts.address(host)}\n" for host in range(self._size)))
        (folder / "enter").write_text(
            "#!/bin/sh\nhost=$((${1##*.} - 1)); shift\n"
            f'exec ip netns exec {stem}-$host unshare -u sh -c "hostname host$host; $*"\n'
        )
        (folder / "enter").chmod(0o755)
        options = f"""--allow-run-as-root --bind-to none --map-by seq -n {self._size} -x PYTHONPATH
            --prtemca plm_ssh_no_tree_spawn 1 --mca pml ob1 --mca btl self,tcp
            --mca btl_tcp_if_include {SUBNET} --mca mpi_yield_when_idle 1"""
        files = "--hostfile", folder / "hosts", "--prtemca", "plm_ssh_agent", folder / "enter"
        return [Path(sys.executable).with_name("mpirun"), *options.split(), *files]

    def close(self) -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._tell(None)
            for process in self._processes:
                process.wait(5)
        for process in self._processes:
            stop(process)

    def _tell(self, order: Any) -> None:
        for rank in self._ranks:
            rank.send(order)

    def _hear(self) -> list[Any]:
        if not all(rank.poll(_PATIENCE_SECONDS) for rank in self._ranks):
            raise TimeoutError(f"{self._library} gave no answer")
        return [rank.recv() for rank in self._ranks]

    def cue(self) -> float:
        """Give the seconds until the last rank is done."""
        self._hear()
        self._tell(start := time.monotonic() + _LEAD_SECONDS)
        return max(self._hear()) - start

    def _call(self, name: str, count: int) -> _Figure:
        before = list(map(_sent, self._pids))
        self._tell((name, count))
        figure = _Figure(self.cue(), max(_sent(pid) - sent for pid, sent in zip(self._pids, before)))
        self._tell("check")
        assert all(self._hear()), f"{self._library} gave a wrong {name}"
        return figure

    def measure(self, name: str, size: int) -> _Figure:
        count = max(size // 4 // self._size, 1) * self._size * (name != "barrier")
        return min([self._call(name, count) for _ in range(1 + _REPEATS)][1:])


def _measure(links: Links, cases: Sequence[Case], ours: Sequence[Case] = ()) -> dict[Case, list[_Figure]]:
    """Give the libraries' figures for each case and for joining, and for `ours` only numbacoll's."""
    if reason := links.unavailable():
        sys.exit(f"No hosts: {reason}")
    figures: dict[Case, list[_Figure]] = {case: [] for case in (_JOIN, *cases, *ours)}
    with ShapedHosts(links) as hosts:
        for library in LIBRARIES:
            with contextlib.closing(_Job(hosts, library)) as job:
                job.launch()
                figures[_JOIN].append(_Figure(job.cue()))
                for case in (*cases, *(ours if library == "numbacoll" else ())):
                    figures[case].append(job.measure(*case))
    return figures


def _over(figures: list[_Figure], seconds: float, digits: int = 2) -> str:
    return " / ".join(f"{figure.seconds / seconds:.{digits}f}" for figure in figures)


def hosts(options: Namespace) -> None:
    layouts = {f"{count} hosts": Links(count) for count in (2, 4, 8)}
    layouts |= {"Two sites of 4 hosts": Links(8, 200, site_rate=20)}
    rows = []
    for name, links in layouts.items():
        figures = _measure(links, cases := [(call, 1 << 20) for call in _CALLS])
        rows.append([name, *(_over(figures[case], _limit(links, *case)) for case in cases)])
    table(f"1 MiB between hosts: time over the limit, as {' / '.join(LIBRARIES)}", ["Layout", *_CALLS], rows)
    rows = []
    for name, links, size in [
        ("50 Mbit/s, a round trip of 1 s, open windows", Links(2, 50, 500, has_open_windows=True), 8 << 20),
        ("20 Mbit/s, 1% of packets lost", Links(2, loss=1), 1 << 20),
    ]:
        figures = _measure(links, [case := ("allreduce", size)])
        rows.append([name, size_name(size), _over(figures[case], _limit(links, *case))])
    table("Allreduce on two hosts: the same", ["Link", "Size", "Time over the limit"], rows)


def trips(options: Namespace) -> None:
    small: list[Case] = [("barrier", 0), ("allreduce", 128), ("alltoall", 128)]
    medium = [(call, size << 10) for call in ("allreduce", "reduce_scatter") for size in (17, 64)]
    rows = []
    for links, cases in (Links(8, 0), []), (Links(8, 0, 100), small + medium), (Links(32, 0, 200), small):
        for (name, size), figures in _measure(links, cases).items():
            call = f"{name} of {size_name(size)}" if size else name
            rows.append([call, links.hosts, f"{links.delay} ms", _over(figures, links.delay / 1000, 1)])
    table(
        f"Time over the one-way delay, as {' / '.join(LIBRARIES)}", ["Call", "Hosts", "Delay", "Trips"], rows
    )


def compression(options: Namespace) -> None:
    rows, size = [], 16 << 20
    for count in (2, 4):
        figures = _measure(
            Links(count, 100), [("allreduce", size)], [(f"{bits} bits", size) for bits in (8, 4)]
        )
        plain, *peers = figures["allreduce", size]
        for bits in (8, 4):
            (own,) = figures[f"{bits} bits", size]
            faster = (other.seconds / own.seconds for other in (plain, *peers))
            rows.append([count, bits, own.seconds * 1000, plain.bytes / own.bytes, *faster])
    heading = ["Hosts", "Bits", "ms", "Fewer bytes", *(f"Faster than {library}" for library in LIBRARIES)]
    table("A compressed allreduce of 16 MiB at 100 Mbit/s, beside plain ones", heading, rows)
