"""A short run of the chaos tool."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 3])
def test_random_faults_cause_no_hang_wrong_result_or_false_blame(request, hosts):
    if hosts > 1:
        request.getfixturevalue("make_hosts")
    line = [sys.executable, "-m", "scenarios", "--faults", "12", "--seed", "1", "--hosts", str(hosts)]
    result = subprocess.run(line, capture_output=True, text=True, cwd=TOOLS)
    assert result.returncode == 0 and "0 failures" in result.stdout, result.stdout + result.stderr
