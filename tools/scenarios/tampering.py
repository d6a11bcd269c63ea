"""Scenarios in which a relay flips a bit, drops bytes or repeats some, anywhere in a job of two hosts."""

import concurrent.futures
import random
import re
import threading
from unittest import mock

import numpy as np

import numbacoll as nc
from numbacoll.control import host
from numbacoll_tracker import Tracker
from relay import Relay

_NAMES_A_LINK = re.compile(
    r"the link between rank \d .* and rank \d|its link to rank \d|cannot be reached from rank \d"
)
_LENGTHS = (1, 300, 5_000, 40_000)
_JOINING_BYTES, _JOB_BYTES = 8_000, 1_400_000


class _Fault:
    def __init__(self, rng: random.Random) -> None:
        self.kind, self.has_happened = rng.choice(["flip", "drop", "repeat"]), False
        self._rng, self._ahead = (
            rng,
            rng.randrange(rng.choice([_JOINING_BYTES, 4 * _JOINING_BYTES, _JOB_BYTES])),
        )

    def __call__(self, data: bytes) -> bytes:
        place, self._ahead = self._ahead, self._ahead - len(data)
        if not 0 <= place < len(data):
            return data
        self.has_happened, end = True, place + self._rng.choice([1, 16, 1460, len(data)])
        if self.kind == "flip":
            return data[:place] + bytes([data[place] ^ 1 << self._rng.randrange(8)]) + data[place + 1 :]
        return data[:place] + data[end:] if self.kind == "drop" else data[:end] + data[place:]


def _rank(rank: int, tracker: Tracker, timeout: float) -> str:
    threading.current_thread().name, other = f"host {rank}", 1 - rank
    try:
        with nc.init(**tracker.worker_args(), rank=rank, encrypt=True, timeout=timeout) as comm:
            for length in _LENGTHS:
                x = np.arange(length, dtype=np.float64)
                assert (comm.allreduce(x + rank) == 2 * x + 1).all(), "a wrong sum"
                assert (comm.sendrecv(x + rank, other, None, other) == x + other).all(), "a wrong message"
                assert comm.allgather_object({"rank": rank}) == [{"rank": 0}, {"rank": 1}], "a wrong object"
        return ""
    except nc.Error as error:
        return f"{type(error).__name__}: {error}"


def play(seed: int, timeout: float = 1.5) -> tuple[list[str], str | None]:
    """Give the fault that was injected, and what went wrong."""
    fault = _Fault(random.Random(seed))
    with (
        Tracker(world_size=2) as tracker,
        Relay(fault).installed(),
        mock.patch.object(host, "identity", lambda: threading.current_thread().name),
        concurrent.futures.ThreadPoolExecutor(2) as ranks,
    ):
        running = [ranks.submit(_rank, rank, tracker, timeout) for rank in range(2)]
    if crashes := [repr(future.exception()) for future in running if future.exception()]:
        return [], f"{crashes}"
    if (errors := [future.result() for future in running if future.result()]) and not fault.has_happened:
        return [], f"with no fault: {errors}"
    is_the_trackers = any(
        "the tracker at" in text for text in errors
    )  # so the other rank only misses that one
    is_named = is_the_trackers or all(map(_NAMES_A_LINK.search, errors))
    outcome = "of the tracker's link" if is_the_trackers else "of a link" if errors else ""
    injected = [f"{fault.kind}: {f'an error {outcome}' if errors else 'no harm'}"] * fault.has_happened
    return injected, None if is_named else f"an error does not name the link: {errors}"
