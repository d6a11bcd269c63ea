"""Back ends as plug-ins, and the conformance suite."""

import concurrent.futures
import datetime
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.launch.torch import TrackerStore


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target, source = tmp_path_factory.mktemp("plugin"), Path(__file__).with_name("plugin")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--target",
        target,
        source,
    ]
    subprocess.run(pip, check=True, capture_output=True)
    return target


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sockets", "gloo"])
def test_a_back_end_passes_the_conformance_suite(installed, tmp_path, backend):
    env = os.environ | {"NUMBACOLL_BACKEND": backend, "PYTHONPATH": str(installed)}
    line = [sys.executable, "-m", "pytest", "-q", "--pyargs", "numbacoll.testing.conformance"]
    result = subprocess.run(line, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "9 passed" in result.stdout, result.stdout


def test_a_plug_in_can_serve_a_device_of_its_own(installed, monkeypatch, run_ranks):
    monkeypatch.syspath_prepend(installed)
    from numbacoll_sockets import AcceleratorArray

    def work(comm):
        x, out = AcceleratorArray(np.full(3, comm.rank + 1.0)), AcceleratorArray(np.zeros((2, 3)))
        with pytest.raises(TypeError, match="only the back end's own allreduce"):
            comm.allreduce(x)
        with pytest.raises(TypeError, match="cannot copy arrays on dlpack:12"):
            comm.isend(x, dst=1 - comm.rank)
        with pytest.raises(TypeError, match="cannot copy arrays on dlpack:12"):
            comm.irecv(src=1 - comm.rank, out=x)
        return comm.allgather(x, out=out).memory[:, 0].tolist()

    assert run_ranks(work, 2, threads=True, backend="accelerator", device=0) == [[1, 2]] * 2
    with nc.init() as comm, pytest.raises(TypeError, match="needs a plug-in"):
        comm.allreduce(AcceleratorArray(np.ones(1)))


@pytest.mark.slow
def test_torch_distributed_joins_through_the_tracker(run_ranks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(comm):
        import torch
        import torch.distributed as dist

        store = TrackerStore(job="torch")
        dist.init_process_group("gloo", store=store, rank=store.rank, world_size=store.world_size)
        dist.all_reduce(x := torch.ones(3))
        dist.all_reduce(x, group=dist.new_group([0, 1]))
        dist.destroy_process_group()
        return store.rank, x.tolist()

    assert run_ranks(work, 2) == [(0, [4] * 3), (1, [4] * 3)]


def test_the_store_works_through_pytorchs_own_wrappers():
    import torch.distributed as dist

    tracker_store = TrackerStore(timeout=5)
    store = dist.PrefixStore("p", tracker_store)
    store.set("key", "value")
    store.append("key", "!")
    assert (store.get("key"), store.add("n", 2), store.add("n", 3), store.num_keys()) == (b"value!", 2, 5, 2)
    assert store.compare_set("key", "value!", "new") == b"new" and store.multi_get(["key", "n"]) == [
        b"new",
        b"5",
    ]
    assert store.delete_key("key") and not store.check(["key"]) and store.check(["n"])
    tracker_store.close()


def test_the_store_keeps_pytorchs_contract_for_timeouts_clones_and_queues():
    import torch.distributed as dist

    tracker_store = TrackerStore(timeout=5)
    tracker_store.set_timeout(datetime.timedelta(seconds=0.05))
    for call in (lambda: tracker_store.wait(["absent"]), lambda: tracker_store.queue_pop("absent")):
        with pytest.raises(dist.DistStoreError, match="absent"):
            call()
    with pytest.raises(dist.QueueEmptyError):
        tracker_store.queue_pop("absent", block=False)
    tracker_store.set_timeout(datetime.timedelta(seconds=20))
    store = dist.PrefixStore("p", tracker_store)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(store.clone().get, "late")
        store.multi_set(["early", "late"], ["1", "2"])
        assert waiting.result() == b"2"
    assert sorted(tracker_store.list_keys()) == ["p/early", "p/late"]
    for value in ("a", "", "c"):
        tracker_store.queue_push("queue", value)
    assert tracker_store.queue_len("queue") == 3
    assert [tracker_store.queue_pop("queue") for _ in range(3)] == [b"a", b"", b"c"]
    # The manual says that PyTorch's wrappers pass neither of these on to a store written in Python.
    for call in (store.list_keys, lambda: store.queue_push("queue", "d")):
        with pytest.raises(NotImplementedError):
            call()
    tracker_store.close()
