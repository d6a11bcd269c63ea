"""Settings and systems that differ from the usual ones. `tools/platforms` tries real ones."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import numbacoll as nc
from numbacoll.jit import cache

HALVES = """
x = np.float16([1, 2.5])
assert nc.scaled_add(x, x).tolist() == [2, 5]
assert nc.elementwise(lambda a: a // 2 + abs(a))(x).tolist() == [3, 7]
"""


def _run(path, cache_folder, **env):
    env = os.environ | {"NUMBACOLL_CACHE_DIR": str(cache_folder)} | env
    result = subprocess.run([sys.executable, path], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_kernels_compile_though_numbas_jit_is_disabled(script, tmp_path):
    program = HALVES + "import numba\nassert numba.config.DISABLE_JIT"
    _run(script(program), tmp_path / "cache", NUMBA_DISABLE_JIT="1")


@pytest.mark.slow
def test_a_cpu_that_llvm_does_not_know_keeps_its_features(tmp_path):
    (path := tmp_path / "unknown.py").write_text(
        "import llvmlite.binding as llvm\nllvm.get_host_cpu_name = lambda: 'generic'\n"
        f"import numpy as np, numbacoll as nc\n{HALVES}"
    )
    _run(path, tmp_path / "cache")


def test_numbas_settings_choose_the_generation_and_stale_ones_go(script, tmp_path):
    folder = tmp_path / "cache"
    path = script("from numbacoll.jit import cache\ncache.fetch('key', lambda: b'code')")
    for name in ("0" * 16, "1" * 16, "2" * 16):
        (folder / name).mkdir(parents=True)
        (folder / name / cache.digest(name)).touch()
    (folder / ("1" * 16) / "notes.txt").touch()
    for name in ("0" * 16, "1" * 16):
        os.utime(folder / name, (time.time() - 15 * 86_400,) * 2)
    _run(path, folder)
    kept = {entry.name: len(os.listdir(entry)) for entry in folder.iterdir()}
    assert "0" * 16 not in kept and kept["1" * 16] == kept["2" * 16] == 1 and len(kept) == 3
    _run(path, folder, NUMBA_NUM_THREADS="1")
    assert len(os.listdir(folder)) == 3
    _run(path, folder, NUMBA_OPT="0")
    assert len(os.listdir(folder)) == 4


def test_another_system_gets_one_clear_error(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(nc.Error, match="need Linux, not darwin"):
        nc.init()
    line = [sys.executable, "-c", "import os; os.name = 'nt'; import numbacoll"]
    assert subprocess.run(line, capture_output=True, text=True).stderr.endswith("on Windows, use WSL 2\n")


@pytest.mark.slow
def test_a_process_that_outlives_an_upgrade_runs_and_caches_its_own_release(script, tmp_path):
    shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "numbacoll")
    source = tmp_path / "numbacoll/numerics/scalar.py"
    old, check = source.read_text(), "assert nc.scaled_subtract(np.ones(1), 1) == {}"
    upgrade = f"open({str(source)!r}, 'a').write('scaled_subtract = scaled_add')\n"
    _run(script(upgrade + check.format(0)), tmp_path / "cache")
    _run(script(check.format(2)), tmp_path / "cache")
    source.write_text(old)
    _run(script(check.format(0)), tmp_path / "cache")
