"""Launchers on several hosts, with no tracker started by hand. `tools/platforms` has a real Slurm."""

import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import numbacoll as nc
from numbacoll.world import detection, home

JOB = """
import os, numbacoll as nc
for _ in range(2):
    with nc.init(timeout=60) as comm:
        os.write(1, f"ranks {comm.allreduce(1)} hosts {len(set(comm._dispatcher.hosts()))}\\n".encode())
"""


def _home(folder):
    return {
        "HOME": str(folder),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    }


def _variables(launcher, rank, first_host, identity):
    return {
        "torchrun": {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": first_host}
        | {"TORCHELASTIC_RUN_ID": identity},
        "srun": {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2}
        | {"SLURM_STEP_NODELIST": f"{first_host},other", "SLURM_JOB_ID": identity},
        "mpirun": {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 1}
        | {"PMIX_NAMESPACE": identity},
    }[launcher]


@pytest.fixture
def launch(make_hosts, tmp_path):
    def start(launcher, homes, program=JOB, **more):
        identity = secrets.token_hex(8)
        for rank, name in enumerate(homes):
            (tmp_path / name).mkdir(exist_ok=True)
            own = _variables(launcher, rank, hosts.address(0), identity) | more
            env = os.environ | _home(tmp_path / name) | own
            line = [*hosts.prefix(rank), sys.executable, "-c", program]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(subprocess.Popen(line, env={k: str(v) for k, v in env.items()}, **pipes))
        return started

    hosts, started = make_hosts(2), []
    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize("launcher", ["torchrun", "srun", "mpirun"])
def test_a_shared_home_is_all_that_it_takes(launch, tmp_path, launcher):
    assert [rank.communicate(timeout=100)[0] for rank in launch(launcher, "aa")] == [
        "ranks 2 hosts 2\n" * 2
    ] * 2
    modes = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "a").glob(".numbacoll*/**/*")}
    assert modes == {"secret": 0o600}


def test_a_token_stands_in_for_the_home_and_ports_can_be_chosen(launch, tmp_path):
    ranks = launch("torchrun", "ab", NUMBACOLL_TOKEN="some text", NUMBACOLL_PORTS="7000-7009")
    assert [rank.communicate(timeout=100)[0] for rank in ranks] == ["ranks 2 hosts 2\n" * 2] * 2
    assert not list(tmp_path.glob("*/.numbacoll/*"))


def test_hosts_that_do_not_share_the_secret_are_told_what_to_set(launch):
    said = launch("srun", "ab")[1].communicate(timeout=50)[0]
    assert (
        f"host {socket.gethostname()} does not share ~/.numbacoll/secret" in said
        and "NUMBACOLL_TOKEN" in said
    )


def test_so_are_those_that_cannot_find_rank_0(launch):
    said = launch("mpirun", "ab", "import numbacoll as nc; nc.init(timeout=1)")[1].communicate(timeout=50)[0]
    assert "does not share its home directory; if so, set MASTER_ADDR" in said


def test_a_secret_that_others_can_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert home.secret() == home.secret() != ""
    (path := tmp_path / ".numbacoll" / "secret").write_bytes(b"\xef\xbb\xbfcopied by hand\r\n")
    assert home.secret() == "copied by hand"
    path.chmod(0o644)
    with pytest.raises(nc.RendezvousError, match="other users"):
        home.secret()


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[03-07,09]-ib,cpu1", "gpu03-ib"), ("r[1,2]n[08-10]", "r1n08")]
)
def test_the_first_of_slurms_nodes(monkeypatch, nodes, first):
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    assert detection._first_host(detection._SRUN) == first


@pytest.mark.slow
def test_under_a_real_torchrun(make_hosts, tmp_path):
    hosts, pipes = make_hosts(2), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    (tmp_path / "job.py").write_text(JOB)
    line = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    line += [f"--master-addr={hosts.address(0)}"]
    agents = [
        subprocess.Popen(
            [*hosts.prefix(h), *line, f"--node-rank={h}", tmp_path / "job.py"],
            env=os.environ | _home(tmp_path),
            **pipes,
        )
        for h in range(2)
    ]
    for said in [agent.communicate(timeout=150)[0] for agent in agents]:
        assert said.count("ranks 4 hosts 2") == 4, said


@pytest.mark.slow
def test_under_a_real_mpirun_through_sshd(sshd, tmp_path):
    hosts, login = sshd
    (tmp_path / "job.py").write_text(JOB)
    line = [Path(sys.executable).with_name("mpirun"), "--allow-run-as-root", "--bind-to", "none"]
    line += ["--host", f"{hosts.address(0)}:2,{hosts.address(1)}", "-n", "3", "--prefix", sys.prefix]
    line += ["--prtemca", "plm_ssh_agent", f"{login} -i {tmp_path}/key"]
    line += [text for name, value in _home(tmp_path).items() for text in ("-x", f"{name}={value}")]
    line += ["-x", "NUMBACOLL_BUILD", sys.executable, tmp_path / "job.py"]
    result = subprocess.run([*hosts.prefix(0), *line], capture_output=True, text=True, timeout=150)
    assert result.stdout.count("ranks 3 hosts 2") == 6, result.stdout + result.stderr
