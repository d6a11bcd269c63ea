"""What a trace costs a call, and the manual's picture of one."""

import functools
import itertools
import os
import statistics
import tempfile
import time
import timeit
from argparse import Namespace

import numpy as np

import numbacoll as nc
from numbacoll.tracing.events import EVENTS
from numbacoll.tracing.reading import Reader

from .report import table

_LOOP = 3 * EVENTS  # so that each batch has the same share of the writing
_LINE_BYTES = 120


def _allreduces(comm: nc.Communicator, x: np.ndarray) -> None:
    for _ in range(_LOOP):
        comm.allreduce(x, "max")


def _swaps(comm: nc.Communicator, x: np.ndarray) -> None:
    out, peer = np.empty_like(x), 1 - comm.rank
    for _ in range(_LOOP):
        comm.sendrecv(x, peer, out, peer)


_CASES = {"`allreduce`": _allreduces, "`sendrecv`": _swaps, "Compiled `allreduce`": _allreduces}


def _measure(plain: nc.Communicator, options: Namespace, name: str, folder: str) -> list[float]:
    """The last figure is for writing as many bytes to a file, with nothing else."""
    import numba

    loop = numba.njit(_CASES[name]) if name.startswith("Compiled") else _CASES[name]
    os.environ["NUMBACOLL_TRACE"], x = f"{folder}/calls.json", np.float64([plain.rank])
    with nc.init(job="traced", world_size=2) as traced, open(f"{folder}/bare", "ab", buffering=0) as bare:
        calls = [functools.partial(loop, comm, x) for comm in (plain, traced)]
        calls.append(functools.partial(bare.write, bytes(_LINE_BYTES * _LOOP)))
        times = []
        for _ in range(5 * options.rounds):
            times.append([plain.allreduce(timeit.timeit(call, number=1), "max") for call in calls])
    assert x == 1 or loop is _swaps
    off, on, writing = (1e6 * statistics.median(column) / _LOOP for column in zip(*times))
    return [off, on, on - off, writing]


def _straggle(comm: nc.Communicator) -> None:
    gradient = np.ones(1 << 19, np.float32)
    for _ in range(8):
        time.sleep(0.025 if comm.rank == 2 else 0.01)
        comm.allreduce(gradient, "avg")


def _draw(trace: str, picture: str) -> None:
    from matplotlib.figure import Figure

    os.environ["NUMBACOLL_TRACE"] = trace
    for _ in range(2):  # the first may compile
        nc.spawn(_straggle, 4)
    del os.environ["NUMBACOLL_TRACE"]
    calls = sorted((call for call in Reader().calls_in(trace) if call.number > 2), key=lambda c: c.number)
    start, figure = min(call.began for call in calls) - 5000, Figure(figsize=(7.2, 2.3), layout="constrained")
    axes = figure.subplots()
    for same in (list(group) for _, group in itertools.groupby(calls, lambda call: call.number)):
        last = max(call.began for call in same)
        for call in same:
            spans = (call.began, last, "#d9730d"), (last, call.began + call.length, "#0b5cad")
            bars = [
                axes.barh(call.place.rank, (end - begin) / 1e3, 0.6, (begin - start) / 1e3, color=colour)
                for begin, end, colour in spans
            ]
    axes.set(yticks=range(4), yticklabels=[f"rank {r}" for r in range(4)], xlabel="ms", xlim=0)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        bars, ["allreduce, waiting", "allreduce, moving"], loc="outside upper right", ncols=2, frameon=False
    )
    figure.savefig(picture, dpi=110)


def trace(options: Namespace) -> None:
    rows = []
    for name in _CASES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append([name, *nc.spawn(_measure, 2, (options, name, folder))[0]])
    table("Calls of 8 B on two ranks, in µs", ["Call", "No trace", "Traced", "More", "A bare write"], rows)
    if options.plot:
        with tempfile.TemporaryDirectory() as folder:
            _draw(f"{folder}/straggler.json", options.plot)
