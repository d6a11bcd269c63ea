"""What encryption costs between two hosts, which are network namespaces."""

import json
import os
import statistics
import subprocess
import sys
from argparse import Namespace

import numpy as np

import namespaces
import numbacoll as nc

from .report import size_name, table
from .speed import alternating

_LINKS = {
    "Unlimited": (None, [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20]),
    "1 Gbit/s": ("1gbit", [1 << 20, 16 << 20]),
}


def _rank(options: Namespace, sizes: list[int]) -> None:
    """Print for each size the microseconds of a plain allreduce and of an encrypted one, which take turns."""
    with nc.init(job="plain", encrypt=False) as plain, nc.init(job="encrypted") as encrypted:
        figures = []
        for size in sizes:
            x = np.zeros(size // 4, np.float32)
            calls = [lambda comm=comm, x=x: comm.allreduce(x) for comm in (plain, encrypted)]
            rounds = [alternating(plain, options, *calls) for _ in range(options.rounds)]
            figures.append(list(map(statistics.median, zip(*rounds))))
            for call in calls:
                x.fill(plain.rank + 1)
                assert (call() == 3).all()
        print(json.dumps(figures))


def _measure(options: Namespace, rate: str | None, sizes: list[int]) -> list[list[float]]:
    with namespaces.Hosts(2) as hosts:
        env, ranks = os.environ | hosts.tracker()[1] | {"NUMBACOLL_WORLD_SIZE": "2"}, []
        line = [sys.executable, "-m", __name__, json.dumps([vars(options), sizes])]
        for host in range(2):
            if rate:
                limit = f"tc qdisc add dev eth0 root tbf rate {rate} burst 128kb latency 20ms"
                subprocess.run([*hosts.prefix(host), *limit.split()], check=True)
            ranks.append(subprocess.Popen([*hosts.prefix(host), *line], env=env, stdout=subprocess.PIPE))
        first, _ = (json.loads(rank.communicate()[0]) for rank in ranks)
        return first


def encryption(options: Namespace) -> None:
    if reason := namespaces.unavailable():
        return print(f"No hosts: {reason}")
    rows = [
        [name, size_name(size), plain, encrypted, encrypted - plain, f"{plain / encrypted:.0%}"]
        for name, (rate, sizes) in _LINKS.items()
        for size, (plain, encrypted) in zip(sizes, _measure(options, rate, sizes))
    ]
    heading = ["Link", "Size", "Plain", "Encrypted", "More", "Share of the plain rate"]
    return table("Allreduce between two hosts, in µs", heading, rows)


if __name__ == "__main__":
    settings, lengths = json.loads(sys.argv[1])
    _rank(Namespace(**settings), lengths)
