"""`numbacoll status` with no address, and for communicators from `split`."""

import json
import os
import signal
import socket
import time

import pytest

from numbacoll.control import status_socket
from numbacoll_tracker import protocol
from ranks import command, wait_until


def _stuck_in_a_split(comm):
    half = comm.split(comm.rank // 2, -comm.rank)
    quarter = half.split(7)
    time.sleep(300) if comm.rank in (0, 1, 3) else quarter.barrier()


def _jobs(name, *args, **options):
    jobs = json.loads(command("status", "--json", *args, **options).stdout)["jobs"]
    return [job for job in jobs if job["job"] == name]


@pytest.mark.slow
@pytest.mark.parametrize("through_tracker", [False, True])
def test_a_rank_that_is_blocked_in_a_split_shows_as_waiting(daemon, start_ranks, through_tracker):
    name, env = f"a\n\x1b[2J{os.urandom(4).hex()}", daemon[1]
    pids = [p.pid for p in start_ranks(_stuck_in_a_split, 4, env=env, job=name).processes.values()]
    args, env = ([env["NUMBACOLL_TRACKER"]], env) if through_tracker else ([], None)

    def blocked():
        jobs = _jobs(name, *args, env=env)
        return [job for job in jobs if len(job["communicators"]) == 4 and str(job).count("barrier") == 6]

    (job,) = wait_until(blocked)
    label = "split #1 (color 7) of split #1 (color 1)"
    assert [rank["state"].split(",")[0] for rank in job["ranks"]] == ["running"] * 2 + [
        f"waiting in {label}",
        "running",
    ]
    (quarter,) = (entry for entry in job["communicators"] if entry["name"] == label)
    assert [rank["pid"] for rank in quarter["ranks"]] == [pids[3], pids[2]] and quarter["waiting_for"] == [0]

    os.kill(pids[3], signal.SIGSTOP)
    text = command("status", *args, env=env).stdout
    assert (
        f"\n  {label}, 2 of 2 ranks\n    rank 0 ({socket.gethostname()}, pid {pids[3]}): not answering"
        in text
    )
    assert "waiting in #1: barrier()\n    not arrived: rank 0" in text and "\x1b" not in text


def test_a_job_that_is_forming_and_one_that_is_stopped_are_shown(start_ranks):
    name = os.urandom(4).hex()
    pid = start_ranks(lambda comm: None, 3, ranks=[1], job=name).processes[1].pid
    (job,) = wait_until(lambda: _jobs(name))
    assert (job["state"], job["waiting_for"], job["ranks"][0]["pid"]) == ("forming", [0, 2], pid)
    os.kill(pid, signal.SIGSTOP)
    assert f"pid {pid} is not answering" in command("status").stdout


@pytest.mark.slow
def test_the_ranks_of_other_hosts_are_asked_through_a_local_one(make_hosts, start_ranks):
    hosts = make_hosts(3)
    assert command("status", prefix=hosts.prefix(0)).stdout == "no jobs\n"
    prefixes = [hosts.prefix(0), hosts.prefix(1)]
    start_ranks(
        lambda comm: (comm.rank and time.sleep(300)) or comm.barrier(),
        2,
        env=hosts.tracker()[1],
        prefixes=prefixes,
    )
    wait_until(lambda: "barrier()\n  rank 1" in command("status", prefix=hosts.prefix(0)).stdout)
    assert command("status", prefix=hosts.prefix(2)).stdout == "no jobs\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="it must become another user")
def test_another_user_gets_no_answer(start_ranks):
    pid = start_ranks(lambda comm: time.sleep(300), 1).processes[0].pid
    (address,) = wait_until(lambda: [a for a, owner in status_socket.on_this_host().items() if owner == pid])

    def answer(user):
        with socket.socket(socket.AF_UNIX) as peer:
            os.seteuid(user)
            try:
                peer.connect(address)
            finally:
                os.seteuid(0)
            try:
                peer.sendall(protocol.encode({}))
                return peer.recv(4)
            except ConnectionError:
                return b""

    assert (answer(0), answer(65534)) == (protocol.MAGIC, b"")
