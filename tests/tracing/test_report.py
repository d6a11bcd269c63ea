"""`numbacoll report`."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import numbacoll as nc
from ranks import command

FIRST_FORMAT = Path(__file__).with_name("format_1.json")


def _collectives(comm, x):
    comm.allreduce(x)


def _chain(comm, x):
    comm.recv(x, comm.rank + 1 if comm.rank < 2 else None)
    comm.send(x, comm.rank - 1 if comm.rank else None)


def _halo(comm, x):
    peers = [(comm.rank + side) % 3 for side in (1, -1)]
    nc.wait_all([comm.irecv(None, peer) for peer in peers] + [comm.isend(x, peer) for peer in peers])


def _in_a_split(comm, x):
    if not hasattr(comm, "backwards"):
        comm.backwards = comm.split(0, -comm.rank)
    comm.backwards.iallreduce(x).wait()


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("pattern", [_collectives, _chain, _halo, _in_a_split])
def test_the_slow_rank_is_named(run_ranks, monkeypatch, tmp_path, pattern, backend):
    def work(comm):
        for _ in range(10):
            time.sleep(0.08 * (comm.rank == 2))
            pattern(comm, np.ones(100))
        getattr(comm, "backwards", comm).close()

    monkeypatch.setenv("NUMBACOLL_TRACE", str(tmp_path / "trace"))
    run_ranks(work, 3, threads=True, backend=backend)
    report = command("report", tmp_path / "trace").stdout
    assert report.splitlines()[-1].startswith("The others waited most for rank 2 ("), report


def test_the_files_of_several_hosts_make_one_report(make_hosts, workers, tmp_path):
    def work():
        rank = os.environ["NUMBACOLL_RANK"]
        os.environ["NUMBACOLL_TRACE"] = f"{tmp_path}/trace{rank}"
        time.sleep(0.5 * (rank == "1"))  # so that the files count from different moments
        with nc.init() as comm:
            for _ in range(10):
                time.sleep(0.05 * (rank == "1"))
                comm.barrier()

    hosts = make_hosts(2)
    workers.env = hosts.tracker()[1]
    workers.start_world(2, work, prefixes=[hosts.prefix(0), hosts.prefix(1)])
    assert workers.results(0, 1) == [None, None]
    report = command("report", tmp_path / "trace0", tmp_path / "trace1").stdout
    assert report.startswith("20 calls of 2 ranks") and "waited most for rank 1" in report


def test_a_trace_of_the_first_format_is_read_whole_even_if_its_end_is_torn(tmp_path):
    whole = FIRST_FORMAT.read_bytes()
    (tmp_path / "torn").write_bytes(whole[:-3] + b',\n{"ph":"X","pi')
    for path in (FIRST_FORMAT, tmp_path / "torn"):
        assert command("report", path).stdout == FIRST_FORMAT.with_suffix(".txt").read_text()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (None, "No such file"),
        (lambda text: b"", "it is not a trace"),
        (lambda text: b"\xff" * 1_000_000, "it is not a trace"),
        (lambda text: b'[{"ph": "X"}]', "it is not a trace"),
        (lambda text: text.replace(b'"format":1', b'"format":2'), "its format is 2"),
        (lambda text: text.replace(b'"dur":', b'"dur":"a","b":', 1), "is not one of a trace"),
        (lambda text: text.replace(b'"dur":', b'"dur":NaN,"b":', 1), "is not one of a trace"),
        (lambda text: text.replace(b'"dur":', b"[" * 100_000, 1), "is not one of a trace"),
    ],
)
def test_what_is_not_a_trace_gets_a_clear_error(tmp_path, change, reason):
    if change:
        (tmp_path / "file").write_bytes(change(FIRST_FORMAT.read_bytes()))
    result = command("report", tmp_path / "file")
    assert result.returncode == 1 and not result.stdout
    assert reason in result.stderr and len(result.stderr.splitlines()) == 1
