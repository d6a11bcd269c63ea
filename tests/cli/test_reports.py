"""`numbacoll status`, `doctor` and `bench`."""

import ctypes
import json
import sys
import time
import types

import numpy as np
import pytest
from click.testing import CliRunner

from numbacoll.bench import collectives
from numbacoll.cli import main
from ranks import command, wait_until


def test_status_shows_who_has_not_arrived(daemon, start_ranks):
    def work(comm):
        comm.barrier()
        time.sleep(300) if comm.rank == 1 else comm.allreduce(np.ones(7, np.float32))

    env = daemon[1]
    stuck = start_ranks(work, 3, env=env, job="a\n\x1b[2Jb")
    start_ranks(work, 3, env=env, ranks=[1], job="forming")

    def jobs():
        return json.loads(command("status", "--json", env["NUMBACOLL_TRACKER"], env=env).stdout)["jobs"]

    forming, running = wait_until(lambda: [job["waiting_for"] for job in jobs()] == [[0, 2], [1]] and jobs())
    assert (forming["state"], running["state"], running["job"]) == ("forming", "running", "a\n\x1b[2Jb")
    assert [rank["pid"] for rank in running["ranks"]] == [process.pid for process in stuck.processes.values()]
    text = command("status", env["NUMBACOLL_TRACKER"], env=env).stdout
    for expected in (
        r"job 'a\n\x1b[2Jb': running",
        "waiting in #2: allreduce(sum) float32[7]",
        "after 1 collectives",
        "not arrived: rank 1",
    ):
        assert expected in text
    assert "wrong token" in command("status", env["NUMBACOLL_TRACKER"]).stderr


def test_status_follows_a_job_through_shrink(daemon, start_ranks):
    def work(comm):
        if comm.rank:
            rest = comm.shrink()
            rest.abort("after\nshrinking")
            time.sleep(300)

    env = daemon[1]
    start_ranks(work, 3, env=env)
    wait_until(
        lambda: (
            command("status", env["NUMBACOLL_TRACKER"], env=env).stdout.count(r"aborted: after\nshrinking")
            == 2
        )
    )
    assert "running, 2 of 2 ranks" in command("status", env["NUMBACOLL_TRACKER"], env=env).stdout


def test_doctor_reports_every_part():
    result = command("doctor", env={"CUDA_VISIBLE_DEVICES": ""})
    labels = [line.split()[0] for line in result.stdout.splitlines()[:9]]
    assert labels == ["Python", "Packages", "CPU", "Cache", "Driver", "CuPy", "numba-cuda", "NCCL", "Devices"]
    assert result.returncode == 0 and "install" in result.stdout


@pytest.mark.parametrize(
    ("cuda", "gpus", "extra"), [(13, [90, 70], "cu12"), (13, [75], "cu13"), (12, [90], "cu12")]
)
def test_doctor_advises_the_extra_that_suits_both_driver_and_gpus(monkeypatch, cuda, gpus, extra):
    def answer(reference, value):
        reference._obj.value = value

    driver = types.SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDriverGetVersion=lambda out: answer(out, 1000 * cuda),
        cuDeviceGetCount=lambda out: answer(out, len(gpus)),
        cuDeviceGetAttribute=lambda out, which, gpu: answer(out, divmod(gpus[gpu], 10)[which - 75]),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert CliRunner().invoke(main, ["doctor"]).output.endswith(f'pip install "numbacoll[{extra}]"\n')


def test_bench_prints_verified_figures():
    rows = json.loads(command("bench", "--sizes", "8,1M", "--shared", "--seconds", 0.01, "--json").stdout)
    assert [(row["bytes"], row["wrong"]) for row in rows] == [(8, 0), (1 << 20, 0)] and rows[1][
        "busbw GB/s"
    ] > 0
    assert "such as 8,64K" in command("bench", "--sizes", "big").stderr


@pytest.mark.parametrize("call", collectives.CALLS)
def test_bench_counts_wrong_elements(run_ranks, call):
    def work(comm):
        case = collectives.Case(call, 240)
        right = collectives.trial_of(comm, case, *case.arrays(comm.rank, comm.world_size))
        wrong = right._replace(call=lambda: (result := right.call()) is None or np.array(result) + 1)
        return [
            collectives.measure(case, comm.rank, 3, t, lambda v: comm.allreduce(v, "max"), 0.001).wrong > 0
            for t in (right, wrong)
        ]

    assert run_ranks(work, 3, threads=True)[0] == [False, True]
