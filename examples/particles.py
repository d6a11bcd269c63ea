"""A plasma between two walls, whose particles are sharded rows. It is killed whole, and resumed.

numbacoll run -n 4 examples/particles.py checkpoints --die-at 300
numbacoll run -n 3 examples/particles.py checkpoints

Electrons move in the field of their own charge and of fixed ions, and the walls absorb those that reach them.
The charge on the grid is a count, so the result has the same bits on any number of ranks.
"""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import numbacoll as nc

PARTICLES, CELLS, STEPS, DT = 200_000, 128, 600, 0.02


def initial_particles() -> np.ndarray:
    """Give a row for each electron, with its position and its velocity."""
    rng = np.random.default_rng(0)
    return np.column_stack([rng.random(PARTICLES), rng.normal(0, 0.05, PARTICLES)])


def advance(particles: np.ndarray, total: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Move the particles, and give those that are left. `total` sums an array over the ranks."""
    cells = (particles[:, 0] * CELLS).astype(int)
    charge = 1 / CELLS - total(np.bincount(cells, minlength=CELLS)) / PARTICLES
    field = np.cumsum(charge) - charge / 2
    particles[:, 1] -= DT * (field - field.mean())[cells]
    particles[:, 0] += DT * particles[:, 1]
    return particles[(particles[:, 0] >= 0) & (particles[:, 0] < 1)]


def step(comm: nc.Communicator, state: dict) -> bool:
    if options.die_at is not None and state["steps"] >= options.die_at:
        die_once_saved(comm)
    state["particles"] = advance(state["particles"], comm.allreduce)
    state["steps"] += 1
    return state["steps"] == STEPS


def die_once_saved(comm: nc.Communicator) -> None:
    """Only for the show: kill every rank with no warning."""
    if comm.allreduce(int(any(options.directory.glob("step-*"))), "min"):
        os.kill(os.getpid(), signal.SIGKILL)


def compare(particles: np.ndarray) -> bool:
    alone = initial_particles()
    for _ in range(STEPS):
        alone = advance(alone, lambda counts: counts)
    matches = np.array_equal(particles, alone)
    print(f"{len(particles):,} of {PARTICLES:,} particles are left, and {len(alone):,} in one process")
    print("matches the single-process result" if matches else "DIFFERS from the single-process result")
    return matches


parser = argparse.ArgumentParser()
parser.add_argument("directory", type=Path, help="for the checkpoints")
parser.add_argument("--die-at", type=int, metavar="STEP")
options = parser.parse_args()
SLOT, SLOTS = int(os.environ.get("NUMBACOLL_RANK", 0)), int(os.environ.get("NUMBACOLL_WORLD_SIZE", 1))
logging.basicConfig(level=logging.ERROR if SLOT else logging.INFO, format="%(message)s")

state = {"particles": np.array_split(initial_particles(), SLOTS)[SLOT], "steps": 0}
nc.elastic(step, state, sharded=["particles"], checkpoint=options.directory, checkpoint_every=0.2)
sys.exit(SLOT == 0 and not compare(nc.load_checkpoint(options.directory)["particles"]))
