"""Kill, stop, delay, starve, interrupt and cut off ranks at random, and check what the others make of it.

Ranks make random calls and verify every result. With an even seed they shrink after each failure. With an odd
one they run nc.elastic on a random kind of state, get replacements and newcomers, and are killed or
pre-empted as a whole. A scenario fails on a hang, a wrong result, a step that did not count exactly once, a
row that is lost or doubled, an error that blames a rank which was left alone, or a leak. The seed fixes the
calls, the faults and their delays; the scheduler's own timing cannot be replayed.

With --tamper, a relay changes, drops or repeats bytes between two ranks and their tracker instead.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import random
import sys
from typing import Any

import numpy as np

import numbacoll as nc

from . import calls, healing, shrinking, tampering
from .stage import Stage


def play(seed: int, hosts: int) -> tuple[list[str], str | None]:
    """The faults that were injected, and what went wrong."""
    with contextlib.ExitStack() as stack:
        stage = Stage(hosts, stack)
        run = (healing if seed % 2 else shrinking).Run(seed, hosts, stage)
        try:
            run.play()
        except AssertionError as error:
            return stage.injected, f"{error}\n{run.scenario}\n{stage.injected}\n{stage.pids}\n{stage.story()}"
        return stage.injected, None


def _compile(comm: nc.Communicator) -> None:
    rng, shared = random.Random(0), comm.empty(calls.LONGEST, np.float32)
    for _ in range(100):
        calls.make_one(comm, [0, 1, 2], shared, rng)
        comm.barrier()
    comm.broadcast([np.zeros(calls.LONGEST), comm.broadcast_object(1)])
    comm.allreduce(np.zeros(calls.LONGEST, np.int64), "max")
    comm.allreduce(1, "bor"), comm.allgather(1)
    state = {"sum": np.zeros(9), "rows": np.zeros(calls.LONGEST)}
    nc.elastic(lambda *_: True, state, sharded=["rows"], job="compile", world_size=comm.world_size)


def main() -> int:
    parser = argparse.ArgumentParser(
        "tools/chaos", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=500, help="stop after about this many")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="of the first scenario")
    parser.add_argument(
        "--hosts", type=int, default=1, help="network namespaces; from 3 up, hosts are cut off too"
    )
    parser.add_argument("--elastic", action="store_true", help="only the scenarios of nc.elastic")
    parser.add_argument("--tamper", action="store_true", help="only the scenarios of a relay")
    parser.add_argument("--jobs", type=int, default=1, help="scenarios at once")
    options = parser.parse_args()
    for backend in ("auto", "tcp"):  # so that compiling takes none of a scenario's short timeout
        nc.spawn(_compile, 3, backend=backend)
    counts: collections.Counter[str] = collections.Counter()
    seeds = itertools.count(options.seed | options.elastic, 1 + options.elastic)
    scenarios = failures = 0
    scenario = tampering.play if options.tamper else functools.partial(play, hosts=options.hosts)
    kind = "--tamper" if options.tamper else f"--hosts {options.hosts}"
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        playing: dict[Any, int] = {}
        while playing or counts.total() < options.faults:
            while len(playing) < options.jobs and counts.total() < options.faults:
                seed = next(seeds)
                playing[pool.submit(scenario, seed)] = seed
                scenarios += 1
            for future in concurrent.futures.wait(playing, return_when="FIRST_COMPLETED").done:
                (injected, problem), played = future.result(), playing.pop(future)
                counts.update(injected)
                if problem:
                    failures += 1
                    print(f"FAILED: {problem}\nreplay: tools/chaos --faults 1 {kind} --seed {played}\n")
    for name, count in sorted(counts.items()):
        print(f"{count:5} {name}")
    print(f"{counts.total()} faults in {scenarios} scenarios from seed {options.seed}: {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
