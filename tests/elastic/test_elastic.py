"""`nc.elastic`: every step counts once, whatever happens."""

import logging
import os
import re
import signal
import time

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.recovery import transfers
from ranks import wait_until


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _slot():
    return int(os.environ.get("NUMBACOLL_RANK", -1))


def _count(folder, trouble=lambda comm, state: None, **options):
    """Until a file `stop` appears. The trouble strikes when half of a step has been applied."""

    def step(comm, state):
        state["steps"] += 1
        state["total"] += 1
        trouble(comm, state)
        state["total"] += comm.allreduce(np.ones(100_000), "avg")
        # Every rank has now left the step before, so no kill can undo the sizes that it noted.
        (folder / "-".join(map(str, ["sizes", *state["sizes"]]))).touch()
        if state["sizes"][-1:] != [comm.world_size]:
            state["sizes"].append(comm.world_size)
        time.sleep(0.002)
        return (folder / "stop").exists()

    total = np.zeros(100_000)
    state = nc.elastic(step, {"steps": 0, "total": total, "sizes": []}, **options)
    assert state["total"] is total and (total == 2 * state["steps"]).all()
    return state["steps"], state["sizes"]


def _await_sizes(folder, *sizes):
    wait_until((folder / "-".join(map(str, ["sizes", *sizes]))).exists)


def _finish(workers, *numbers):
    (workers.folder / "stop").touch()
    first, *rest = results = workers.results(*numbers)
    assert isinstance(first, tuple) and rest == [first] * len(rest), results
    return first[1]


def test_alone_it_is_a_loop():
    def step(comm, state):
        state["x"] += 1
        return state["x"] == 3

    assert nc.elastic(step, given := {"x": 0}) is given and given == {"x": 3}


def test_all_start_from_rank_0s_state_and_end_when_all_are_done(workers):
    def step(comm, state):
        state["steps"] += 1
        return state["steps"] >= 3 + comm.rank

    workers.start_world(3, lambda: nc.elastic(step, {"steps": 0, "seed": (_slot(), np.full(2, _slot()))}))
    for state in workers.results(0, 1, 2):
        assert (state["steps"], state["seed"][0], state["seed"][1].tolist()) == (5, 0, [0, 0])


def test_a_job_outlives_all_of_its_first_ranks_and_logs_what_happened(workers, tmp_path):
    def work():
        logging.basicConfig(filename=tmp_path / f"{os.getpid()}.log", level=logging.INFO)
        return _count(tmp_path, max_size=2)

    workers.start_world(2, work)
    _await_sizes(tmp_path, 2)
    workers.start(work)  # a spare
    workers.await_running(1)
    workers.processes[0].kill()
    _await_sizes(tmp_path, 2, 1, 2)
    workers.processes[1].kill()
    workers.start(work)
    _await_sizes(tmp_path, 2, 1, 2, 1, 2)
    assert _finish(workers, 2, 3) == [2, 1, 2, 1, 2]
    log = (tmp_path / f"{workers.processes[2].pid}.log").read_text()
    story = "joined as rank 1 .* a newcomer.*WARNING:numbacoll:.*RankFailedError: rank 0 "
    assert re.search(story + ".*shrank from 2 to 1.*grew", log, re.S), log


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1, 3])
def test_a_rank_may_die_while_the_state_is_handed_over(workers, tmp_path, victim):
    def work(number):
        hand_over = transfers.hand_over
        if number == victim:
            transfers.hand_over = lambda *args: (
                _die() if (tmp_path / "sizes-3").exists() else hand_over(*args)
            )
        return _count(tmp_path, **({"rank": number, "world_size": 3} if number < 3 else {}))

    for number in range(3):
        workers.start(work, number)
    _await_sizes(tmp_path, 3)
    workers.start(work, 3)
    workers.processes[victim].wait(60)
    assert _finish(workers, *{0, 1, 2, 3} - {victim}) == [3]


def test_survivors_that_are_a_step_apart_take_the_later_state(workers, tmp_path):
    def work():
        def behind(comm, state):
            if (state["steps"], comm.world_size, comm.rank) == (5, 3, 0):
                allreduce = comm.allreduce

                def commit_and_miss_it(x, op):
                    result = allreduce(x, op)
                    return comm.barrier() if op == "bor" else result

                comm.allreduce = commit_and_miss_it
            if (state["steps"], comm.world_size) == (6, 3):
                _die() if comm.rank == 2 else comm.barrier()
            assert (state["steps"], comm.world_size) != (5, 2), "a step that had counted was made again"

        return _count(tmp_path, behind)

    workers.start_world(3, work)
    _await_sizes(tmp_path, 3, 2)
    assert _finish(workers, 0, 1) == [3, 2]


def test_a_rank_that_waits_in_a_split_for_a_survivor_comes_out(workers, tmp_path):
    def trouble(comm, state):
        if comm.world_size == 3:
            pair = comm.split(comm.rank // 2)
            comm.barrier()
            (comm.barrier, pair.barrier, _die)[comm.rank]()

    workers.start_world(3, _count, tmp_path, trouble)
    assert _finish(workers, 0, 1) == [2]


def test_a_users_exception_ends_the_job(workers, tmp_path):
    workers.start_world(2, _count, tmp_path, lambda comm, state: 1 / (5 - state["steps"] * comm.rank))
    aborted, own = workers.results(0, 1)
    assert type(own) is ZeroDivisionError and type(aborted) is nc.AbortedError
    assert "aborted: ZeroDivisionError" in str(aborted)


@pytest.mark.slow
def test_so_do_too_few_ranks_and_a_step_that_is_only_slow(workers, tmp_path):
    workers.start_world(2, lambda: _count(tmp_path, lambda comm, _: comm.rank and _die(), min_size=2))
    assert "fewer than min_size=2 ranks are left without rank 1" in str(workers.result(0))

    def dawdle(comm, state):
        comm._channel.timeout = 1 if comm.rank == 0 and state["steps"] == 1 else 60
        if comm.rank == 1:
            wait_until(lambda: comm._channel.liveness.failure)
            comm._channel.timeout = 60

    workers.start_world(2, lambda: _count(tmp_path, dawdle, job="slow"))
    assert {type(error) for error in workers.results(2, 3)} == {nc.CollectiveTimeoutError}


def test_a_newcomer_on_other_terms_is_refused_with_the_reason_and_the_job_goes_on(workers, tmp_path):
    workers.start_world(1, _count, tmp_path)
    _await_sizes(tmp_path, 1)
    state = {"steps": 0, "total": np.zeros(100_000), "sizes": []}
    args = {"tracker": workers.env["NUMBACOLL_TRACKER"], "token": workers.env["NUMBACOLL_TOKEN"]}
    for join, reason in [
        (lambda: nc.elastic(print, state, local=["sizes"], **args), "local is ['sizes'] here, but [] in"),
        (lambda: nc.elastic(print, state, checkpoint=tmp_path, **args), "checkpoint is given here, but None"),
        (lambda: nc.elastic(print, state, max_size=9, **args), "max_size is 9 here, but None in the job"),
        (lambda: nc.init(elastic=True, **args), "only the job runs in nc.elastic"),
    ]:
        with pytest.raises(nc.RendezvousError, match=re.escape(reason)):
            join()
    assert _finish(workers, 0) == [1]


def test_first_ranks_with_different_states_are_told_where(workers):
    workers.start_world(2, lambda: nc.elastic(print, {"w": np.zeros(3 + _slot())}))
    errors = workers.results(0, 1)
    assert all("state['w'] is float64[3] on rank 0, and float64[4] on rank 1" in str(e) for e in errors)
    assert nc.MismatchError in map(type, errors)


def test_bad_arguments_are_refused_before_joining():
    loop = {}
    loop["again"] = loop
    for kind, reason, args, options in [
        (TypeError, "state must be a dict, not list", (print, []), {}),
        (TypeError, r"state\['a'\]\[1\] is of type object", (print, {"a": [1, object()]}), {}),
        (ValueError, "no entry 'rng', which is named as local", (print, {}), {"local": ["rng"]}),
        (ValueError, "both local and sharded", (print, {"a": 1}), {"local": "a", "sharded": "a"}),
        (TypeError, "must be an array of rows, and it is of type list", (print, {"a": []}), {"sharded": "a"}),
        (TypeError, "checkpoint must be the path", (print, {}), {"checkpoint": True}),
        (ValueError, "checkpoint_every must be", (print, {}), {"checkpoint_every": float("nan")}),
        (TypeError, "contains itself", (print, loop), {}),
        (TypeError, "step must be a function", ({}, {}), {}),
        (TypeError, "max_size must be an integer", (print, {}), {"max_size": 2.5}),
        (TypeError, "world_sise", (print, {}), {"world_sise": 2}),
        (ValueError, "min_size=3 is more than max_size=2", (print, {}), {"min_size": 3, "max_size": 2}),
    ]:
        with pytest.raises(kind, match=reason):
            nc.elastic(*args, tracker="127.0.0.1:1", **options)
    with pytest.raises(ValueError, match="starts with 1 ranks"):
        nc.elastic(print, {}, min_size=2)


@pytest.mark.slow
def test_of_a_split_network_one_side_goes_on_and_takes_a_newcomer(make_hosts, workers, tmp_path):
    hosts = make_hosts(3)
    workers.env = hosts.tracker()[1]
    workers.start_world(3, _count, tmp_path, prefixes=[hosts.prefix(host) for host in (0, 1, 1)])
    _await_sizes(tmp_path, 3)
    hosts.cut(0)
    workers.start(_count, tmp_path, prefix=hosts.prefix(2))
    assert "the network may be split" in str(workers.result(0))
    wait_until(lambda: list(tmp_path.glob("sizes-3-2-3")))
    assert _finish(workers, 1, 2, 3) == [3, 2, 3] and not list(tmp_path.glob("sizes-3-1*"))


@pytest.mark.slow
def test_a_pytorch_model_and_its_optimizer_train_as_in_one_process(workers, tmp_path):
    def train(is_alone):
        import torch

        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 2).double(), torch.randn(12, 4).double()
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

        def step(comm, state):
            optimizer.zero_grad()
            model(x[comm.rank :: comm.world_size]).square().sum().backward()
            comm.allreduce([p.grad for p in model.parameters()])
            optimizer.step()
            schedule.step()
            state["steps"] += 1
            if state["steps"] == 4 and comm.world_size == 2 and _slot() == 0:
                _die()
            if state["steps"] == 6 and not is_alone:
                wait_until((tmp_path / "waiting").exists)
            return state["steps"] == 12

        nc.elastic(step, {"model": model, "optimizer": optimizer, "schedule": schedule, "steps": 0})
        return model.weight.detach().numpy()

    workers.start_world(2, train, False)
    workers.processes[0].wait(120)
    workers.start(train, False)
    workers.await_running(1)
    (tmp_path / "waiting").touch()
    for weights in workers.results(1, 2):
        np.testing.assert_allclose(weights, train(True), rtol=1e-9)
