"""What a world learns of its network, and what it does with its sockets."""

import resource
import socket
import subprocess
import threading

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.transport import geography
from numbacoll.transport.geography import HostReport
from numbacoll.transport.tcp import connect
from numbacoll_tracker import server
from shaping import Links, ShapedHosts


def _sites(milliseconds, names=None):
    reports = [
        HostReport((names or [0] * 9)[a], 1e9, {b: ms / 1000 for b, ms in enumerate(row) if ms})
        for a, row in enumerate(milliseconds)
    ]
    return geography.agreed(reports, range(len(reports))).sites


@pytest.mark.parametrize(
    ("near", "far", "sites"),
    [(0.05, 40, (0, 1, 0, 1)), (0.05, 1.5, (0,) * 4), (40, 45, (0,) * 4), (10, 150, (0, 1, 0, 1))],
)
def test_hosts_that_are_much_nearer_than_others_are_a_site(near, far, sites):
    assert _sites([[(a != b) * (far if (a ^ b) & 1 else near) for b in range(4)] for a in range(4)]) == sites


def test_one_slow_round_trip_does_not_part_a_site():
    assert _sites([[0, 0.1, 30], [0.1, 0, 0.1], [30, 0.1, 0]]) == (0, 0, 0)


def test_names_decide_and_a_host_with_none_takes_a_near_hosts():
    trips = [[(a != b) * (0.1 if a // 3 == b // 3 else 40) for b in range(6)] for a in range(6)]
    assert _sites(trips, [7, 8, 0, 0, 0, 0]) == (0, 1, 0, 2, 2, 2)
    assert _sites(trips, [0, 7, 0, 0, 0, 7]) == (0,) * 6


def _sum_and_site(comm):
    inputs = [model.values(rank, (90_001,), "bfloat16") for rank in range(comm.world_size)]
    model.assert_same(comm.allreduce(inputs[comm.rank].copy()), model.reduced(inputs, "sum"))
    return comm.site


def test_named_sites_last_through_split_and_shrink(on_hosts, monkeypatch):
    names = ["Zürich", " east ", "Zürich\n", "east", "east"]

    class Environment:
        def get(self, key, default):
            return names[int(threading.current_thread().name.split()[1])]

    monkeypatch.setattr(geography, "os", type("os", (), vars(geography.os) | {"environ": Environment()}))

    def work(comm):
        with comm.split(0, key=-comm.rank) as turned, comm.split(comm.site) as own:
            sites = [_sum_and_site(each) for each in (comm, turned, own)]
        with comm.shrink() as again:
            return [*sites, _sum_and_site(again)]

    assert on_hosts("abcdd", work) == [[site, 1 - site, 0, site] for site in (0, 1, 0, 1, 1)]


@pytest.mark.slow
def test_sites_are_found_from_round_trips_and_bulk_crosses_once(start_ranks):
    if reason := (links := Links(4, 0, 10, site_rate=1000)).unavailable():
        pytest.skip(reason)

    def work(comm):
        site, sockets = _sum_and_site(comm), comm._dispatcher.connections.fabric.connector.sockets
        before = [sockets[2 * peer].sent for peer in range(4)]
        comm.allreduce(np.ones(1 << 18, np.float32))
        return site, sum(sockets[2 * peer].sent - before[peer] for peer in range(4) if peer // 2 != site)

    with ShapedHosts(links) as hosts:
        prefixes = list(map(hosts.prefix, range(4)))
        sites, sent = zip(*start_ranks(work, 4, env=hosts.tracker(), prefixes=prefixes).results())
    assert sites == (0, 0, 1, 1) and sum(sent) == pytest.approx(2 << 20, rel=0.01)


@pytest.mark.slow
def test_a_socket_takes_bbr_once_it_has_bulk_to_carry(make_hosts, start_ranks):
    def work(comm):
        sock, seen = comm._dispatcher.connections.fabric.connector._for_collectives(1 - comm.rank), []
        for count in (100, 1 << 20):
            comm.allreduce(np.ones(count))
            seen.append(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0"))
        return seen

    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        except OSError:
            pytest.skip("the system does not allow BBR")
    hosts = make_hosts(2)
    for prefix in (prefixes := [hosts.prefix(0), hosts.prefix(1)]):
        subprocess.run([*prefix, "sysctl", "-qw", "net.ipv4.tcp_congestion_control=reno"], check=True)
    results = start_ranks(work, 2, env=hosts.tracker()[1], prefixes=prefixes).results()
    assert results == [[b"reno", b"bbr"]] * 2


def test_a_world_too_large_to_be_introduced_passes_its_addresses_on(on_hosts, monkeypatch):
    monkeypatch.setattr(server, "MOST_INTRODUCED", 4)
    assert on_hosts("aabbccddeeff", _sum_and_site) == [0] * 12


def test_a_world_of_many_ranks_raises_the_limit_of_descriptors(run_ranks):
    def work(comm):
        connect._MANY_RANKS, hard = 1, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard))
        with nc.init(rank=comm.rank, world_size=2, job="many", backend="tcp"):
            return resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(1028, hard)

    assert run_ranks(work, 2) == [True] * 2
