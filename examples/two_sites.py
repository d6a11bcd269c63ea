"""Training at two sites that a slow link joins: many steps within each site, and few between them.

    numbacoll run --hosts east1:2,east2:2,west1:2,west2:2 examples/two_sites.py

The sites are found from the hosts' round trips. Within a site, every step is data parallel. Now and then the
sites average how far their weights have moved, in 4 bits, and take that as the gradient of an outer step with
momentum, as in DiLoCo (Douillard et al., 2023). So the slow link carries a hundredth of the bytes.

Where there is only one site, half of the ranks play each. Compression applies only between hosts, so to see
it on one, add `--tcp`, with which every rank counts as a host.
"""

import sys

import numpy as np

import numbacoll as nc
from train_digits import BATCH, RATE, TRAIN, accuracy, gradient, initial_weights

ROUNDS, LOCAL_STEPS = 30, 14
OUTER_RATE, MOMENTUM = 0.7, 0.6


def train(comm: nc.Communicator, site: nc.Communicator, rows: np.ndarray) -> np.ndarray:
    shared = comm.broadcast(initial_weights())
    velocity, codec = np.zeros_like(shared), nc.Quantizer(bits=4)
    rng = np.random.default_rng(comm.rank)
    for number in range(1, ROUNDS + 1):
        weights = shared.copy()
        for _ in range(LOCAL_STEPS):
            batch = rng.choice(rows, max(1, BATCH // site.world_size), replace=False)
            site.allreduce_scaled_add(weights, gradient(weights, batch)[0], b=-RATE / len(batch), op="avg")
        moved = comm.allreduce(shared - weights, "avg", compress=codec)
        nc.scaled_add(velocity, moved, a=MOMENTUM)
        shared -= OUTER_RATE * (moved + MOMENTUM * velocity)
        if comm.rank == 0 and number % 5 == 0:
            print(f"round {number:2}/{ROUNDS}  test accuracy {accuracy(shared):.2%}")
    return shared


def main() -> bool:
    with nc.init(backend="tcp" if "--tcp" in sys.argv else "auto") as comm:
        has_sites = comm.allreduce(comm.site, "max") > 0
        own = comm.site if has_sites else 2 * comm.rank // comm.world_size
        rows = TRAIN[own :: comm.allreduce(own, "max") + 1]  # each site keeps its data to itself
        with comm.split(own) as site:
            weights = train(comm, site, rows)
        is_good = (comm.allgather(weights) == weights).all() and accuracy(weights) > 0.95
        if comm.rank == 0:
            print("all ranks have the same weights, and they are good" if is_good else "training has FAILED")
    return bool(is_good)


if __name__ == "__main__":
    sys.exit(not main())
