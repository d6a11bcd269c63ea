"""The contract of an elastic job's shared and local entries."""

import enum
import os
import re
import signal

import numpy as np
import pytest

import numbacoll as nc


class Counter:
    def __init__(self):
        self.count, self.seen = 0, np.zeros(2)

    def state_dict(self):
        return {"count": self.count, "seen": self.seen}

    def load_state_dict(self, state):
        self.count, self.seen = state["count"], state["seen"]


def _slot():
    return int(os.environ.get("NUMBACOLL_RANK", -1))


def _die_in_step(number, state):
    if _slot() == 1 and state["steps"] == number:
        os.kill(os.getpid(), signal.SIGKILL)


def _with_a_replacement(workers, work):
    """Give the results of a survivor, and of the newcomer that comes once rank 1 has died."""
    workers.start_world(2, work)
    workers.processes[1].wait(120)
    workers.start(work)
    return workers.results(0, 2)


def _has_newcomer(comm):
    return None in (comm.parent_ranks or [])


def _leaving(make):
    """Give a job whose second step leaves what `make(rank)` gives in a shared entry."""

    def work(rank, elastic):
        def step(comm, state):
            state["steps"] += 1
            state["x"] = {"y": make(rank if state["steps"] == 2 else 0)}
            return state["steps"] == 2

        state = {"steps": 0}
        try:
            return elastic(step, state)["x"]["y"]
        except nc.Error as error:
            return error, state["steps"]

    return work


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: np.linspace(0, 1, 50) * (1 + rank * 2e-16),
        lambda rank: np.float32([0.1, 1e-8 * rank, np.nan, np.inf]) * np.float32(1 + rank * 2e-7),
        lambda rank: np.array([1.5, 3 + rank % 2 / 64], nc.bfloat16),
        lambda rank: np.array([(1, 0.3 + rank * 1e-16)], "i4,f8"),
        lambda rank: np.array([0.3j + rank * 1e-16j]),
        lambda rank: 0.3 + rank * 1e-16,
        lambda rank: np.float32(0.3 + rank * 3e-8),
        lambda rank: np.array([-0.0 if rank else 0.0]),
    ],
)
def test_rounding_is_made_equal_to_rank_0s(together, make):
    assert np.asarray(make(0)).tobytes() != np.asarray(make(1)).tobytes()
    for result in together(3, _leaving(make)):
        assert type(result) is type(make(0)), result
        assert np.asarray(result).tobytes() == np.asarray(make(0)).tobytes()


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda rank: np.ones(9, np.float32) + 1e-4 * (rank == 2), "] has other values on rank 0 than on"),
        (lambda rank: np.array([1e15 + (rank == 2)]), "] has other values"),
        (lambda rank: np.array([np.nan if rank == 2 else 1.0]), "] has other values"),
        (lambda rank: np.arange(3) + (rank == 2), "] has other values"),
        (lambda rank: np.zeros(3 + (rank == 2)), "] is float64[3] on rank 0, and float64[4] on"),
        (lambda rank: 0.5 + (rank == 2), "] is 0.5 on rank 0, and 1.5 on"),
        (lambda rank: "ab"[rank == 2], "] is 'a' on rank 0, and 'b' on"),
        (lambda rank: [0] * (rank == 2), "] is a sequence of 0 on rank 0, and a sequence of 1 on"),
        (lambda rank: {"z": 1} if rank == 2 else {}, "]['z'] is absent on rank 0, and a"),
        (lambda rank: {rank == 2}, "] is {False} on rank 0, and {True} on"),
        (lambda rank: np.random.default_rng(int(rank == 2)), "]["),
    ],
)
def test_any_other_difference_is_named_and_its_step_does_not_count(together, make, text):
    errors, steps = zip(*together(3, _leaving(make)))
    assert steps == (1, 1, 1) and nc.MismatchError in map(type, errors)
    for error in errors:
        assert re.search(re.escape(f"state['x']['y'{text}") + ".*rank 2 .* local= or sharded=", str(error))


def test_entries_that_were_added_in_another_order_do_not_differ(together):
    results = together(2, _leaving(lambda rank: {key: np.full(1, key) for key in [1, 2][:: 1 - 2 * rank]}))
    assert [{key: x.item() for key, x in result.items()} for result in results] == [{1: 1, 2: 2}] * 2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: object(), "is of type object"),
        (lambda: np.array([None]), "cannot be handed to another rank"),
        (lambda: Counter(), "is a Counter that a newcomer lacks"),
        (lambda: enum.Enum("Late", "A").A, "is a Late, which a newcomer lacks"),
    ],
)
@pytest.mark.parametrize("local", [[], ["x"]])
def test_what_cannot_be_handed_over_is_refused_in_the_step_that_adds_it(make, reason, local):
    def step(comm, state):
        state["steps"] += 1
        state["x"].append(make() if state["steps"] == 3 else 0)

    with pytest.raises(TypeError, match=re.escape("state['x'][2] ") + reason):
        nc.elastic(step, state := {"steps": 0, "x": []}, local=local)
    assert state == {"steps": 2, "x": [0, 0]}


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_however_it_ends_the_state_is_that_of_the_last_step_that_counted(error):
    def step(comm, state):
        state["w"] += 1
        state["counter"].count += 1
        state["rng"].random()
        state["rows"] = np.append(state["rows"], 1)
        if state["counter"].count == 3:
            raise error

    w, counter, rng = np.zeros(2), Counter(), np.random.default_rng(0)
    state = {"w": w, "counter": counter, "rng": rng, "rows": np.zeros(0)}
    with pytest.raises(error):
        nc.elastic(step, state, local=["rng"], sharded=["rows"])
    assert state["w"] is w and (w.tolist(), counter.count, state["rows"].tolist()) == ([2, 2], 2, [1, 1])
    assert rng.random() == np.random.default_rng(0).random(3)[2]


def test_local_entries_go_back_and_are_never_another_ranks(workers):
    def work():
        def step(comm, state):
            state["draws"].append(state["rng"].random())
            state["counter"].count += 1
            _die_in_step(4, state)
            state["steps"] += comm.allreduce(1, "max")
            return _has_newcomer(comm)

        state = {"steps": 0, "rng": np.random.default_rng(_slot() + 1), "draws": [], "counter": Counter()}
        nc.elastic(step, state, local=["rng", "draws"])
        assert state["draws"] == np.random.default_rng(_slot() + 1).random(len(state["draws"])).tolist()
        return state["steps"], state["counter"].count, len(state["draws"])

    (steps, *survivor), newcomer = _with_a_replacement(workers, work)
    assert survivor == [steps, steps] and newcomer == (steps, steps, 1)


def test_a_newcomer_has_what_steps_rebound_rebound_and_the_rest_written(workers):
    def work():
        data, flat = np.arange(100.0), np.zeros(6)

        def step(comm, state):
            state["flat"] += 1
            state["batch"] = data[state["steps"] % 50 :][:4]
            if state["steps"] == 2:
                state["best"] = state["best"].copy()
            _die_in_step(4, state)
            state["steps"] += 1
            return _has_newcomer(comm)

        state = {"steps": 0, "flat": flat, "layer": flat[2:], "best": flat, "batch": data[:4]}
        state |= {"only here": 1} if _slot() < 0 else {}
        nc.elastic(step, state)
        assert state["flat"] is flat and (data == np.arange(100)).all() and "only here" not in state
        return set(flat - state["steps"]), set(state["layer"] - state["steps"]), set(state["best"])

    assert _with_a_replacement(workers, work) == [({0}, {0}, {3})] * 2


def test_a_newcomer_that_lacks_an_object_leaves_with_the_reason_and_the_job_goes_on(workers, tmp_path):
    def work(counter):
        return nc.elastic(lambda comm, state: (tmp_path / "stop").exists(), {"counter": counter, "x": 1})["x"]

    workers.start_world(1, work, Counter())
    workers.await_running()
    error = workers.result(workers.start(work, None))
    assert type(error) is nc.RendezvousError and re.search(r"state\['counter'\] is a .*Counter", str(error))
    (tmp_path / "stop").touch()
    assert workers.result(0) == 1


@pytest.mark.slow
def test_a_modules_buffers_may_differ_and_its_parameters_may_not(together):
    import torch

    def work(rank, elastic):
        model, steps = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)), []

        def step(comm, state):
            model(torch.randn(4, 2) + 10 * rank)
            steps.append(model[1].running_mean.tolist())
            model[0].bias.data += rank * (len(steps) == 3)

        with pytest.raises(nc.Error, match=re.escape("state['model']['0.bias'] has other values")):
            elastic(step, {"model": model})
        assert len(steps) == 3 and model[1].running_mean.tolist() == steps[1]
        return model[0].bias.tolist(), steps[1]

    first, second = together(2, work)
    assert first[0] == second[0] and first[1] != second[1]
