"""A task farm: rank 0 hands uneven tasks to whichever worker is free, and takes results of any size.

numbacoll run -n 3 examples/task_farm.py
"""

import collections
import sys

import numpy as np

import numbacoll as nc

# Each task is a range in which to find the primes. Its number is the tag of its result.
LIMITS = np.cumsum([2, *np.random.default_rng(0).lognormal(9, 1.2, 60).astype(int)]).tolist()
TASKS = list(zip(LIMITS, LIMITS[1:]))  # noqa: RUF007


def primes(start: int, stop: int) -> np.ndarray:
    is_prime = np.ones(stop - start, bool)
    for factor in range(2, int(stop**0.5) + 1):
        is_prime[max(factor * factor - start, -start % factor) :: factor] = False
    return start + np.flatnonzero(is_prime)


def work(comm: nc.Communicator) -> None:
    while (task := comm.recv_object(0)) is not None:
        comm.send(primes(*task["range"]), 0, tag=task["number"])


def manage(comm: nc.Communicator) -> np.ndarray:
    waiting = ({"number": number, "range": span} for number, span in enumerate(TASKS))
    for worker in range(1, comm.world_size):
        comm.send_object(next(waiting, None), worker)
    results, tally = {}, collections.Counter[int]()
    for _ in TASKS:
        worker, number, *_ = comm.probe(nc.ANY)
        results[number] = comm.recv(None, worker, tag=number)
        comm.send_object(next(waiting, None), worker)  # None tells it to stop
        tally[worker] += 1
    print("tasks done by each worker:", dict(sorted(tally.items())))
    return np.concatenate([results[number] for number in sorted(results)])


if __name__ == "__main__":
    with nc.init() as world:
        if world.world_size < 2:
            sys.exit("a farm needs a worker; start it with numbacoll run -n 2, or more")
        found = work(world) if world.rank else manage(world)
    if found is not None:
        matches = np.array_equal(found, primes(LIMITS[0], LIMITS[-1]))
        print(f"{len(found)} primes below {LIMITS[-1]}")
        print("matches the single-process result" if matches else "DIFFERS from the single-process result")
        sys.exit(not matches)
