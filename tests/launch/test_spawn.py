"""`spawn`, and the pytest plug-in that is built on it."""

import os
import subprocess
import sys
import time

import psutil
import pytest

import numbacoll as nc


def test_results_come_in_rank_order_and_output_comes_back(capsys):
    offset = 10

    def work(comm, step):
        print(f"hello from {comm.rank}")
        return comm.rank * step + offset

    assert nc.spawn(work, 3, (2,), backend="tcp") == [10, 12, 14]
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[{r}] hello from {r}" for r in range(3)]


def test_the_first_failure_is_raised_and_the_rest_are_stopped(tmp_path):
    def work(comm):
        (tmp_path / str(os.getpid())).touch()
        comm.barrier()
        if comm.rank == 1:
            raise KeyError("the cause")
        comm.barrier() if comm.rank == 0 else time.sleep(300)

    with pytest.raises(KeyError, match="the cause") as caught:
        nc.spawn(work, 3)
    assert "Raised on rank 1" in caught.value.__notes__[0] and "in work" in caught.value.__notes__[0]
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False] * 3


def test_a_killed_rank_and_a_result_that_cannot_travel_are_named():
    with pytest.raises(nc.RankFailedError, match=r"rank 1 \(pid \d+\) was killed by SIGKILL") as caught:
        nc.spawn(lambda comm: os.kill(os.getpid(), 9) if comm.rank else comm.barrier(), 2)
    assert caught.value.ranks == [1]
    with pytest.raises(TypeError, match="pickle"):
        nc.spawn(lambda comm: (x for x in "ab"), 1)
    with pytest.raises(ValueError, match="from 1 to 1024"):
        nc.spawn(print, 10**6)


def test_it_works_with_no_main_file_as_in_a_notebook():
    cell = (
        "import numbacoll as nc\ndef f(comm): return comm.allreduce(SCALE)\nSCALE = 4\nprint(nc.spawn(f, 2))"
    )
    assert subprocess.run([sys.executable], input=cell, capture_output=True, text=True).stdout == "[8, 8]\n"


USER_TESTS = """
import pytest

def total(comm, value):
    return comm.allreduce(value)

@pytest.mark.parametrize("value", range(3))
def test_total(run_ranks, value):
    assert run_ranks(total, 2, value) == [2 * value] * 2

def test_wrong(run_ranks):
    def work(comm):
        print("said by", comm.rank)
        assert comm.allreduce(1) == comm.rank

    run_ranks(work, 2)

def test_stuck(run_ranks):
    run_ranks(lambda comm: time.sleep(100 * comm.rank), 2, limit=8)
"""


@pytest.mark.slow
def test_the_plug_in_shows_each_ranks_failure_under_xdist(script, tmp_path):
    line = [sys.executable, "-m", "pytest", "-n", "2", script(USER_TESTS, "test_user.py")]
    output = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stdout
    for expected in (
        "2 failed, 3 passed",
        "Raised on rank 0",
        "Raised on rank 1",
        "assert 2 == 1",
        "[1] said by 1",
        "still running after 8 s",
    ):
        assert expected in output, output
