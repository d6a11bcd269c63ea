"""The benchmarks of calls. Each takes the command's options."""

import statistics
from argparse import Namespace
from typing import Any

import numpy as np

import numbacoll as nc
from numbacoll.bench import collectives as shipped
from numbacoll.bench import math as shipped_math
from numbacoll.bench.collectives import Case
from numbacoll.bench.timing import seconds_per_call
from numbacoll.kernels.cpu import cores

from .peers import compare, turns
from .report import plot, size_name, table

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
PLAIN = [Case("allreduce", size) for size in SIZES]


def _beside(title: str, ours: str, others: dict[str, str], figures: Any) -> None:
    heading = ["Size", "numbacoll", *(text for name in others.values() for text in (name, "ratio"))]
    rows = (
        [
            size_name(c.size),
            figures[ours, c],
            *(v for p in others for v in (figures[p, c], figures[p, c] / figures[ours, c])),
        ]
        for c in PLAIN
    )
    table(f"{title}, in µs; a ratio is the peer's time over ours", heading, rows)


def allreduce(options: Namespace) -> None:
    variants = [{"shared": True}, {"dtype": "float16"}, {"dtype": "bfloat16"}]
    shared = [case._replace(shared=True) for case in PLAIN]
    others = {"mpi": "Open MPI", "gloo": "Gloo", "xgboost": "XGBoost"}
    jobs = [turns(PLAIN, "numbacoll", "mpi"), turns(PLAIN, "gloo"), turns(PLAIN, "xgboost")]
    figures = compare(jobs, 2, options.rounds, options.seconds)
    own = [case._replace(**variant) for case in PLAIN for variant in ({}, *variants)]
    ours = compare([turns(own, "numbacoll")], 2, options.rounds, options.seconds)
    _beside("Allreduce on two ranks", "numbacoll", others, figures)
    rows = (
        [
            size_name(c.size),
            *(ours["numbacoll", c._replace(**v)] / ours["numbacoll", c] for v in variants),
        ]
        for c in PLAIN
    )
    table(
        "Time over that of ordinary float32 arrays of the same bytes",
        ["Size", "`empty()`", "float16", "bfloat16"],
        rows,
    )
    if options.plot:
        figures = ours | figures
        series = {"numbacoll": ("numbacoll", PLAIN), "numbacoll, shared arrays": ("numbacoll", shared)}
        series |= {label: (name, PLAIN) for name, label in others.items()}
        plot(
            options.plot,
            SIZES,
            {label: [figures[name, c] for c in cases] for label, (name, cases) in series.items()},
        )


def tcp(options: Namespace) -> None:
    others = {"mpi-tcp": "Open MPI", "gloo": "Gloo"}
    figures = compare(
        [turns(PLAIN, "numbacoll-tcp", "mpi-tcp"), turns(PLAIN, "gloo")], 2, options.rounds, options.seconds
    )
    _beside("Allreduce on two ranks over loopback TCP", "numbacoll-tcp", others, figures)


def crowded(options: Namespace) -> None:
    ranks = 4 * cores.available()
    figures = compare(
        [turns(PLAIN, "numbacoll"), turns(PLAIN, "gloo")], ranks, min(options.rounds, 3), options.seconds
    )
    _beside(
        f"Allreduce on {ranks} ranks and {cores.available()} cores", "numbacoll", {"gloo": "Gloo"}, figures
    )


def collectives(options: Namespace) -> None:
    calls = [call for call in options.calls or shipped.CALLS if call != "allreduce_scaled_add"]
    large = [Case(call, size) for call in calls for size in SIZES[2:]]
    small = [Case(call, size) for size in SIZES[:2] for call in dict.fromkeys(shipped.CALLS)]
    figures = compare(
        [turns(small, "numbacoll") + turns(large, "numbacoll", "mpi")], 2, options.rounds, options.seconds / 2
    )
    rows = (
        [
            f"`{call}`",
            *(
                f"{figures['mpi', c] / figures['numbacoll', c]:.2f} ({figures['numbacoll', c]:,.0f})"
                for c in large
                if c.call == call
            ),
        ]
        for call in calls
    )
    table(
        "Open MPI's time over ours (and ours in µs), on two ranks", ["Call", *map(size_name, SIZES[2:])], rows
    )
    rows = (
        [
            f"`{call}`",
            *(
                figures["numbacoll", Case(call, s)] / figures["numbacoll", Case("allreduce", s)]
                for s in SIZES[:2]
            ),
        ]
        for call in shipped.CALLS[1:]
    )
    table("Time over that of our allreduce", ["Call", *map(size_name, SIZES[:2])], rows)


def _alternating(comm: nc.Communicator, options: Namespace, *calls: Any) -> list[float]:
    def once(call: Any) -> float:
        return 1e6 * seconds_per_call(call, options.seconds, lambda t: comm.allreduce(t, "max"))

    return [
        statistics.median(times)
        for times in zip(*([once(call) for call in calls] for _ in range(options.rounds)))
    ]


def _fused(comm: nc.Communicator, options: Namespace) -> list[float]:
    x, y = np.zeros(32 << 20, np.float32), np.ones(32 << 20, np.float32)
    spent = y.copy()
    times = _alternating(
        comm,
        options,
        lambda: nc.scaled_add(x, comm.allreduce(spent), b=0.5),
        lambda: comm.allreduce_scaled_add(x, y, b=0.5),
    )
    x[:] = 1
    assert (comm.allreduce_scaled_add(x, y, b=0.5) == 2).all()
    return times


def _program(comm: nc.Communicator, options: Namespace) -> list[float]:
    arrays = [np.zeros(256, np.float32) for _ in range(100)]

    def calls() -> None:
        for x in arrays:
            comm.allreduce(x)

    with comm.record() as program:
        calls()
    times = _alternating(comm, options, calls, program.run)
    for i, x in enumerate(arrays):
        x[:] = i
    program.run()
    assert all((x == 2 * i).all() for i, x in enumerate(arrays))
    return times


def fusion(options: Namespace) -> None:
    cases = {
        "`allreduce_scaled_add` on 128 MiB": (_fused, "auto"),
        "A program of 100 allreduces of 1 KiB, in a host": (_program, "auto"),
        "The same over TCP": (_program, "tcp"),
    }
    times = {name: nc.spawn(fn, 2, (options,), backend=backend)[0] for name, (fn, backend) in cases.items()}
    rows = ([name, apart, together, apart / together] for name, (apart, together) in times.items())
    table("Two ranks, in µs", ["Case", "Separate calls", "Together", "ratio"], rows)


def math(options: Namespace) -> None:
    for threads in sorted({1, cores.available()}):
        rounds = [list(shipped_math.run(threads, options.seconds)) for _ in range(min(options.rounds, 3))]
        rows = []
        for samples in zip(*rounds):
            assert not any(sample.wrong for sample in samples), samples
            ours = statistics.median(sample.seconds["numbacoll"] for sample in samples)
            theirs = {
                name: statistics.median(sample.seconds[name] for sample in samples)
                for name in samples[0].seconds
            }
            ratios = [theirs[name] / ours if name in theirs else "" for name in ("numpy", "numexpr", "torch")]
            rows.append([samples[0].case, samples[0].dtype, ours * 1e6, ours / theirs["copy"], *ratios])
        heading = ["Case", "dtype", "µs", "over `np.copyto`", "NumPy", "numexpr", "PyTorch"]
        table(
            f"Elementwise math on {threads} thread(s); the last three are the peer's time over ours",
            heading,
            rows,
        )
