"""The digits training again, while ranks are killed and replaced.

numbacoll run -n 4 --max-replacements 2 examples/survive_a_kill.py

The weights are shared. Each rank rounds its gradient at random, with a generator that is its own.
"""

import logging
import os
import signal
import sys
import time

import numpy as np

import numbacoll as nc
import train_digits as digits

SCHEDULE = [batch for epoch in range(digits.EPOCHS) for batch in digits.batches(epoch)]


def round_at_random(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Round float32 to bfloat16, up or down, so that the mean is the exact value."""
    bits = x.view(np.uint32) + rng.integers(1 << 16, size=x.shape, dtype=np.uint32)
    return (bits >> 16).astype(np.uint16).view(nc.bfloat16)


def step(comm: nc.Communicator, state: dict) -> bool:
    make_trouble(comm, state["done"])
    grad, _ = digits.gradient(state["weights"], SCHEDULE[state["done"]][comm.rank :: comm.world_size])
    rounded = round_at_random(grad, state["rng"])
    comm.allreduce_scaled_add(state["weights"], rounded, b=-digits.RATE / digits.BATCH)
    state["done"] += 1
    return state["done"] == len(SCHEDULE)


# Only for the show: two of the first processes die, and the last one tells the story.
SLOT, SLOTS = int(os.environ.get("NUMBACOLL_RANK", 0)), int(os.environ.get("NUMBACOLL_WORLD_SIZE", 1))
TELLS = SLOT == SLOTS - 1
DIES_AT = None if TELLS or os.environ.get("NUMBACOLL_REPLACES") else {0: 80, 1: 160}.get(SLOT)
logging.basicConfig(level=logging.INFO if TELLS else logging.ERROR, format="%(message)s")


def make_trouble(comm: nc.Communicator, done: int) -> None:
    if done == DIES_AT:
        os.kill(os.getpid(), signal.SIGKILL)
    if comm.world_size < SLOTS:
        time.sleep(0.2)  # or the job would be over before a new process has started


start = {"weights": digits.initial_weights(), "rng": np.random.default_rng(), "done": 0}
final = nc.elastic(step, start, local=["rng"])
sys.exit(TELLS and not digits.compare(final["weights"]))
