"""`numbacoll run --hosts`, through a stand-in for ssh and through a real one."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from numbacoll.launch import hostfile
from ranks import command, wait_until

_WAITING = """
import pathlib, signal, subprocess
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved") or 9))
with nc.init() as comm:
    child = subprocess.Popen(["sleep", "600"])
    comm.barrier()
    pathlib.Path(f"pids{comm.rank}").write_text(f"{os.getpid()} {child.pid} {os.getppid()}")
    while not (comm.rank == 2 and os.path.exists("fail")):
        time.sleep(0.02)
    raise ValueError("a bad input")
"""


@pytest.fixture
def ssh(tmp_path):
    """Make a command that treats its arguments as ssh does, and starts from a bare environment."""

    def make(before=""):
        (path := tmp_path / "log in").write_text(
            f'#!/bin/sh\necho "$@" >> {tmp_path}/lines\nhost=$1; shift\n{before}\n'
            'cd /; echo Welcome; env -i HOME="$HOME" HOST="$host" sh -c "$*"\n'
        )
        path.chmod(0o755)
        return f"'{path}'"

    return make


@pytest.fixture
def apart(make_hosts):
    """Give what runs a command in a network of its own, since the launcher listens on all addresses."""
    return make_hosts(1).prefix(0)


@pytest.mark.parametrize(
    "text",
    [
        "a:3\nb\nme@c.d:2\n",
        "\ufeff# hosts\r\n\r\na slots=2  # the first\r\n  b\r\na\r\nme@c.d\tslots = 2 max_slots=8",
        "a\na\nb:1\na\nme@c.d max-slots=2\nspare slots=0\n",
    ],
)
def test_a_hostfile_means_what_it_does_to_mpi(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert list(hostfile.from_file(str(tmp_path / "hosts"), None).items()) == [
        ("a", 3),
        ("b", 1),
        ("me@c.d", 2),
    ]


def test_a_list_takes_addresses_and_a_default_count():
    assert hostfile.from_option("a:4, [fd00::1]:2,fd00::2,10.0.0.1,", 3) == {
        "a": 4,
        "fd00::1": 2,
        "fd00::2": 3,
        "10.0.0.1": 3,
    }


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--hosts", "-oProxyCommand=x"], "is not a host"),
        (["--hosts", "a;touch x"], "is not a host"),
        (["--hosts", "a:x"], "is not a host"),
        (["--hosts", "a:2000"], "1024 ranks on each"),
        (["--hosts", ""], "no host has any ranks"),
        (["--hosts", "a:2", "-n", 2], "all have one"),
        (["--hostfile", "absent"], "cannot read the hostfile 'absent'"),
        (["--hostfile", "hosts"], "'hosts', line 2: 'binding=core' is not understood"),
        (["--hostfile", "/dev/zero"], "past the limit"),
        (["--hosts", "a", "--stdin", 0], "do not go with"),
        (["--hosts", "a", "--ssh", "no-such-program"], "cannot run 'no-such-program' for host a"),
    ],
)
def test_bad_hosts_are_refused_before_any_login(script, tmp_path, apart, ssh, options, text):
    (tmp_path / "hosts").write_text("a\nb:2 binding=core\n")
    result = command("run", "--ssh", ssh(), *options, script(""), cwd=tmp_path, prefix=apart)
    assert result.returncode and text in result.stderr and not (tmp_path / "lines").exists()


def test_ports_that_are_all_taken_give_one_line(script, ssh):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"NUMBACOLL_PORTS": "{0}-{0}".format(taken.getsockname()[1])}
        result = command("run", "--hosts", "a", "--ssh", ssh(), script(""), env=env)
    assert result.returncode == 1 and result.stderr.startswith("Error: the tracker cannot listen")


def test_ranks_get_the_directory_the_variables_and_their_arguments_as_text(script, tmp_path, apart, ssh):
    job = script("""
with nc.init() as comm:
    names = "HOST", "NUMBACOLL_MINE", "LOCAL_RANK", "GROUP_RANK", "PRIVATE"
    print(comm.allreduce(1), os.getcwd(), sys.executable, ascii(sys.argv[1:]), *map(os.environ.get, names))
    print("to", "stderr", file=sys.stderr)
""")
    arguments = ["$(touch x) 'a b'", os.fsdecode(b"\xff"), ""]
    env = {"NUMBACOLL_MINE": "`;", "PRIVATE": "1", "NUMBACOLL_TOKEN": "the-token"}
    result = command(
        "run", "--hosts", "b:2,a", "--ssh", ssh(), job, *arguments, cwd=tmp_path, env=env, prefix=apart
    )
    common = f"3 {tmp_path} {sys.executable} {arguments!a}"
    assert result.returncode == 0 and sorted(result.stdout.splitlines()) == [
        f"[0] {common} b `; 0 0 None",
        f"[1] {common} b `; 1 0 None",
        f"[2] {common} a `; 0 1 None",
    ]
    assert sorted(result.stderr.splitlines()) == [f"[{rank}] to stderr" for rank in range(3)]
    assert not re.search("the-token|touch", (tmp_path / "lines").read_text())


def _is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def _end(folder, prefix, options, ending):
    """Start a job of three ranks, end it, check that nothing is left, and give the status and the output."""
    line = [*prefix, sys.executable, "-m", "numbacoll", "run", *options, "script.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, cwd=folder, **pipes) as launcher:
        try:
            files = [folder / f"pids{rank}" for rank in range(3)]
            wait_until(lambda: launcher.poll() or all(f.exists() and f.read_text() for f in files))
            assert not launcher.poll(), launcher.stdout.read()
            pids = [int(pid) for file in files for pid in file.read_text().split()]
            if ending == "failure":
                (folder / "fail").touch()
            elif callable(ending):
                ending()
            elif ending == "ssh":
                max(psutil.Process(launcher.pid).children(), key=lambda child: child.cmdline()[-2]).kill()
            elif ending == "agent":
                os.kill(pids[-1], signal.SIGKILL)
            else:
                launcher.send_signal(ending)
            said = launcher.communicate(timeout=60)[0]
        finally:
            launcher.kill()
    wait_until(lambda: all(map(_is_gone, pids)), 20)
    return launcher.returncode, said


@pytest.mark.parametrize(
    ("ending", "status", "last_line"),
    [
        ("failure", 1, r"rank 2 \(b, pid \d+\) failed first, with ValueError: a bad input"),
        pytest.param("agent", 1, "lost host b", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, 130, "interrupted", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, 143, "stopped on SIGTERM", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, "", marks=pytest.mark.slow),
    ],
)
def test_no_ending_leaves_a_process_on_any_host(script, tmp_path, apart, ssh, ending, status, last_line):
    script(_WAITING)
    found, said = _end(tmp_path, apart, ["--hosts", "a:2,b", "--ssh", ssh()], ending)
    assert found == status and re.search(last_line, said.strip().rpartition("\n")[2]), said
    assert ending != signal.SIGTERM or said.count("] saved") == 3


@pytest.mark.parametrize(
    ("before", "text"),
    [
        ("echo Permission denied >&2; exit 255", "cannot log in to host b: Permission denied; .*ssh-copy-id"),
        ("exec python3 -Ic 'import no_numbacoll'", "host b cannot start numbacoll: ModuleNotFound.*install"),
        ("rm $OLDPWD/script.py script.py", r"host . cannot run the job: it has no script"),
    ],
    ids=["login", "package", "script"],
)
def test_a_host_that_cannot_start_is_named_with_the_remedy(script, tmp_path, apart, ssh, before, text):
    options = ["--hosts", "a,b", "--max-restarts", 3, "--ssh", ssh(f'if [ "$host" = b ]; then {before}; fi')]
    result = command("run", *options, script("print('started')"), cwd=tmp_path, prefix=apart)
    assert result.returncode == 1 and re.search(text, result.stderr.splitlines()[-1]), result.stderr
    assert not result.stdout and "restart" not in result.stderr


@pytest.mark.slow
def test_all_hosts_restart_and_an_elastic_jobs_rank_is_replaced(script, apart, ssh):
    job = script("""
def step(comm, state):
    if os.environ["NUMBACOLL_RESTARTS"] == "0":
        raise ValueError
    if comm.rank == 1 and not state["sizes"] and comm.parent_ranks is None:
        os._exit(1)
    time.sleep(0.02)
    state["sizes"].append(comm.world_size)
    return comm.world_size == 3 and 2 in state["sizes"]
print(nc.elastic(step, {"sizes": []})["sizes"][-1])
""")
    result = command(
        "run",
        "--hosts",
        "a,b:2",
        "--ssh",
        ssh(),
        "--max-restarts",
        1,
        "--max-replacements",
        1,
        job,
        prefix=apart,
    )
    assert result.returncode == 0 and result.stdout.count("] 3") == 3, result.stderr


def test_hosts_of_one_command_may_differ_in_their_ranks(script, daemon):
    job, env = script("with nc.init() as comm: print(comm.rank, comm.world_size)"), os.environ | daemon[1]
    line = [sys.executable, "-m", "numbacoll", "run", "--nodes", "2", "-n"]
    hosts = [subprocess.Popen([*line, n, job], env=env, stdout=subprocess.PIPE, text=True) for n in "21"]
    said = [host.communicate(timeout=100)[0].splitlines() for host in hosts]
    assert list(map(len, said)) == [2, 1] and sorted(said[0] + said[1]) == [f"[{r}] {r} 3" for r in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["failure", "ssh", signal.SIGINT])
def test_through_a_real_sshd(sshd, script, tmp_path, ending):
    hosts, login = sshd
    script(_WAITING)
    options = ["--hosts", f"{hosts.address(0)}:2,{hosts.address(1)}", "--ssh", f"{login} -i {tmp_path}/key"]
    status, said = _end(tmp_path, hosts.prefix(None), options, ending)
    expected = {"failure": "failed first, with ValueError", "ssh": f"lost host {hosts.address(1)}"}
    assert status and expected.get(ending, "interrupted") in said.splitlines()[-1], said


@pytest.mark.slow
def test_a_real_sshd_that_wants_a_password_is_named(sshd, script):
    hosts, login = sshd
    options = ["--hosts", hosts.address(0), "--ssh", f"{login} -oPubkeyAuthentication=no"]
    result = command("run", *options, script(""), prefix=hosts.prefix(None))
    assert re.search(r"cannot log in to host 10\.77.*Permission denied.*password.*ssh-copy-id", result.stderr)


@pytest.mark.slow
def test_a_host_that_is_cut_off_stops_its_own_ranks(sshd, script, tmp_path, monkeypatch):
    hosts, login = sshd
    script(_WAITING)
    monkeypatch.setenv("NUMBACOLL_SILENCE", "4")
    options = ["--hosts", f"{hosts.address(0)}:2,{hosts.address(1)}", "--ssh", f"{login} -i {tmp_path}/key"]
    status, said = _end(tmp_path, hosts.prefix(None), options, lambda: hosts.cut(1))
    assert status and f"lost host {hosts.address(1)}" in said.splitlines()[-1], said
