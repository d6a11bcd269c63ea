"""Real Dask and Ray clusters. Each has a network namespace, since they listen beyond loopback."""

import subprocess
import sys

import pytest

SHARED = """
import pytest

def total(comm, step):
    return comm.rank, os.getpid(), comm.allreduce(np.full(2, comm.rank * step)).tolist()

def fail(comm):
    comm.allreduce(1 / (comm.rank - 1))

def die(comm):
    os._exit(1) if comm.rank == 1 else comm.barrier()

def check(run):
    ranks, pids, totals = zip(*run(total, 10))
    assert ranks == (0, 1, 2) and len(set(pids)) == 3 and totals == ([30, 30],) * 3
    with pytest.raises(ZeroDivisionError) as caught:
        run(fail)
    assert "Raised on rank 1" in caught.value.__notes__[0]
    with pytest.raises(nc.RankFailedError, match="rank 1 was lost") as caught:
        run(die)
    assert caught.value.ranks == [1]
    print("checked", caught.value)
"""

DASK = """
import asyncio, dask.array, distributed, psutil
from numbacoll.launch.dask import run

def summed(comm, parts):
    value = comm.allreduce(sum(int(part.sum()) for part in parts))
    return len(parts), value, distributed.get_worker().address

if __name__ == "__main__":
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(n_workers=3, **options) as client:
        numbers = dask.array.arange(1000, chunks=100).persist()
        distributed.wait(numbers)
        held = client.has_what()
        for count, value, worker in run(client, summed, partitions=numbers):
            assert value == 499_500 and count == len(held[worker])
        check(lambda *args: run(client, *args))

    async def behind_a_contact_address():
        async with distributed.Scheduler(host="127.0.0.1", dashboard_address=None) as scheduler:
            addresses = {"host": "0.0.0.0", "port": 7001, "contact_address": "tcp://127.0.0.9:7001"}
            async with distributed.Worker(scheduler.address, dashboard_address=None, **addresses):
                await asyncio.to_thread(meet, scheduler.address)

    def meet(address):
        with distributed.Client(address) as client:
            (found,) = run(client, lambda comm: psutil.net_connections())
        listening = {c.laddr.ip for c in found if c.status == "LISTEN"}
        assert listening and "127.0.0.9" not in listening, listening

    asyncio.run(behind_a_contact_address())
"""

RAY = """
import ray
from numbacoll.launch.ray import run

ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="10.77.0.1")
with pytest.raises(nc.RendezvousError, match="no room for 4 ranks"):
    run(total, 4, 1, timeout=1)
check(lambda fn, *args: run(fn, 3, *args))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "named"), [(DASK, "Dask worker, tcp://"), (RAY, "Ray actor")], ids=["dask", "ray"]
)
def test_ranks_run_in_order_and_a_lost_worker_is_named(make_hosts, script, monkeypatch, program, named):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    line = [*make_hosts(1).prefix(0), sys.executable, script(SHARED + program)]
    result = subprocess.run(line, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0 and f"checked rank 1 was lost with its {named}" in result.stdout, (
        result.stderr[-5000:]
    )
