"""The digits training again, while ranks are killed and replaced.

numbacoll run -n 4 --max-replacements 2 examples/survive_a_kill.py
"""

import logging
import os
import signal
import sys
import time

import numbacoll as nc
import train_digits as digits

SCHEDULE = [batch for epoch in range(digits.EPOCHS) for batch in digits.batches(epoch)]


def step(comm: nc.Communicator, state: dict) -> bool:
    make_trouble(comm, state["done"])
    digits.step(comm, state["weights"], SCHEDULE[state["done"]])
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


final = nc.elastic(step, {"weights": digits.initial_weights(), "done": 0})
sys.exit(TELLS and not digits.compare(final["weights"]))
