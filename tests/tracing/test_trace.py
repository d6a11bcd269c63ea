"""The trace: what is in it, its clock, and its file."""

import collections
import contextlib
import fcntl
import itertools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.tracing import events, file
from ranks import command, wait_until


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBACOLL_TRACE", str(path := tmp_path / "trace.json"))
    return path


def _tracks(path):
    """Each lane's calls, by its rank and name. They never overlap."""
    everything, tracks = json.loads(path.read_text()), collections.defaultdict(list)
    names = {
        e["tid"]: (e["args"]["rank"], e["args"]["name"]) for e in everything if e["name"] == "thread_name"
    }
    for event in everything:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)
    for calls in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(calls))
    return tracks


def _marks(trace):
    return [event["name"] for event in json.loads(trace.read_text()) if event["ph"] == "i"]


def _brief(calls):
    return [(call["name"], call["args"]["bytes"], call["args"].get("n")) for call in calls]


def test_every_door_leaves_each_call_once(run_ranks, trace):
    def work(comm):
        import numba

        @numba.njit
        def compiled(comm, x, y):
            comm.allreduce(x)
            comm.allreduce(x, "max")
            comm.sendrecv(x, 1 - comm.rank, y, 1 - comm.rank)

        x, peer = np.ones(4), 1 - comm.rank
        comm.allreduce({"a": x, "b": np.ones(100_000)})
        comm.iallreduce(x).wait()
        compiled(comm, x, x.copy())
        large = np.ones(100_000)
        nc.wait_all([comm.irecv(large.copy(), peer), comm.isend(large, peer)])
        with pytest.raises(nc.MismatchError):
            comm.broadcast(x, root=comm.rank)
        with comm.split(0) as part:
            part.barrier()

    run_ranks(work, 2)
    tracks = _tracks(trace)
    for rank in range(2):
        world = f"world, as rank {rank} of 2"
        assert [call for call in _brief(tracks[rank, world]) if call[0] != "wait"] == [
            *[("allreduce", 800_032, 1), ("allreduce", 32, 3), ("allreduce", 32, 4), ("sendrecv", 32, None)],
            *[("irecv", 800_000, None), ("isend", 800_000, None), ("broadcast", 32, None), ("split", 0, 6)],
        ]
        assert [call["name"] for call in tracks[rank, world] if "failed" in call["args"]] == ["broadcast"]
        assert _brief(tracks[rank, f"{world}, in the background"]) == [("allreduce", 32, 2)]
        assert _brief(tracks[rank, "split #6 (color 0)"]) == [("barrier", 0, 1)]


@pytest.mark.slow
def test_pytorchs_calls_are_in_it(run_ranks, trace, tmp_path):
    def work(comm):
        import torch
        import torch.distributed as dist

        dist.init_process_group("numbacoll", f"file://{tmp_path}/store", rank=comm.rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(9, 1))
        model(torch.ones(9)).backward()
        dist.send(torch.ones(5), 0) if comm.rank else dist.recv(torch.ones(5), 1)
        dist.destroy_process_group()

    run_ranks(work, 2)
    calls = [call[:2] for calls in _tracks(trace).values() for call in _brief(calls)]
    assert calls.count(("all_reduce", 40)) == 2 and {("isend", 20), ("irecv", 20)} <= set(calls)


@pytest.mark.slow
def test_a_long_run_loses_nothing_in_bounded_memory_and_names_stay_text(run_ranks, trace):
    count, name = 20 * events.EVENTS + 7, 'a"}},\n\x1b[2J\\'

    def work(comm):
        for round in range(count):
            if round == 2 * events.EVENTS:
                before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            comm.barrier()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    assert max(run_ranks(work, 2, job=name)) < 2048  # KiB
    for calls in _tracks(trace).values():
        assert [call["args"]["n"] for call in calls] == list(range(1, count + 1))
    report = command("report", trace).stdout
    assert r'of job a"}},\n\x1b[2J' in report and "\x1b" not in report


def test_clocks_are_lined_up_though_the_hosts_disagree(workers, trace):
    shifted = ["unshare", "--time", "--monotonic", "1000"]
    if not shutil.which("unshare") or subprocess.run([*shifted, "true"]).returncode:
        pytest.skip("there are no time namespaces here")

    def work():
        real = time.time_ns
        time.time_ns = lambda: real() + int(os.environ["NUMBACOLL_RANK"]) * 10**12
        with nc.init() as comm:
            for _ in range(20):
                time.sleep(0.02 * (comm.rank == 1))
                comm.barrier()

    workers.start_world(3, work, prefixes=[[], shifted, []])
    assert workers.results(0, 1, 2) == [None] * 3
    for calls in zip(*_tracks(trace).values(), strict=True):  # no barrier ends before all have begun it
        assert max(call["ts"] for call in calls) < min(call["ts"] + call["dur"] for call in calls) + 10_000


def test_what_a_killed_rank_has_written_is_kept_with_the_story_of_its_death(start_ranks, trace):
    def work(comm):
        comm.barrier()
        time.sleep(300 * comm.rank)
        with pytest.raises(nc.RankFailedError):
            comm.barrier()
        comm.shrink(min_size=1).close()

    ranks = start_ranks(work, 2)
    wait_until(lambda: trace.exists() and trace.read_text().count('"barrier"') == 2)
    ranks.processes[1].kill()
    ranks.result(0)
    assert _brief(_tracks(trace)[1, "world, as rank 1 of 2"]) == [("barrier", 0, 1)]
    assert _marks(trace) == ["join", "join", "failure", "shrink"]


def test_a_write_that_is_torn_anywhere_is_mended_by_the_next(tmp_path):
    trace, rng = file.TraceFile(str(path := tmp_path / "trace.json")), random.Random(0)
    for count in range(200):
        before, lines = (
            path.read_bytes(),
            b"".join(file.line_of({"args": {"n": n}}) for n in range(3)) + file.END,
        )
        torn = lines[: count if count < 8 else rng.randrange(len(lines))]
        path.write_bytes(before[:-3] + torn + before[-3:][len(torn) :])
        trace.add(file.line_of({"args": {"last": count}}) + file.END, 1)
        written = json.loads(path.read_text())
        assert written[0]["name"] == "numbacoll" and written[-1] == {"args": {"last": count}}
        assert len(written) >= len(json.loads(before))


@contextlib.contextmanager
def _lock_held_by_another_process(trace):
    holder = (
        f"import fcntl; fcntl.lockf(f := open({str(trace)!r}, 'a'), {fcntl.LOCK_EX}, 1, 0); print(); input()"
    )
    with subprocess.Popen([sys.executable, "-uc", holder], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield
        process.kill()


def test_a_stopped_writer_costs_a_gap_and_no_hang(trace):
    with nc.init() as comm:
        with _lock_held_by_another_process(trace):
            for _ in range(100 * events.EVENTS):
                comm.barrier()
        comm.allreduce(1)
    (calls,) = _tracks(trace).values()
    assert calls[-1]["name"] == "allreduce" and len(calls) < 100 * events.EVENTS
    assert _marks(trace) == ["join", "gap"]


def test_a_stopped_writer_costs_no_line_of_the_log(trace):
    with nc.init() as comm, _lock_held_by_another_process(trace):
        comm._channel.job.mark("failure", "while the lock is held")
        comm._channel.job._flush_all()
    assert _marks(trace) == ["join", "failure", "gap"]


def test_a_full_disk_ends_the_trace_with_a_warning_and_the_job_goes_on(run_ranks, trace):
    def work(comm):
        comm.barrier()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.warns(RuntimeWarning, match="ends here, since it cannot be written"):
            for _ in range(20 * events.EVENTS):
                comm.barrier()

    run_ranks(work, 1)
    assert len(json.loads(trace.read_text())) > events.EVENTS


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("no/folder", "No such file"),
        (".", "Is a directory"),
        ("/dev/null", "not a regular"),
        ("script.py", "not a trace"),
    ],
)
def test_a_path_that_cannot_be_written_fails_at_the_start(monkeypatch, script, tmp_path, name, reason):
    result = command("run", "-n", 1, "--trace", tmp_path / name, path := script("print('started')"))
    assert result.returncode == 1 and not result.stdout and reason in result.stderr
    monkeypatch.setenv("NUMBACOLL_TRACE", str(tmp_path / name))
    with pytest.raises(nc.Error, match=f"cannot write the trace .*{reason}"):
        nc.init(tracker="127.0.0.1:1")
    assert "started" in (tmp_path / path).read_text()


@pytest.mark.slow
def test_a_run_replaces_an_old_trace_and_keeps_its_own_restarts(script, tmp_path):
    path = script(
        "with nc.init() as c:\n c.barrier()\nos.chdir('/')\nsys.exit(os.environ['NUMBACOLL_RESTARTS'] == '0')"
    )
    for _ in range(2):
        assert not command("run", "-n", 2, "--max-restarts", 1, "--trace", "t", path, cwd=tmp_path).returncode
        assert [event["name"] for event in json.loads((tmp_path / "t").read_text())].count("barrier") == 4


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_a_restart_by_another_launcher_adds_to_the_trace(script, tmp_path, variable):
    program = script("with nc.init() as comm: getattr(comm, sys.argv[1])(np.ones(1))")
    for count, call in zip("001", ("allgather", "allreduce", "broadcast")):
        env = os.environ | {variable: count, "NUMBACOLL_TRACE": str(tmp_path / "trace")}
        subprocess.run([sys.executable, program, call], env=env, check=True)
    events = json.loads((tmp_path / "trace").read_text())
    assert [event["name"] for event in events if event["ph"] == "X"] == ["allreduce", "broadcast"]
