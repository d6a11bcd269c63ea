"""What crosses the network, and which addresses and ports it uses."""

import itertools
import subprocess
import sys

import numpy as np
import psutil
import pytest

import numbacoll as nc
from numbacoll_tracker import Tracker


def _sent():
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


@pytest.mark.slow
@pytest.mark.parametrize(("count", "each"), [(2, 2), (3, 2), (4, 1)])
def test_a_host_sends_little_more_than_the_least_possible(make_hosts, start_ranks, count, each):
    def work(comm):
        x = comm.allreduce(np.ones(8 << 20, np.float32))
        comm.barrier()
        before = _sent()
        comm.barrier()
        comm.allreduce(x)
        comm.barrier()
        assert (x == comm.world_size**2).all()
        return (_sent() - before) / x.nbytes / (2 * (count - 1) / count)

    hosts = make_hosts(count)
    prefixes = [hosts.prefix(rank // each) for rank in range(count * each)]
    ratios = start_ranks(work, count * each, env=hosts.tracker()[1], prefixes=prefixes).results()
    print(ratios)
    assert all(0.99 < ratio < 1.1 for ratio in ratios)


def _total(comm):
    return comm.allreduce(np.ones(100_000))[0]


def test_ipv6(start_ranks):
    with Tracker("::1") as tracker:
        assert tracker.address.startswith("[::1]:")
        assert start_ranks(_total, 2, env=tracker.worker_env(), backend="tcp").results() == [2, 2]


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::"])
def test_a_worker_whose_host_name_is_loopback_can_still_be_reached(make_hosts, start_ranks, wildcard):
    hosts = make_hosts(2)
    _, env = hosts.tracker("--host", wildcard, "--advertise", hosts.address(0), host=0)
    address, _, port = env["NUMBACOLL_TRACKER"].partition(":")
    assert address == hosts.address(0)
    prefixes = [hosts.prefix(0), hosts.prefix(1)]
    beside = start_ranks(_total, 2, env=env, ranks=[0], prefixes=prefixes, tracker=f"127.0.1.1:{port}")
    remote = start_ranks(_total, 2, env=env, ranks=[1], prefixes=prefixes)
    assert beside.results() + remote.results() == [2, 2]


def test_workers_listen_on_the_chosen_interface_and_ports(make_hosts, start_ranks):
    def work(comm):
        with comm.split(0) as second:
            assert _total(second) == 3
            return [tuple(c.laddr) for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN"]

    hosts = make_hosts(2)
    for host in (0, 1):
        second = ["ip", "addr", "add", f"10.78.0.{host + 1}/24", "dev", "eth0", "label", "eth0:1"]
        subprocess.run([*hosts.prefix(host), *second], check=True)
    env = hosts.tracker()[1] | {"NUMBACOLL_PORTS": "7000-7003"}
    listening = start_ranks(
        work, 3, env=env, prefixes=[hosts.prefix(h) for h in (0, 0, 1)], interface="eth0:1"
    ).results()
    assert sorted(itertools.chain(*listening)) == [
        ("10.78.0.1", 7000),
        ("10.78.0.1", 7001),
        ("10.78.0.2", 7000),
    ]


def test_bad_interfaces_and_ports_are_named():
    with pytest.raises(ValueError, match=r"interface 'nosuch0' has no address.* lo"):
        nc.init(interface="nosuch0")
    with pytest.raises(ValueError, match="first and last of a range"):
        nc.init(ports="9-3")
    with Tracker(world_size=1) as tracker, pytest.raises(nc.RendezvousError, match="already in use"):
        port = int(tracker.address.split(":")[1])
        nc.init(**tracker.worker_args(), ports=(port, port))


def test_shm_refuses_ranks_that_share_no_memory(on_hosts):
    for _ in range(10):
        with pytest.raises(nc.RendezvousError, match="'shm' needs one host") as caught:
            on_hosts("aab", _total, backend="shm")
        assert "broke up" not in "".join(caught.value.__notes__)


def test_a_small_dev_shm_does_not_matter(script):
    path = script(
        "with nc.init() as comm:\n    x = comm.empty(40 << 20, 'f4'); x[:] = 1\n"
        "    print(comm.allreduce(x).min(), os.listdir('/dev/shm'))"
    )
    shell = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "-"]
    if subprocess.run([*shell, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not permitted")
    result = subprocess.run(
        [*shell, sys.executable, "-m", "numbacoll", "run", "-n", "2", path], capture_output=True, text=True
    )
    assert sorted(result.stdout.splitlines()) == ["[0] 2.0 []", "[1] 2.0 []"], result.stderr
