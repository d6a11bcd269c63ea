"""`numbacoll report`."""

import gzip
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import numbacoll as nc
from numbacoll.cli.report import report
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
    text = command("report", tmp_path / "trace").stdout
    assert text.splitlines()[-1].startswith("The others waited most for rank 2 ("), text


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
    text = command("report", tmp_path / "trace0", tmp_path / "trace1").stdout
    assert text.startswith("20 calls of 2 ranks") and "waited most for rank 1" in text


FORMS = {
    "as it is": lambda data: data,
    "gzip": gzip.compress,
    "CRLF and a byte-order mark": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "indented": lambda data: json.dumps(json.loads(data), indent=2, sort_keys=True).encode(),
    "one line": lambda data: json.dumps(json.loads(data)).encode(),
    "an object": lambda data: json.dumps({"a": [1], "traceEvents": json.loads(data), "z": {}}).encode(),
    "JSON lines": lambda data: "".join(f"{json.dumps(event)}\n" for event in json.loads(data)).encode(),
    "padded": lambda data: data.replace(b",\n", b",\n" + b" " * 100_000),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_of_the_first_format_gives_one_report_however_it_is_kept(tmp_path, form):
    (path := tmp_path / "trace").write_bytes(FORMS[form](FIRST_FORMAT.read_bytes()))
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as pipe:
        piped = command("report", "-", stdin=pipe.stdout)
    assert command("report", path).stdout == piped.stdout == FIRST_FORMAT.with_suffix(".txt").read_text()


@pytest.mark.parametrize("form", ["as it is", "gzip", "indented", "an object"])
def test_a_trace_that_is_cut_anywhere_says_so(tmp_path, form):
    data, path = FORMS[form](FIRST_FORMAT.read_bytes()), tmp_path / "trace"
    for length in range(len(data) // 2, len(data) - 20, 7):
        path.write_bytes(data[:length])
        assert f"{path} is cut short" in CliRunner().invoke(report, [str(path)]).output, length


def _without(*texts):
    lines = FIRST_FORMAT.read_text().splitlines()
    return "\n".join(line for line in lines if not all(text in line for text in texts))


@pytest.mark.parametrize(
    ("text", "omission"),
    [
        (_without("1393092177"), "world lacks rank 1; give every host's file"),
        (_without("1393092177", '"n":2'), "1 of the collectives lack the call of some rank"),
        (_without("none").replace('"join"', '"gap"', 1), "pid 3370) of job default has dropped calls"),
    ],
)
def test_the_report_says_what_is_missing(tmp_path, text, omission):
    (tmp_path / "trace").write_text(text)
    heading, _, sums = command("report", tmp_path / "trace").stdout.partition("\n\n")
    assert heading.startswith("The trace is incomplete") and omission in heading and " calls of " in sums


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (None, "No such file"),
        (lambda text: b"", "it is not a trace"),
        (lambda text: b"\xff" * 1_000_000, "it is not a trace"),
        (lambda text: b'[{"ph": "X"}]', "it is not a trace"),
        (lambda text: text + text, "read already; give each trace once"),
        (lambda text: gzip.compress(text)[:40] + bytes(400), "cannot read"),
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
