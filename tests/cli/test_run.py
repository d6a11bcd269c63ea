"""`numbacoll run`."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from numbacoll.launch.output import Screen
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
    line = "f'{comm.allgather_object(sys.stdin.read())} {__name__}\\n'"  # one write, so two cannot mix
    script(f"with nc.init() as comm: sys.stdout.write({line})", "job.py")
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


@pytest.mark.slow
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
        [*RUN, "-n", "2", "--grace", "1", path],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=reset,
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


@pytest.mark.slow
def test_restarts_are_counted_and_limited(script):
    path = script("""
with nc.init() as comm:
    if comm.allreduce(int(os.environ["NUMBACOLL_RESTARTS"])) < 4 and comm.rank:
        os._exit(5)
""")
    assert command("run", "-n", 2, "--max-restarts", 1, path).returncode == 5
    result = command("run", "-n", 2, "--max-restarts", 3, path)
    assert result.returncode == 0 and "restart 2 of 3" in result.stderr and "restart 3" not in result.stderr


def test_ranks_get_torchruns_variables(script):
    names = "ROLE_RANK ROLE_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE TORCHELASTIC_RESTART_COUNT"
    names += " TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RUN_ID"
    path = script(f"print(*(os.environ[name] for name in {names.split()}))")
    result = command("run", "-n", 2, "--max-restarts", 3, "--job", "mine", path)
    assert sorted(result.stdout.splitlines()) == ["[0] 0 2 0 1 0 3 mine", "[1] 1 2 0 1 0 3 mine"]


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


AS_MAIN = """
import atexit, pickle, __main__
class State: pass
log = open(sys.argv[1], "w")
def note(text):
    log.write(text)
note(repr([sorted(globals()), __name__, __file__, __doc__, type(__loader__).__name__, __package__]))
note(repr([sys.argv[0], sys.path[0], sys.flags.safe_path, vars(__main__) is globals()]))
atexit.register(lambda: note(repr(pickle.dumps(State()))))
"""


@pytest.mark.parametrize("how", [["job.py"], ["-m", "job"], ["folder"], ["-m", "folder"]], ids=" ".join)
def test_a_script_is_main_as_under_python_to_the_end_of_shutdown(script, tmp_path, how):
    (tmp_path / "folder").mkdir()
    script(AS_MAIN, "job.py"), script(AS_MAIN, "folder/__main__.py")
    subprocess.run([sys.executable, *how, "plain"], cwd=tmp_path, check=True)
    assert command("run", "-n", 1, *how, "ours", cwd=tmp_path).returncode == 0
    assert (
        "State" in (expected := (tmp_path / "plain").read_text())
        and (tmp_path / "ours").read_text() == expected
    )


def test_a_progress_bar_shows_before_its_line_ends(script, tmp_path):
    path = script(f"""
sys.stderr.write("\\rstep 1")
while not os.path.exists({str(tmp_path / "seen")!r}):
    time.sleep(0.01)
sys.stderr.write("\\rdone\\n")
""")
    with subprocess.Popen([*RUN, "-n", "1", path], stderr=subprocess.PIPE) as launcher:
        assert os.read(launcher.stderr.fileno(), 100) == b"[0] step 1"
        (tmp_path / "seen").touch()
        assert launcher.stderr.read() == b"\r[0] done  \n"


def test_lines_and_bars_of_several_ranks_do_not_run_together():
    shown = []
    screen = Screen(lambda is_error, data: shown.append(data))
    for rank, data in [(0, b"a\r"), (1, b"\rbb"), (2, b"line\r\n"), (0, b"c\r"), (0, b"d\n"), (1, b"")]:
        screen.feed(rank, False, data)
    assert b"".join(shown) == b"[0] a\r[1] bb\n[2] line\n[0] c\r[0] d\n[1] bb\n"


def _started(path, *options):
    launcher = subprocess.Popen(
        [*RUN, "-n", "2", *options, path], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    assert [launcher.stdout.readline()[4:] for _ in range(2)] == ["ready\n"] * 2
    return launcher


@pytest.mark.parametrize(("options", "saved"), [([], 1), (["--grace", "0.5"], 0)])
def test_ranks_have_the_grace_to_save_their_work_after_sigterm(script, options, saved):
    path = script("""
import signal
if os.environ["NUMBACOLL_RANK"] == "0":
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(4.5), print("saved"), sys.exit()))
print("ready")
time.sleep(300)
""")
    with _started(path, *options) as launcher:
        launcher.terminate()
        assert "stopping" in launcher.stderr.readline()
        launcher.terminate()
        output, errors = launcher.communicate(timeout=60)
    assert (launcher.returncode, output.count("saved")) == (143, saved) and errors.endswith("on SIGTERM\n")


def test_a_schedulers_warnings_reach_the_ranks_and_spare_their_children(script):
    path = script("""
import signal, subprocess
child, expected = subprocess.Popen(["sleep", "300"]), {signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}
for number in expected:
    signal.signal(number, lambda number, _: expected.discard(number))
print("ready")
while expected:
    time.sleep(0.01)
print(child.poll())
""")
    with _started(path) as launcher:
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
            launcher.send_signal(number)
        assert launcher.communicate(timeout=60)[0].count("None") == 2 and launcher.returncode == 0


@pytest.mark.slow
def test_a_failed_rank_may_shut_down_slowly_but_its_child_cannot_hold_the_job(script):
    path = script("""
import atexit, multiprocessing
if os.environ["NUMBACOLL_RANK"] == "0":
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,)).start()
    atexit.register(lambda: (time.sleep(5), print("saved")))
    raise ValueError("bad batch")
time.sleep(300)
""")
    result = command("run", "-n", 2, path)
    assert (result.returncode, result.stdout) == (1, "[0] saved\n") and result.stderr.endswith("bad batch\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "options", "last"),
    [
        (
            "comm.allreduce(np.ones(1 + (comm.rank == 2)))",
            [],
            r"MismatchError: ranks disagree.*float64\[2\]$",
        ),
        ("input()", [], "EOFError.*--stdin"),
        ("sys.exit('no data')", [], "SystemExit: no data$"),
        (
            "comm.rank or os._exit(9); time.sleep(comm.rank); 1 / 0",
            ["--max-failures", 1],
            r"rank 1 .* failed, with ZeroDivisionError",
        ),
    ],
)
def test_the_last_line_gives_the_error_that_ended_the_job(script, body, options, last):
    result = command("run", "-n", 3, *options, script(f"comm = nc.init(); comm.barrier(); {body}"))
    line = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and line.startswith("numbacoll run: rank") and re.search(last, line), line
