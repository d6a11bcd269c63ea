"""`numbacoll run`."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from ranks import command, wait_until

RUN = [sys.executable, "-m", "numbacoll", "run"]


def test_lines_are_whole_and_arguments_arrive_as_they_are(script):
    path = script("""
with nc.init() as comm:
    for piece in ("one ", "line ", repr(sys.argv[1:]) + "\\n"):
        sys.stdout.write(piece)
        comm.barrier()
    os.write(2, b"no newline")
""")
    result = command("run", "-n", 2, path, "-n", "$(x) y", "--help")
    assert sorted(result.stdout.splitlines()) == [
        f"[{r}] one line ['-n', '$(x) y', '--help']" for r in range(2)
    ]
    assert (result.returncode, sorted(result.stderr.splitlines())) == (
        0,
        ["[0] no newline", "[1] no newline"],
    )


def test_a_module_runs_and_one_rank_gets_stdin(script, tmp_path):
    script("with nc.init() as comm: print(comm.allgather_object(sys.stdin.read()), __name__)", "job.py")
    result = command("run", "-n", 2, "--stdin", 1, "-m", "job", cwd=tmp_path, input="typed")
    assert sorted(result.stdout.splitlines()) == ["['', 'typed'] __main__", "[0] ['', 'typed'] __main__"]


@pytest.mark.parametrize(
    ("failure", "status", "story"),
    [
        ("raise ValueError('the cause')", 1, "failed first, with ValueError: the cause"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
        ("sys.exit(3)", 3, "exited with status 3"),
    ],
)
def test_one_failure_stops_all_and_the_first_cause_comes_last(script, failure, status, story):
    path = script(f"""
with nc.init() as comm:
    comm.barrier()
    if comm.rank == 1:
        {failure}
    comm.barrier() if comm.rank == 0 else time.sleep(300)
""")
    result = command("run", "-n", 3, path)
    last = result.stderr.splitlines()[-1]
    assert (
        result.returncode == status and last.startswith("numbacoll run: rank 1 (pid") and last.endswith(story)
    )
    assert "runpy" not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launcher_leaves_no_orphan(script, number):
    path = script("""
import signal, subprocess
comm = nc.init()
if comm.rank:
    signal.signal(signal.SIGINT, signal.SIG_IGN), signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.getpid(), subprocess.Popen(["sleep", "300"]).pid)
time.sleep(300)
""")
    reset = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        [*RUN, "-n", "2", path], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=reset
    ) as launcher:
        family = [
            psutil.Process(int(pid)) for _ in range(2) for pid in launcher.stdout.readline().split()[1:]
        ]
        launcher.send_signal(number)
        assert launcher.wait(60) in (128 + number, -number)

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: len(family) == 4 and all(map(gone, family)))


def test_restarts_are_counted_and_limited(script):
    path = script("""
with nc.init() as comm:
    if comm.allreduce(int(os.environ["NUMBACOLL_RESTARTS"])) < 4 and comm.rank:
        os._exit(5)
""")
    assert command("run", "-n", 2, "--max-restarts", 1, path).returncode == 5
    result = command("run", "-n", 2, "--max-restarts", 3, path)
    assert result.returncode == 0 and "restart 2 of 3" in result.stderr and "restart 3" not in result.stderr


def test_each_host_starts_its_share(make_hosts, script):
    path = script("with nc.init() as comm: print(comm.rank, comm.local_rank, comm.allreduce(1))")
    hosts = make_hosts(2)
    env = hosts.tracker()[1]
    line = [*RUN, "-n", "2", "--nodes", "2", "--tracker", env.pop("NUMBACOLL_TRACKER"), path]
    launchers = [
        subprocess.Popen([*hosts.prefix(h), *line], env=os.environ | env, stdout=subprocess.PIPE, text=True)
        for h in range(2)
    ]
    outputs = sorted(sorted(launcher.communicate(timeout=100)[0].splitlines()) for launcher in launchers)
    assert outputs == [["[0] 0 0 4", "[1] 1 1 4"], ["[2] 2 0 4", "[3] 3 1 4"]]


def test_bad_options_are_named(script):
    for options, text in [
        (["-n", 2, "missing.py"], "no script 'missing.py'"),
        (["-n", 0, script("")], "1<=x<=1024"),
        (["-n", 2, "--stdin", 2, script("")], "not one of the 2 ranks"),
        (["-n", 2, "--nodes", 2, script("")], "needs --tracker"),
        (["-n", 2, "--tracker", "nowhere", script("")], "host:port"),
    ]:
        result = command("run", *options)
        assert result.returncode and text in result.stderr and "Traceback" not in result.stderr
