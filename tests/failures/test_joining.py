"""`init`: who gets which rank, and the errors on the way."""

import asyncio
import concurrent.futures
import contextlib
import socket
import time

import pytest

import numbacoll as nc
from numbacoll.control import dialling, liveness
from numbacoll.control.node import Node
from numbacoll_tracker import Tracker, client, protocol, sockets
from numbacoll_tracker.client import Client
from ranks import wait_until


@pytest.fixture
def tracker():
    with Tracker() as tracker:
        yield tracker


@pytest.fixture
def join(tracker):
    def run(**options):
        with nc.init(**tracker.worker_args() | {"timeout": 30} | options) as comm:
            return comm.rank, comm.allreduce(1)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield lambda **options: pool.submit(run, **options)


def _waiting(tracker):
    with contextlib.closing(Client(tracker.address, tracker.worker_args()["token"], 1)) as asker:
        return sum(len(job["workers"]) for job in asker.status() if job["state"] == "forming")


def test_with_no_tracker_the_world_is_this_process():
    with nc.init() as comm:
        assert (comm.rank, comm.world_size, comm.local_rank, comm.allreduce(3)) == (0, 1, 0, 3)
    with pytest.raises(nc.RendezvousError, match="needs a tracker"):
        nc.init(world_size=2)


def test_jobs_form_side_by_side_and_a_name_is_free_again(tracker, join):
    for _ in range(2):
        futures = [
            join(job=job, world_size=size) for job, size in [("a", 2), ("b", 3), ("b", 3), ("a", 2), ("b", 3)]
        ]
        assert sorted(f.result() for f in futures) == [(0, 2), (0, 3), (1, 2), (1, 3), (2, 3)]
    tracker.wait(30)


def test_a_wrong_token_or_taken_rank_is_refused_and_the_job_goes_on(tracker, join):
    first = join(world_size=2, rank=0)
    wait_until(lambda: _waiting(tracker))
    with pytest.raises(nc.RendezvousError, match="wrong token"):
        join(world_size=2, rank=1, token="guess").result()
    with pytest.raises(nc.RendezvousError, match=r"rank 0 of job 'default' is taken \(.*pid \d+\)"):
        join(world_size=2, rank=0).result()
    assert (join(world_size=2, rank=1).result(), first.result()) == ((1, 2), (0, 2))


@pytest.mark.parametrize(
    ("other", "text"),
    [
        ({"world_size": 3}, "world_size"),
        ({"backend": "tcp"}, "backend"),
        ({"exact": True}, "exact"),
        ({"exact": False}, "differ in exact: (None .* False|False .* None)"),
        ({"rank": 1}, "mix"),
    ],
)
def test_workers_that_differ_are_all_refused(join, other, text):
    for future in [join(world_size=2), join(**{"world_size": 2} | other)]:
        with pytest.raises(nc.RendezvousError, match=text):
            future.result()


def test_a_join_timeout_names_who_is_missing(join):
    with pytest.raises(nc.RendezvousError, match=r"1 of 4 workers .* ranks 0, 2-3 did not"):
        join(world_size=4, rank=1, timeout=0.3).result()


def test_an_unreachable_tracker_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(nc.RendezvousError, match=f"cannot reach the tracker at {address}.*refused"):
            nc.init(address, world_size=2, timeout=0.2)


def test_a_worker_that_dies_while_waiting_frees_its_place(tracker, join, start_ranks):
    doomed = start_ranks(print, 2, env=tracker.worker_env(), ranks=[0])
    wait_until(lambda: _waiting(tracker))
    doomed.processes[0].kill()
    wait_until(lambda: not _waiting(tracker))
    assert [f.result() for f in [join(world_size=2, rank=r) for r in (0, 1)]] == [(0, 2), (1, 2)]


def test_a_tracker_that_stops_releases_the_waiting(tracker, join):
    waiting = join(world_size=2)
    wait_until(lambda: _waiting(tracker))
    tracker.close()
    with pytest.raises(nc.RendezvousError, match="tracker"):
        waiting.result()


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"tracker": "::1:80"}, ValueError, r"\[::1\]:port"),
        ({"tracker": "localhost"}, ValueError, "host:port"),
        ({"world_size": 0}, ValueError, "from 1 to 65536"),
        ({"world_size": 10**9}, ValueError, "from 1 to 65536"),
        ({"world_size": 2, "rank": 2}, ValueError, "out of range"),
        ({"rank": "0"}, TypeError, "rank must be an integer"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"backend": "mpi"}, ValueError, "auto, shm, tcp, nccl, gloo"),
        ({"backend": "bkcl"}, nc.Error, "Kunlun.*plug-in"),
    ],
)
def test_bad_settings_are_named(options, kind, text):
    with pytest.raises(kind, match=text):
        nc.init(**options)


def test_strangers_at_a_workers_port_are_dropped(run_ranks):
    def work(comm):
        address = "127.0.0.1", comm._channel.node.members[1 - comm.rank].port
        with socket.create_connection(address), socket.create_connection(address) as rude:
            rude.sendall(b"GET / HTTP/1.1\r\n\r\n")
            with contextlib.suppress(ConnectionResetError):
                while rude.recv(4096):
                    pass
            with pytest.raises(protocol.Refused, match="belongs to a numbacoll worker"):
                Client(sockets.format_address(*address), "", 1)
            return comm.allreduce(1)

    assert run_ranks(work, 2, threads=True, backend="tcp") == [2, 2]


def test_a_local_caller_is_served_only_with_the_worlds_key(run_ranks):
    def work(comm):
        node = comm._channel.node
        address, context = node.destination(1 - comm.rank)
        request = {"op": "status", "context": context}
        assert isinstance(address, str)
        assert "entered" in asyncio.run(dialling.ask(address, node.server.key, request))
        with pytest.raises(ConnectionError):
            asyncio.run(dialling.ask(address, b"another world's", request))
        return comm.allreduce(1)

    assert run_ranks(work, 2, threads=True) == [2, 2]


@pytest.mark.parametrize("size", [*range(2, 40), 127, 128])
def test_no_one_rank_can_cut_the_control_graph(size):
    links = {rank: set(liveness._linked(rank, size)) for rank in range(size)}
    assert all(rank in links[peer] for rank in links for peer in links[rank])
    for dead in range(size):
        reached = {(dead + 1) % size}
        while more := set().union(*(links[rank] for rank in reached)) - reached - {dead}:
            reached |= more
        assert len(reached) == size - 1


def test_a_join_that_waits_says_for_whom(tracker, join, monkeypatch, capsys):
    monkeypatch.setattr(client, "QUIET_SECONDS", 0.1)
    first, said = join(world_size=3, rank=1, tracker=f"tcp://{tracker.address}"), []
    wait_until(lambda: said.append(capsys.readouterr().err) or "\n" in "".join(said))
    assert (
        "".join(said)
        == "numbacoll: still waiting: 1 of 3 workers of job 'default' arrived; ranks 0, 2 did not\n"
    )
    join(world_size=3, rank=0), join(world_size=3, rank=2)
    assert first.result() == (1, 3)


def test_ranks_that_are_late_by_different_times_join(run_ranks, monkeypatch):
    """Rank 0 then dials its children too, so that each report of theirs comes twice."""
    place = Node.place

    def place_late(node, rank, *args):
        time.sleep({1: 1.3, 2: 1.3, 5: 2}.get(rank, 0))
        place(node, rank, *args)

    monkeypatch.setattr(Node, "place", place_late)
    assert run_ranks(lambda comm: comm.allreduce(1), 7, threads=True, timeout=20) == [7] * 7
