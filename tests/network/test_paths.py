"""Paths between live hosts that are broken, one-way or one of several."""

import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.control import call_backs, liveness
from ranks import wait_until

slow = pytest.mark.slow


def _ip(hosts, host, line):
    subprocess.run([*hosts.prefix(host), "ip", *line.split()], check=True)


def _cut(hosts, a, b):
    for one, other in ((a, b), (b, a)):
        _ip(hosts, one, f"neigh replace {hosts.address(other)} lladdr 02:00:00:00:00:99 dev eth0")


@pytest.fixture
def after(start_ranks, tmp_path):
    """`after(hosts, trouble, call)` gives each rank's error from a call that follows the trouble."""

    def run(hosts, trouble, call, **options):
        def work(comm):
            call(comm)
            comm.barrier()
            (tmp_path / str(comm.rank)).touch()
            wait_until((tmp_path / "go").exists)
            try:
                call(comm)
                return comm.barrier()
            except nc.RankFailedError as error:
                return list(error.ranks), str(error)

        size, env = len(hosts.names), hosts.tracker()[1]
        ranks = start_ranks(work, size, env=env, prefixes=list(map(hosts.prefix, range(size))), **options)
        wait_until(lambda: len(os.listdir(tmp_path)) == size)
        trouble((tmp_path / "go").touch)
        return ranks.results()

    return run


def _large(comm):
    assert (comm.allreduce(np.ones(1 << 18, np.float32)) == comm.world_size).all()


@slow
@pytest.mark.parametrize("kind", ["collective", "message"])
def test_a_cut_between_two_hosts_with_no_control_link_names_both(make_hosts, after, kind):
    def trouble(go):
        _cut(hosts, 0, 3)
        go()

    def message(comm):
        if comm.rank in (0, 3):
            comm.send(np.ones(3), 3) if comm.rank == 0 else comm.recv(None, 0)

    assert 3 not in liveness._linked(0, 6)
    hosts = make_hosts(6)
    for ranks, text in after(hosts, trouble, _large if kind == "collective" else message, silence=3):
        assert ranks == [0, 3] and "has carried nothing for 3 s; check the firewalls" in text


@slow
def test_a_path_that_drops_large_packets_is_named_with_the_mtu(make_hosts, after):
    def trouble(go):
        for host in range(2):
            _ip(hosts, None, f"link set port{host} mtu 1400")
        go()

    hosts = make_hosts(2)
    for host in range(2):
        _ip(hosts, host, "link set eth0 gso_max_segs 1")
    for ranks, text in after(hosts, trouble, _large, silence=3):
        assert ranks == [0, 1] and "packets of 1500 bytes, the MTU" in text


@slow
def test_an_outage_within_the_silence_does_no_harm(make_hosts, after):
    def trouble(go):
        hosts.cut(1)
        go()
        time.sleep(11.5)
        hosts.cut(1, restore=True)

    hosts = make_hosts(2)
    assert after(hosts, trouble, _large, silence=40) == [None, None]


@slow
def test_a_peer_that_is_only_slow_to_read_is_no_stall(make_hosts, start_ranks):
    def work(comm):
        x = np.ones(16 << 20, np.uint8)
        comm.sendrecv(x, 1 - comm.rank, None, 1 - comm.rank)
        if comm.rank == 0:
            return comm.send(x, 1)
        posted = comm.irecv(x, 0)
        for _ in range(3):
            time.sleep(0.05)
            posted.done()
        time.sleep(8)
        return int(posted.wait().sum())

    hosts = make_hosts(2)
    ranks = start_ranks(
        work, 2, env=hosts.tracker()[1], prefixes=[hosts.prefix(0), hosts.prefix(1)], silence=2
    )
    assert ranks.results() == [None, 16 << 20]


@slow
@pytest.mark.parametrize("hidden", [0, 4])
def test_a_host_that_cannot_be_dialled_takes_part_in_everything(make_hosts, start_ranks, hidden):
    def work(comm):
        _large(comm)
        if comm.rank == hidden:
            assert sorted(int(comm.recv(None, nc.ANY)[0]) for _ in range(5)) == sorted({*range(6)} - {hidden})
        else:
            comm.send(np.array([comm.rank]), hidden)
        comm.barrier()
        if comm.rank == 5:
            os._exit(0)
        with pytest.raises(nc.RankFailedError, match=r"rank 5 .* died"):
            comm.barrier()
        with comm.shrink() as smaller:
            _large(smaller)
            return smaller.world_size

    hosts = make_hosts(6)
    _ip(hosts, hidden, "rule add sport 7000-7099 blackhole")  # so its listeners' answers go nowhere
    ranks = start_ranks(
        work, 6, env=hosts.tracker()[1], prefixes=list(map(hosts.prefix, range(6))), ports="7000-7099"
    )
    assert ranks.results(*range(5)) == [5] * 5


@slow
@pytest.mark.parametrize("interface", [None, "eth1"])
def test_a_host_is_reached_at_its_other_address_or_the_error_gives_the_remedy(
    make_hosts, start_ranks, interface
):
    hosts = make_hosts(2)
    env = hosts.tracker()[1] | {"NUMBACOLL_INTERFACE": interface or ""}
    for host in range(2):  # each reaches the tracker over a network of its own
        _ip(hosts, None, f"link add own{host} up type veth peer eth1 netns {hosts.names[host]}")
        _ip(hosts, None, f"addr add 10.78.{host}.1/24 dev own{host}")
        for line in (
            f"addr add 10.78.{host}.2/24 dev eth1",
            "link set eth1 up",
            f"route add {hosts.SWITCH} via 10.78.{host}.1",
        ):
            _ip(hosts, host, line)
    ranks = start_ranks(_large, 2, env=env, prefixes=[hosts.prefix(0), hosts.prefix(1)], silence=3)
    if not interface:
        assert ranks.results() == [None, None]
        return
    with pytest.raises(
        AssertionError, match=r"cannot be reached from rank 1 .* at 10\.78\.0\.2:.*NUMBACOLL_INTERFACE"
    ):
        ranks.result(1)


@slow
def test_an_elastic_job_ends_if_a_path_stays_broken(make_hosts, tmp_path):
    program = f"""
import pathlib, numpy as np, numbacoll as nc
def step(comm, state):
    comm.allreduce(np.ones(1 << 18))
    pathlib.Path({str(tmp_path / "running")!r}).touch()
nc.elastic(step, {{}}, world_size=2, silence=2)
"""
    hosts = make_hosts(2)
    env = os.environ | hosts.tracker()[1]
    for host in range(2):
        _ip(hosts, host, "link set eth0 gso_max_segs 1")
    line = [sys.executable, "-c", program]
    ranks = [
        subprocess.Popen([*hosts.prefix(h), *line], env=env, stderr=subprocess.PIPE, text=True)
        for h in range(2)
    ]
    try:
        wait_until((tmp_path / "running").exists)
        for host in range(2):
            _ip(hosts, None, f"link set port{host} mtu 1400")
        said = [rank.communicate(timeout=60)[1].splitlines()[-1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all("the link between" in text for text in said), said


@pytest.mark.parametrize("size", [2, 7, 16, 100, 1000])
def test_a_request_to_call_back_finds_any_rank_in_few_hops(size):
    rng = random.Random(size)
    for _ in range(50):
        (rank, target), sender, hops = rng.sample(range(size), 2), None, 0
        while rank != target:
            linked = set(liveness._linked(rank, size)) - {sender}
            sender, rank, hops = rank, call_backs.next_hop(rank, target, linked), hops + 1
            assert hops <= 2 * size.bit_length()
