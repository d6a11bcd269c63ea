"""`tools/gpu-check`, where it cannot pass, and `tools/roofline`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from numbacoll.bench.math import Row
from numbacoll.cli.bench import bench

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
    (sanitizer := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "sanitizing with $1"\n')
    sanitizer.chmod(0o755)
    result = _check(report := tmp_path / "report.md", 10, PYTHONPATH=str(tmp_path), PATH=str(tmp_path))
    verdicts = [
        line.split("|")[2].strip() for line in report.read_text().splitlines() if line.startswith("| ")
    ]
    assert result.returncode == 1 and "sanitizing with --target-processes=all" in report.read_text()
    assert verdicts[1:] == [
        *["passed"] * 3,
        "FAILED",
        "passed",
        "OUT OF TIME",
        "passed",
        *["FAILED"] * 3,
        "passed",
    ]


@pytest.mark.parametrize(("seconds", "status"), [(1.1, 0), (1.2, 1)])
def test_a_benchmark_fails_below_its_aim(monkeypatch, seconds, status):
    rows = [
        Row("aimed", "int8", {"copy": 1, "numbacoll": seconds}, 0, 90),
        Row("free", "int8", {"copy": 1, "numbacoll": 9}, 0),
    ]
    monkeypatch.setattr("numbacoll.bench.gpu.math", lambda *_: rows)
    result = CliRunner().invoke(bench, ["math", "--gpu", "--check-aims"])
    assert result.exit_code == status and ("aimed in int8 (83% of copy, aim 90%)" in result.output) == status


@pytest.mark.slow
def test_the_roofline_lets_every_awkward_layout_reach_the_aim():
    cases = ["transposed", "inner axis of 3 b", "misaligned by 1 b", "one float16"]
    line = [sys.executable, ROOT / "tools" / "roofline", "--no-peers", *cases]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0 and len(result.stdout.splitlines()) == 7, result.stdout + result.stderr
