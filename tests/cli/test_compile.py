"""`numbacoll compile`, and a cache that others read."""

import os
import subprocess
import sys

import pytest

from numbacoll.jit import cache
from ranks import command

JOB = """
with nc.init(backend=sys.argv[1]) as comm:
    for count in (3, 300_000):
        x = comm.allreduce(np.ones(count, np.float32))
        comm.sendrecv(nc.scaled_add(x, x, b=0.5), (comm.rank + 1) % 3, None, (comm.rank - 1) % 3)
    comm.allgather_object(comm.iallreduce([x, 1]).wait()[1])
assert "numba" not in sys.modules
"""


@pytest.mark.slow
def test_a_job_compiles_nothing_after_it(script, tmp_path):
    """The tests have filled their own cache with the engine, so only the kernels start cold."""
    engine, env = cache._folder(cache.directory()), {"NUMBACOLL_CACHE_DIR": str(tmp_path / "cache")}
    (folder := tmp_path / "cache" / engine.name).mkdir(parents=True)
    for entry in engine.glob("*"):
        if not entry.suffix and b"numbacoll.kernel." not in (code := entry.read_bytes()):
            (folder / entry.name).write_bytes(code)
    result = command("compile", "--dtype", "float32", "--op", "sum", "--op", "band", env=env)
    assert result.returncode == 0 and " functions in " in result.stdout and not result.stderr
    for backend in ("auto", "tcp"):
        result = command("run", "-n", 3, script(JOB), backend, env=env)
        assert result.returncode == 0, result.stderr


def test_it_refuses_a_cache_that_cannot_be_written_and_an_unknown_dtype(script):
    result = command("compile", env={"NUMBACOLL_CACHE_DIR": f"{script('')}/cache"})
    assert result.returncode == 1 and "cannot be written (Not a directory)" in result.stderr
    assert "'float128' is not one of" in command("compile", "--dtype", "float128").stderr


SLOW = """
from numbacoll.jit import cache
for key in sys.argv[1]:
    cache.fetch(key, lambda: time.sleep(1.1) or b"code")
"""


def _fetch(path, keys, folder, umask=0o022):
    env = os.environ | {"NUMBACOLL_CACHE_DIR": str(folder)}
    return subprocess.run(
        [sys.executable, path, keys], env=env, umask=umask, capture_output=True, text=True
    ).stderr


@pytest.mark.slow
def test_a_slow_first_use_says_so_once_and_names_a_cache_that_cannot_be_written(script, tmp_path):
    path = script(SLOW)
    assert _fetch(path, "abc", tmp_path / "cache").count("compiling on first use; `numbacoll compile`") == 1
    assert _fetch(path, "abcd", tmp_path / "cache") == ""
    assert f"every run will, since the cache {path}/cache cannot be written" in _fetch(
        path, "ab", f"{path}/cache"
    )


def test_others_may_read_the_cache_as_the_umask_says_and_never_write_it(script, tmp_path):
    for umask, others in ((0o000, 0o044), (0o077, 0)):
        _fetch(script(SLOW), "a", folder := tmp_path / f"cache{umask}", umask)
        assert {path.stat().st_mode & 0o066 for path in (folder, *folder.rglob("*"))} == {others}
