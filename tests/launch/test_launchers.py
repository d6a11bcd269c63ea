"""An unchanged script under other launchers. mpirun is in `test_against_mpi`."""

import os
import socket
import subprocess
import sys

import psutil
import pytest

import numbacoll as nc
from numbacoll.world import detection
from ranks import command, mpirun, wait_until

REPORT = """
for _ in range(2):
    with nc.init() as comm:
        ranks = comm.allgather(int(os.environ[sys.argv[1]])).tolist()
os.write(1, f"{ranks}\\n".encode())
"""


def test_torchrun_needs_no_setting(script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    result = subprocess.run([*torchrun, script(REPORT), "RANK"], capture_output=True, text=True)
    assert result.stdout == "[0, 1, 2]\n" * 3, result.stderr


def _slurm(rank, nodes):
    """The variables that srun documents."""
    values = {
        "PROCID": rank,
        "STEP_NUM_TASKS": 2,
        "NTASKS": 2,
        "STEP_NUM_NODES": nodes,
        "JOB_ID": os.getpid(),
        "STEP_ID": nodes,
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_sruns_variables_give_rank_and_size(script, daemon, nodes):
    line, tracker = [sys.executable, script(REPORT), "SLURM_PROCID"], daemon[1] if nodes > 1 else {}
    tasks = [
        subprocess.Popen(line, env=os.environ | tracker | _slurm(rank, nodes), stdout=subprocess.PIPE)
        for rank in (1, 0)
    ]
    assert [task.communicate(timeout=100)[0] for task in tasks] == [b"[0, 1]\n"] * 2


def test_a_batch_script_of_several_hosts_is_one_process(monkeypatch):
    for name, value in _slurm(0, 2).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")
    with nc.init() as comm:
        assert comm.world_size == 1


@pytest.mark.parametrize(
    ("task", "is_launch"), [(["bash", "-s"], False), (["bash", "-c", "cat; true"], True)]
)
def test_a_script_typed_into_sruns_shell_is_alone(monkeypatch, task, is_launch):
    with subprocess.Popen(task, stdin=subprocess.PIPE) as shell:
        for name, value in (_slurm(0, 1) | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(shell.pid)}).items():
            monkeypatch.setenv(name, value)
        wait_until(lambda: psutil.Process(shell.pid).cmdline() == task)
        assert (detection.detect() is not None) == is_launch


def test_mpichs_ranks_meet_behind_wrappers(script):
    """It names no job, so they go by the process that started them."""
    line = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, script(REPORT), "PMI_RANK"]
    settings = [{"PMI_RANK": rank, "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"} for rank in "01"]
    tasks = [subprocess.Popen(line, env=os.environ | env, stdout=subprocess.PIPE) for env in settings]
    assert [task.communicate(timeout=100)[0] for task in tasks] == [b"[0, 1]\n"] * 2


def test_torchruns_hosts_may_count_restarts_differently(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "7"}.items():
        monkeypatch.setenv(name, value)
    before = detection.detect().job
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert detection.detect().job == before


TOTAL = """
with nc.init(timeout=60) as comm:
    os.write(1, f"total {comm.allreduce(1)}\\n".encode())
"""
POD = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "7"}
OUR_ONE = {"NUMBACOLL_RANK": "0", "NUMBACOLL_WORLD_SIZE": "1", "NUMBACOLL_TRACKER": "127.0.0.1:1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "outer", [POD, OUR_ONE, {"NUMBACOLL_WORLD_SIZE": "1"}, _slurm(0, 2), {"PMI_ID": "0"}]
)
def test_the_innermost_launcher_wins(script, monkeypatch, outer):
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    assert mpirun(2, script(TOTAL)).stdout == "total 2\n" * 2
    assert command("run", "-n", 3, script(TOTAL)).stdout.count("total 3") == 3


@pytest.mark.parametrize(
    ("env", "text"),
    [
        (POD | _slurm(0, 1), "whether torchrun (RANK=0, WORLD_SIZE=1) or srun (SLURM_PROCID=0, SLURM_STEP"),
        (OUR_ONE | _slurm(1, 1), "whether numbacoll (NUMBACOLL_RANK=0, NUMBACOLL_WORLD_SIZE=1) or srun"),
        (
            {"PMI_ID": "1", "PMI_PORT": "127.0.0.1:1"},
            "(PMI_ID=1) has started this process, and does not tell",
        ),
        ({"PMIX_RANK": "0"}, "(PMIX_RANK=0) has started this process, and does not tell the size"),
    ],
)
def test_a_launch_that_cannot_be_told_is_refused(script, env, text):
    def run(program):
        return subprocess.run(
            [sys.executable, script(program)], env=os.environ | env, capture_output=True, text=True
        )

    result = run(TOTAL)
    assert text in result.stderr and "RendezvousError" in result.stderr and not result.stdout
    if "NUMBACOLL_RANK" not in env:
        assert run("print(nc.init(world_size=1).world_size)").stdout == "1\n"


def test_launchers_that_agree_need_not_be_told_apart(script):
    line = [sys.executable, script(TOTAL)]
    copies = [{"RANK": r, "WORLD_SIZE": "2", "PMI_RANK": r, "PMI_SIZE": "2", "PMIX_RANK": r} for r in "01"]
    tasks = [
        subprocess.Popen(line, env=os.environ | _slurm(rank, 1) | copies[rank], stdout=subprocess.PIPE)
        for rank in (0, 1)
    ]
    assert [task.communicate(timeout=100)[0] for task in tasks] == [b"total 2\n"] * 2


@pytest.mark.slow
def test_a_tasks_second_program_waits_for_rank_0s(script, tmp_path):
    first = script(
        TOTAL + "while comm.rank == 0 and not os.path.exists('second'): time.sleep(0.05)\n"
        "time.sleep(2 * (comm.rank == 0))",
        "first.py",
    )
    second = script("nc.init; open('second', 'w').close()" + TOTAL, "second.py")
    line = ["sh", "-c", '"$0" "$1"; "$0" "$2"', sys.executable, first, second]
    tasks = [
        subprocess.Popen(line, env=os.environ | _slurm(rank, 1), stdout=subprocess.PIPE, cwd=tmp_path)
        for rank in (0, 1)
    ]
    assert [task.communicate(timeout=100)[0] for task in tasks] == [b"total 2\n" * 2] * 2
