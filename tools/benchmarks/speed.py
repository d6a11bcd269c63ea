"""The benchmarks of calls. Each takes the command's options."""

import statistics
from argparse import Namespace
from typing import Any

import numpy as np

import numbacoll as nc
from numbacoll.bench import collectives as shipped
from numbacoll.bench import math as shipped_math
from numbacoll.bench.collectives import Case
from numbacoll.bench.timing import race
from numbacoll.system import cores

from .messages import COMPILED, FROM_PYTHON
from .patterns import PATTERNS
from .peers import MPIS, OPEN_MPI_OVER_TCP, Figure, Job, Subject, beside_every_mpi, compare
from .programs import PROGRAMS
from .report import number, plot, size_name, table

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
PLAIN = [Case("allreduce", size) for size in SIZES]
Figures = dict[tuple[str, Subject], Figure]


def _ours(figures: Figures, subject: Subject) -> float:
    return statistics.median(figures[name, subject].times[0] for name in MPIS)


def _best_ratio(figures: Figures, subject: Subject) -> float:
    return min(figures[name, subject].ratio for name in MPIS)


def _beside_mpis(title: str, first: str, subjects: dict[str, Subject], figures: Figures) -> None:
    rows = (
        [
            label,
            _ours(figures, s),
            *(figures[name, s].ratio for name in MPIS),
            f"**{_best_ratio(figures, s):.2f}**",
        ]
        for label, s in subjects.items()
    )
    table(
        f"{title}, on two ranks: our µs, and each MPI's time over ours",
        [first, "µs", *MPIS, "The best"],
        rows,
    )


def allreduce(options: Namespace) -> None:
    variants = [{"shared": True}, {"dtype": "float16"}, {"dtype": "bfloat16"}]
    own = [case._replace(**variant) for case in PLAIN for variant in ({}, *variants)]
    others = {"Gloo": Job(["gloo"], PLAIN), "XGBoost": Job(["xgboost"], PLAIN)}
    jobs = beside_every_mpi(PLAIN) | others | {"own": Job(["numbacoll"], own)}
    figures = compare(jobs, 2, options.rounds, options.seconds)
    _beside_mpis("Allreduce", "Size", {size_name(case.size): case for case in PLAIN}, figures)
    rows = (
        [
            size_name(c.size),
            *(figures[name, c].times[0] / _ours(figures, c) for name in others),
            *(figures["own", c._replace(**v)].times[0] / figures["own", c].times[0] for v in variants),
        ]
        for c in PLAIN
    )
    heading = ["Size", *others, "`empty()`", "float16", "bfloat16"]
    table("Time over ours with ordinary float32 arrays of the same bytes", heading, rows)
    if options.plot:
        series = {
            "numbacoll": [_ours(figures, c) for c in PLAIN],
            "numbacoll, shared arrays": [figures["own", c._replace(shared=True)].times[0] for c in PLAIN],
            "The best MPI at each size": [_ours(figures, c) * _best_ratio(figures, c) for c in PLAIN],
        }
        plot(
            options.plot,
            SIZES,
            series | {name: [figures[name, c].times[0] for c in PLAIN] for name in others},
        )


def two_shot(options: Namespace) -> None:
    """Time the algorithm of three or more ranks on two, from where they would take it."""
    cases = [case for case in PLAIN if case.size >= 64 << 10]
    figures = compare(beside_every_mpi(cases, "allreduce=two_shot"), 2, options.rounds, options.seconds)
    _beside_mpis("Allreduce by `two_shot`", "Size", {size_name(case.size): case for case in cases}, figures)


def tcp(options: Namespace) -> None:
    jobs = {"mpi": Job(["numbacoll-tcp", "mpi"], PLAIN, OPEN_MPI_OVER_TCP), "gloo": Job(["gloo"], PLAIN)}
    figures = compare(jobs, 2, options.rounds, options.seconds)
    rows = (
        [
            size_name(c.size),
            (ours := figures["mpi", c].times[0]),
            figures["mpi", c].ratio,
            figures["gloo", c].times[0] / ours,
        ]
        for c in PLAIN
    )
    title = "Allreduce on two ranks over loopback TCP: our µs, and each peer's time over ours"
    table(title, ["Size", "µs", "Open MPI", "Gloo"], rows)


def crowded(options: Namespace) -> None:
    ranks, jobs = 4 * cores.available(), {name: Job([name], PLAIN) for name in ("numbacoll", "gloo")}
    figures = compare(jobs, ranks, min(options.rounds, 3), options.seconds)
    rows = (
        [size_name(c.size), (ours := figures["numbacoll", c].times[0]), figures["gloo", c].times[0] / ours]
        for c in PLAIN
    )
    title = f"Allreduce on {ranks} ranks and {cores.available()} cores: our µs, and Gloo's time over ours"
    table(title, ["Size", "µs", "Gloo"], rows)


def collectives(options: Namespace) -> None:
    calls = [call for call in options.calls or shipped.CALLS if not call.startswith("allreduce")]
    cases = [Case(call, size) for call in calls for size in SIZES]
    figures = compare(beside_every_mpi(cases), 2, options.rounds, options.seconds / 2)

    def cell(case: Case) -> str:
        return f"{_best_ratio(figures, case):.2f} ({number(_ours(figures, case))})"

    rows = ([f"`{call}`", *(cell(case) for case in cases if case.call == call)] for call in calls)
    table("The best MPI's time over ours (and our µs), on two ranks", ["Call", *map(size_name, SIZES)], rows)


def patterns(options: Namespace) -> None:
    figures = compare(beside_every_mpi(list(PATTERNS)), 2, options.rounds, options.seconds)
    _beside_mpis("Calls as programs make them", "Case", {name: name for name in PATTERNS}, figures)


def messages(options: Namespace) -> None:
    figures = compare(beside_every_mpi(list(FROM_PYTHON)), 2, options.rounds, options.seconds)
    _beside_mpis("Messages from Python", "Case", {name: name for name in FROM_PYTHON}, figures)


def njit(options: Namespace) -> None:
    figures = compare(beside_every_mpi(list(COMPILED)), 2, options.rounds, options.seconds)
    _beside_mpis("Calls from compiled code", "Case", {name: name for name in COMPILED}, figures)


def programs(options: Namespace) -> None:
    figures = compare(beside_every_mpi(list(PROGRAMS)), 2, options.rounds, 3 * options.seconds)
    _beside_mpis("Whole programs", "Program", {name: name for name in PROGRAMS}, figures)


def alternating(comm: nc.Communicator, options: Namespace, *calls: Any) -> list[float]:
    rounds = [race(calls, options.seconds, lambda t: comm.allreduce(t, "max")) for _ in range(options.rounds)]
    return [1e6 * statistics.median(times) for times in zip(*rounds)]


def _fused(comm: nc.Communicator, options: Namespace) -> list[float]:
    x, y = np.zeros(32 << 20, np.float32), np.ones(32 << 20, np.float32)
    spent = y.copy()
    times = alternating(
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
    times = alternating(comm, options, calls, program.run)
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
