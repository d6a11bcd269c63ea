"""`tools/gpu-check`, where it cannot pass."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _check(report, seconds, **env):
    line = [sys.executable, ROOT / "tools" / "gpu-check", "--report", report, "--seconds", str(seconds)]
    return subprocess.run(line, env=os.environ | env, capture_output=True, text=True)


def test_without_a_gpu_it_fails_and_still_reports_the_machine(tmp_path):
    result = _check(report := tmp_path / "report.md", 470, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "no GPU to check" in result.stderr
    assert "numba-cuda 0." in report.read_text() and "no usable NVIDIA driver" in report.read_text()


def test_it_goes_on_after_checks_that_fail_or_run_out_of_time(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'nccl' in sys.orig_argv: time.sleep(60)\n"
        "if '-u' in sys.orig_argv: os._exit('pytest' in sys.orig_argv)\n"
    )
    result = _check(report := tmp_path / "report.md", 10, PYTHONPATH=str(tmp_path))
    verdicts = [
        line.split("|")[2].strip() for line in report.read_text().splitlines() if line.startswith("| ")
    ]
    assert result.returncode == 1
    assert verdicts[1:] == [*["passed"] * 3, "FAILED", "passed", "OUT OF TIME", *["FAILED"] * 3]
