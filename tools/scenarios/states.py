"""The states of elastic scenarios. Each is a function of its number of steps, which `check` holds it to.

A step has two halves, and ranks communicate between them. So one that was lost, repeated or half applied is
found at once.
"""

import random
from typing import Any

import numpy as np

import numbacoll as nc

FEATURES = ("aliases", "rebinding", "growth", "local", "sharded")
_ELEMENTS, _ROWS, _WIDTH = 100_000, 300, 200


def draw_features(rng: random.Random) -> list[str]:
    return [feature for feature in FEATURES if rng.random() < 0.6]


def arguments(features: list[str]) -> dict[str, list[str]]:
    return {"local": ["own"] * ("local" in features), "sharded": ["rows"] * ("sharded" in features)}


def _rows(names: np.ndarray) -> np.ndarray:
    """Give rows that have their name in the first column, and their age in the others."""
    return np.column_stack([names, np.zeros((len(names), _WIDTH), np.int64)])


class Program:
    """One process's state, and what its program holds beside it."""

    def __init__(self, features: list[str], process: int, place: dict[str, int], is_odd: bool) -> None:
        """A newcomer has no `place`. One that `is_odd` starts with another state than the job did."""
        self._features, self._data = features, np.arange(100)
        self._sum = None if is_odd else np.zeros(_ELEMENTS, np.int64)
        total = np.zeros(7, np.float32) if self._sum is None else self._sum
        self.state: dict[str, Any] = {"steps": 0, "sum": total}
        if "aliases" in features:
            self.state |= {"tail": total[5::2], "nest": {"same": total, "lists": [[0]] * 2}}
        if "rebinding" in features:
            self.state |= {"best": total, "batch": self._data[:4]}
        if "growth" in features:
            self.state["log"] = {}
        if "local" in features:
            self.state["own"] = {"of": process, "rng": np.random.default_rng(process), "drawn": 0, "at": None}
        if "sharded" in features:
            names = np.array_split(np.arange(_ROWS), place.get("world_size", 1))[place.get("rank", 0)]
            self.state["rows"] = _rows(names if place else -names[:3])

    def first_half(self, comm: nc.Communicator) -> None:
        state = self.state
        state["steps"] = number = state["steps"] + 1
        state["sum"] += number
        if "aliases" in self._features:
            state["nest"]["lists"][0][0] += 1
        if "growth" in self._features:
            state["log"][number] = [np.full(number % 9, number), {number}]
        if "local" in self._features:
            state["own"]["rng"].random()
        if "sharded" in self._features:
            state["rows"][:, 1:] += 1

    def second_half(self, comm: nc.Communicator) -> None:
        state, number = self.state, self.state["steps"]
        state["sum"] += comm.allreduce(np.full(_ELEMENTS, number), "max")
        if "rebinding" in self._features:
            state["batch"] = self._data[number % 50 :][:4]
            state["best"] = state["best"] if number % 5 != 1 else state["sum"].copy()
        if "growth" in self._features:
            state["log"].pop(number - 20, None)
        if "local" in self._features:
            state["own"].update(drawn=state["own"]["drawn"] + 1, at=number)
        if "sharded" in self._features:  # the oldest row goes, and the last rank adds two
            added = _rows(_ROWS + 2 * number - np.array([2, 1]))[: 2 * (comm.rank == comm.world_size - 1)]
            state["rows"] = np.concatenate([state["rows"][state["rows"][:, 0] >= number], added])

    def check(self, comm: nc.Communicator) -> None:
        state = self.state
        assert self._sum is None or state["sum"] is self._sum, "the program's array was not written"
        assert (self._data == np.arange(100)).all(), "the program's data was overwritten"
        is_sharded = "sharded" in self._features
        check(
            state,
            self._features,
            np.concatenate(comm.allgatherv(state["rows"][:, 0])) if is_sharded else None,
        )
        if "local" in self._features:
            owners = comm.allgather(state["own"]["of"]).tolist()
            assert len(set(owners)) == len(owners), f"a local entry is on two ranks: {owners}"


def check(state: dict[str, Any], features: list[str], names: np.ndarray | None = None) -> None:
    """Check a rank's state, with the `names` of all ranks' rows; or else a checkpoint's."""
    done = state["steps"]
    assert (state["sum"] == done * (done + 1)).all(), "a wrong sum"
    if "aliases" in features:
        assert (state["tail"] == state["sum"][5::2]).all() and state["nest"]["same"] is state["sum"]
        assert state["nest"]["lists"] == [[done]] * 2, "an alias was parted"
    if "rebinding" in features:
        best = max(0, done - (done - 1) % 5)
        assert (state["best"] == best * (best + 1)).all() and state["batch"][0] == done % 50, (
            "wrong rebinding"
        )
    if "growth" in features:
        found = [(number, x.tolist(), members) for number, (x, members) in state["log"].items()]
        assert found == [(n, [n] * (n % 9), {n}) for n in range(max(1, done - 19), done + 1)], "a wrong log"
    if "local" in features:
        own = state["own"]
        expected = np.random.PCG64(own["of"]).advance(own["drawn"]).state
        assert own["rng"].bit_generator.state == expected, "a generator has not gone back"
        assert own["at"] in (None, done), f"a local entry is of step {own['at']}, and the rest of {done}"
    if "sharded" in features:
        own_names, ages = state["rows"][:, :1], state["rows"][:, 1:]
        names = own_names.ravel() if names is None else names
        assert names.tolist() == list(range(done, _ROWS + 2 * done)), "rows are lost, doubled or out of order"
        assert (ages == done - np.maximum(0, (own_names - _ROWS) // 2 + 1)).all(), "a row has a wrong age"
