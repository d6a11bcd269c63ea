"""The examples run, and match one process."""

import re
from pathlib import Path

import pytest

from ranks import command

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"particles.py", "two_sites.py"})
)
def test_an_example_matches_its_single_process_result(request, name):
    killed = name == "survive_a_kill.py"
    env = {"PYTHONPATH": str(EXAMPLES.parent / "tests" / "doubles")} if "gpu" in name else None
    prefix = (
        request.getfixturevalue("make_hosts")(1).prefix(0) if "pytorch" in name else []
    )  # its store listens
    result = command(
        "run", "-n", 3, "--max-replacements", 2 * killed, EXAMPLES / name, env=env, prefix=prefix
    )
    assert result.returncode == 0 and "matches the single-process result" in result.stdout, (
        result.stdout + result.stderr
    )
    assert result.stderr.count("was killed by SIGKILL") == result.stderr.count("grew from") == 2 * killed


@pytest.mark.slow
def test_the_particles_are_killed_whole_and_resumed_on_fewer_ranks(tmp_path):
    killed = command("run", "-n", 4, EXAMPLES / "particles.py", tmp_path, "--die-at", 100)
    assert killed.returncode == 137, killed.stdout + killed.stderr
    result = command("run", "-n", 3, EXAMPLES / "particles.py", tmp_path)
    assert result.returncode == 0 and "matches the single-process result" in result.stdout, result.stderr
    assert 0 < int(re.search(r"3 ranks go on after (\d+) steps", result.stderr)[1]) < 600


@pytest.mark.slow
def test_two_sites_train_well_with_local_steps_and_a_compressed_outer_step():
    result = command("run", "-n", 4, EXAMPLES / "two_sites.py", "--tcp")
    assert result.returncode == 0 and "they are good" in result.stdout, result.stdout + result.stderr
