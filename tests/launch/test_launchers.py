"""An unchanged script under other launchers. mpirun is in `test_against_mpi`."""

import os
import socket
import subprocess
import sys

import psutil
import pytest

import numbacoll as nc
from numbacoll.world import launchers
from ranks import wait_until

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


@pytest.mark.parametrize("nodes", [1, 2])
def test_sruns_variables_give_rank_and_size(script, daemon, nodes):
    line, tracker = [sys.executable, script(REPORT), "SLURM_PROCID"], daemon[1] if nodes > 1 else {}
    tasks = [
        subprocess.Popen(line, env=os.environ | tracker | _slurm(rank, nodes), stdout=subprocess.PIPE)
        for rank in (1, 0)
    ]
    assert [task.communicate(timeout=100)[0] for task in tasks] == [b"[0, 1]\n"] * 2


def test_several_hosts_without_a_tracker_say_what_to_set(monkeypatch):
    for name, value in _slurm(0, 2).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(
        nc.RendezvousError, match=r"srun started 2 ranks.*NUMBACOLL_TRACKER and NUMBACOLL_TOKEN"
    ):
        nc.init()
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")  # a batch script itself is one process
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
        assert (launchers.detect() is not None) == is_launch


def test_mpichs_ranks_meet_behind_wrappers(script):
    """It names no job, so they go by the process that started them."""
    line = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, script(REPORT), "PMI_RANK"]
    settings = [{"PMI_RANK": rank, "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"} for rank in "01"]
    tasks = [subprocess.Popen(line, env=os.environ | env, stdout=subprocess.PIPE) for env in settings]
    assert [task.communicate(timeout=100)[0] for task in tasks] == [b"[0, 1]\n"] * 2


def test_torchruns_hosts_may_count_restarts_differently(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "7"}.items():
        monkeypatch.setenv(name, value)
    before = launchers.detect().job
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert launchers.detect().job == before
