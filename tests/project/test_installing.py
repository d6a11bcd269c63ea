"""The package as it is installed: outside the checkout, read-only, and without its extras."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = """
with nc.init() as comm:
    print(comm.allreduce(np.ones(3, np.float32))[0], "numba" in sys.modules, nc.__file__)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def _run(wheel, path, prefix=(), **env):
    line = [*prefix, sys.executable, "-m", "numbacoll", "run", "-n", "2", path]
    env = (
        {
            name: value
            for name, value in os.environ.items()
            if "CACHE" not in name and name != "NUMBACOLL_BUILD"
        }
        | {"PYTHONPATH": str(wheel)}
        | env
    )
    result = subprocess.run(line, env=env, cwd=wheel.parent, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count(str(wheel)) == 2, result.stderr
    return sorted(line.split()[1:3] for line in result.stdout.splitlines())


def test_the_wheel_is_whole_and_pulls_nothing_from_nvidia(wheel):
    assert (wheel / "numbacoll/py.typed").exists() and (wheel / "numbacoll_tracker/py.typed").exists()
    metadata = next(wheel.glob("*.dist-info/METADATA")).read_text().splitlines()
    base = [
        re.match(r"[\w-]+", line.split()[1])[0]
        for line in metadata
        if line.startswith("Requires-Dist") and "extra" not in line
    ]
    assert sorted(base) == ["click", "cloudpickle", "ml-dtypes", "msgpack", "numba", "numpy", "rich"]


@pytest.mark.slow
def test_a_warm_start_does_not_import_numba_and_a_damaged_cache_is_rebuilt(wheel, script, tmp_path):
    path, env = script(JOB), {"NUMBACOLL_CACHE_DIR": str(tmp_path / "cache")}
    assert ["2.0", "True"] in _run(wheel, path, **env)
    assert _run(wheel, path, **env) == [["2.0", "False"]] * 2
    for entry in (tmp_path / "cache").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert ["2.0", "True"] in _run(wheel, path, **env)


@pytest.mark.slow
def test_a_read_only_install_and_home_work_uncached(wheel, script):
    shell = ["unshare", "--mount", "sh", "-c", 'mount -o bind,ro "$0" "$0" && exec "$@"', str(wheel)]
    if subprocess.run([*shell, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not permitted")
    assert _run(wheel, script(JOB), shell, HOME=str(wheel)) == [["2.0", "True"]] * 2
    assert not (wheel / ".cache").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "use", "extra"),
    [
        ("torch", "nc.init(backend='gloo')", "gloo"),
        ("torch", "import numbacoll.launch.torch", "gloo"),
        ("distributed", "import numbacoll.launch.dask", "dask"),
        ("ray", "import numbacoll.launch.ray", "ray"),
        ("cupy", "nc.init(backend='nccl')", "cu13"),
        ("cupy_backends.cuda.libs.nccl", "nc.init(backend='nccl')", "cu13"),
        ("numba_cuda", "from numbacoll.kernels.cuda import compiler; compiler.ptx(None, (9, 0))", "cu13"),
    ],
)
def test_a_missing_extra_gives_its_install_command(missing, use, extra):
    program = f"import sys; sys.modules[{missing!r}] = None; import numbacoll as nc; {use}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.rstrip().endswith(f'pip install "numbacoll[{extra}]"'), result.stderr
