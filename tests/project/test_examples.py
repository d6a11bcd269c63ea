"""The examples run, and match one process."""

from pathlib import Path

import pytest

from ranks import command

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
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
