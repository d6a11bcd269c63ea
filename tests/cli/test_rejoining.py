"""A host whose command is started again comes back into its elastic job."""

import os
import subprocess
import sys

import pytest

from ranks import wait_until

_JOB = """
import pathlib
folder = pathlib.Path(sys.argv[1])
def step(comm, state):
    time.sleep(0.01)
    (folder / "-".join(map(str, ["sizes", *state["sizes"]]))).touch()
    if state["sizes"][-1:] != [comm.world_size]:
        state["sizes"].append(comm.world_size)
    if comm.rank == 2 and len(state["sizes"]) == 1 and (folder / "die").exists():
        os._exit(9)
    return len(state["sizes"]) == 3
print(nc.elastic(step, {"sizes": []})["sizes"])
"""


@pytest.fixture
def start_host(daemon, script, tmp_path):
    hosts, path = [], script(_JOB)

    def start(*options):
        line = [sys.executable, "-m", "numbacoll", "run", "-n", "1", "--nodes", "3", *options, path, tmp_path]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        hosts.append(subprocess.Popen(line, env=os.environ | daemon[1], **output))
        return hosts[-1]

    yield start
    for host in hosts:
        host.kill()
        host.communicate()


def _check(hosts):
    for host in hosts:
        output = host.communicate(timeout=120)[0]
        assert host.returncode == 0 and "[3, 2, 3]" in output, output


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--max-restarts", "1"]])
def test_a_scheduler_starts_the_same_command_again(start_host, tmp_path, options):
    hosts = [start_host(*options) for _ in range(3)]
    wait_until((tmp_path / "sizes-3").exists)
    hosts.pop(0).kill()
    wait_until((tmp_path / "sizes-3-2").exists)
    assert "is running with --nodes 3 -n 1" in start_host("-n", "2").communicate(timeout=60)[0]
    _check([*hosts, start_host(*options)])


def test_a_launcher_that_restarts_its_ranks_joins_the_job_that_has_gone_on(start_host, tmp_path):
    hosts = [start_host("--max-restarts", "1") for _ in range(3)]
    wait_until((tmp_path / "sizes-3").exists)
    (tmp_path / "die").touch()
    _check(hosts)
