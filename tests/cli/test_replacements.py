"""`numbacoll run --max-replacements`."""

import psutil
import pytest

from ranks import command, wait_until

_JOB = """
import signal, subprocess
slot, is_new = int(os.environ["NUMBACOLL_RANK"]), bool(os.environ["NUMBACOLL_REPLACES"])
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
def step(comm, state):
    state["steps"] += 1
    time.sleep(0.005)
    %s
print("result", nc.elastic(step, {"steps": 0})["steps"] > 0, is_new)
"""


def _run(script, body, *options, after=""):
    return command("run", "-n", 2, "--max-replacements", 1, *options, script(_JOB % body + after))


def test_a_dead_rank_is_replaced_and_its_children_go_with_it(script):
    dies = "slot or is_new or (print(subprocess.Popen(['sleep', '300']).pid), die())"
    result = _run(script, f"{dies}; return None in (comm.parent_ranks or [])")
    assert result.returncode == 0 and "was killed by SIGKILL; starting replacement 1 of 1" in result.stderr
    child, *results = result.stdout.splitlines()
    assert sorted(results) == ["[0] result True True", "[1] result True False"]
    pid = int(child.split()[1])
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


@pytest.mark.parametrize("tolerated", [0, 1])
def test_a_death_past_the_limit_counts_as_a_failure(script, tolerated):
    result = _run(script, "slot or die(); return comm.parent_ranks == [0]", "--max-failures", tolerated)
    assert result.returncode == (0 if tolerated else 137), result.stderr
    assert result.stderr.count("was killed by SIGKILL") == 2


def test_a_replacement_that_comes_too_late_gets_the_final_state(script):
    result = _run(script, "slot or die(); return True")
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["[0] result True True", "[1] result True False"]


@pytest.mark.parametrize("deaths", [1, 2])
def test_a_job_below_its_least_size_waits_only_for_a_replacement_that_can_come(script, deaths):
    body = f"""assert comm.world_size == 2
    if not slot and state["steps"] == (6 if is_new else 3) and is_new < {deaths}:
        die()
    return state["steps"] == 9"""
    program = (_JOB % body).replace('{"steps": 0})', '{"steps": 0}, min_size=2)')
    result = command("run", "-n", 2, "--max-replacements", 1, "--max-failures", 1, script(program))
    assert result.stdout.count("result True") == (2 if deaths == 1 else 0), result.stderr
    assert ("fewer than min_size=2 ranks are left" in result.stderr) == (deaths == 2)


@pytest.mark.parametrize(
    ("body", "after", "last_line"),
    [
        ("1 / slot", "", "ZeroDivisionError"),
        ("return True", "slot or die()", "was killed by SIGKILL"),
    ],
)
def test_an_exception_or_a_death_after_the_job_is_not_made_good(script, body, after, last_line):
    result = _run(script, body, after=after)
    assert result.returncode and "replacement" not in result.stderr
    assert last_line in result.stderr.splitlines()[-1]


def test_a_job_whose_ranks_have_all_died_has_failed(script):
    result = _run(script, "die()", "--max-replacements", 2)
    assert result.returncode == 1 and "no rank was left" in result.stderr.splitlines()[-1]


def test_a_job_that_is_not_elastic_goes_on_without_its_replacement(script):
    program = "comm = nc.init()\ncomm.rank or os._exit(9)\ncomm.shrink(min_size=1).close()"
    result = command("run", "-n", 2, "--max-replacements", 1, script(program))
    assert result.returncode == 0 and "a replacement can only join an elastic job" in result.stderr
