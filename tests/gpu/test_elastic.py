"""`nc.elastic` with its state on GPUs."""

import os

import numpy as np
import pytest

import gpu_arrays
import numbacoll as nc


def _work():
    import cupy

    os.environ["NCCL_HOSTID"] = f"pid{os.getpid()}"  # so that ranks may share a GPU
    cupy.cuda.Device(0).use()

    def step(comm, state):
        nc.scaled_add(state["total"], ones)
        if state["steps"] == 3 and os.environ.get("NUMBACOLL_RANK") == "0":
            os._exit(0)
        comm.allreduce_scaled_add(state["total"], ones, op="avg")
        state["steps"] += 1
        state["on the host"] += 1
        state.setdefault("late", ones.copy())
        return None in (comm.parent_ranks or [])

    ones, total = gpu_arrays.up(np.ones(1000, np.float32)), gpu_arrays.up(np.zeros(1000, np.float32))
    state = nc.elastic(step, {"total": total, "on the host": np.zeros(2), "steps": 0}, device=0)
    assert state["total"] is total and (gpu_arrays.down(state["late"]) == 1).all()
    return set(gpu_arrays.down(total) / state["steps"]), set(state["on the host"] / state["steps"])


@pytest.mark.slow
def test_a_survivor_goes_back_and_a_newcomer_gets_the_state(device, workers):
    workers.start_world(2, _work)
    workers.processes[0].wait(120)
    workers.start(_work)
    assert workers.results(1, 2) == [({2}, {1})] * 2


def _shard(folder):
    import cupy

    os.environ["NCCL_HOSTID"] = f"pid{os.getpid()}"
    cupy.cuda.Device(0).use()
    slot = int(os.environ.get("NUMBACOLL_RANK", 0))

    def step(comm, state):
        nc.scaled_add(state["rows"], gpu_arrays.up(np.ones(state["rows"].shape, np.float32)))
        if state["steps"] == 3 and comm.world_size == 2 and slot == 0:
            os._exit(0)
        state["steps"] += 1
        return state["steps"] == 6

    rows = gpu_arrays.up(np.full((5, 2), 100 * slot, np.float32))
    state = nc.elastic(step, {"rows": rows, "steps": 0}, sharded=["rows"], checkpoint=folder, device=0)
    return type(state["rows"]) is cupy.ndarray and gpu_arrays.down(state["rows"]).tolist()


@pytest.mark.slow
def test_sharded_rows_outlive_their_rank_and_reach_a_checkpoint(device, workers, tmp_path):
    workers.start_world(2, _shard, tmp_path / "saved")
    expected = [[6, 6]] * 5 + [[106, 106]] * 5
    assert workers.result(1) == nc.load_checkpoint(tmp_path / "saved")["rows"].tolist() == expected
