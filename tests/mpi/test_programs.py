"""Whole mpi4py programs: beside Open MPI, under each way of starting them, and as they fail."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

RANDOM_CALLS = Path(__file__).with_name("random_calls.py")
MPIRUN = [
    Path(sys.prefix) / "bin" / "mpirun",
    "--allow-run-as-root",
    "--oversubscribe",
    "--mca",
    "btl",
    "self,sm",
]


def _run(*line, **options):
    return subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=400, **options)


def ours(size, *program):
    return _run(sys.executable, "-m", "numbacoll", "run", "-n", size, "--as", "mpi4py", *program)


def on_open_mpi(size, *program):
    return _run(*MPIRUN, "-n", size, sys.executable, *program)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "hosts"), [(2, 1), (3, 1), (3, 2)])
def test_random_calls_give_open_mpis_bytes(request, tmp_path, size, hosts):
    seeds = os.environ.get("SEEDS", 25)
    assert not on_open_mpi(size, RANDOM_CALLS, tmp_path / "theirs", seeds).returncode
    if hosts == 1:
        result = ours(size, RANDOM_CALLS, tmp_path / "ours", seeds)
        assert not result.returncode and "Warning" not in result.stderr, result.stderr
    else:
        network = request.getfixturevalue("make_hosts")(2)
        env = os.environ | network.tracker()[1] | {"NUMBACOLL_WORLD_SIZE": "3"}
        line = [sys.executable, "-m", "numbacoll.mpi", RANDOM_CALLS, tmp_path / "ours", str(seeds)]
        ranks = [subprocess.Popen([*network.prefix(host), *line], env=env) for host in (0, 1, 1)]
        assert [rank.wait() for rank in ranks] == [0, 0, 0]
    found, expected = ((tmp_path / name).read_text().splitlines() for name in ("ours", "theirs"))
    assert found == expected and len(found) == 4 * int(seeds)


PRELUDE = "from mpi4py import MPI\ncomm = MPI.COMM_WORLD\nrank, peer = comm.rank, 1 - comm.rank\n"


def test_it_needs_no_mpi4py_and_follows_its_settings(script):
    path = script("""
sys.modules.pop("mpi4py", None)
sys.meta_path[:] = [finder for finder in sys.meta_path if "PathFinder" not in repr(finder)] + [
    type("Others", (), {"find_spec": lambda name, *rest: None if name == "mpi4py" else
        __import__("importlib.machinery").machinery.PathFinder.find_spec(name, *rest)})
]
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
import mpi4py.MPI
assert not hasattr(mpi4py, "__file__") and not MPI.Is_initialized()
MPI.Init()
print(MPI.get_vendor()[0], MPI.COMM_WORLD.allreduce(1))
MPI.Finalize()
assert MPI.Is_finalized()
""")
    result = ours(2, path)
    assert result.stdout.count("numbacoll 2") == 2 and not result.returncode, result.stderr


@pytest.mark.slow
def test_another_launcher_starts_it_too(script):
    result = on_open_mpi(2, "-m", "numbacoll.mpi", script(PRELUDE + "print(MPI.get_vendor()[0], comm.size)"))
    assert result.stdout.count("numbacoll 2") == 2, result.stderr


def test_facing_receives_are_named(script):
    result = ours(2, script(PRELUDE + "comm.recv(source=peer, tag=7)"))
    assert result.returncode and "DeadlockError: ranks wait for each other" in result.stderr
    assert "waits for rank 1 in a call that receives an object from rank 1 with tag 7" in result.stderr


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [
        ("comm.Abort(7)", 7, "AbortedError 62 [1]"),
        ("os._exit(0)", 0, "RankFailedError 63 [1]"),
        ("sys.exit()", 0, "RankFailedError 63 [1]"),
        ("raise KeyError('why')", 1, "AbortedError 62 [1]"),
    ],
)
def test_a_rank_that_ends_is_named_in_an_mpi_exception(script, ending, status, text):
    path = script(f"""{PRELUDE}import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
request = comm.Irecv(np.empty(1), peer) if rank == 0 else None
comm.Barrier()
if rank:
    {ending}
try:
    request.Wait()
except MPI.Exception as error:
    print(type(error).__name__, error.Get_error_class(), error.ranks, flush=True)
""")
    result = ours(2, path)
    assert result.returncode == status and text in result.stdout, result.stderr


def test_sends_that_nobody_waits_for_arrive_after_their_sender_has_ended(script):
    path = script(f"""{PRELUDE}
part = comm.Dup()
if rank:
    for tag in range(6):
        part.isend(np.full(1 << 20, tag), 0, tag)
    part.Free()
    comm.bsend("last", 0)
else:
    print(comm.recv(), [part.recv(tag=tag)[-1].item() for tag in range(5, -1, -1)])
""")
    result = ours(2, path)
    assert result.stdout == "[0] last [5, 4, 3, 2, 1, 0]\n" and "Warning" not in result.stderr, result.stderr


def test_a_daemon_thread_that_still_listens_does_not_fail_the_exit(script):
    path = script(f"""{PRELUDE}import threading
threading.Thread(target=comm.recv, args=(None, rank), daemon=True).start()
time.sleep(0.3)
comm.Barrier()
""")
    result = ours(2, path)
    assert result.returncode == 0 and "Error" not in result.stderr, result.stderr


def test_fatal_errors_end_the_job(script):
    path = script(f"""{PRELUDE}
comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)
try:
    comm.send(1, dest=9)
except MPI.Exception:
    print("caught")
""")
    result = ours(2, path)
    assert result.returncode == 6 and "dest=9 is out of range" in result.stderr and not result.stdout


@pytest.mark.slow
def test_mpi4pys_own_executor_pickler_and_benchmark_run(script):
    path = script("""
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor
from mpi4py.util import pkl5
assert pkl5.Intracomm(MPI.COMM_WORLD).bcast(np.arange(1 << 20))[-1] == (1 << 20) - 1
with MPICommExecutor() as pool:
    if pool is not None:
        print(sum(pool.map(pow, range(100), [2] * 100)))
""")
    assert ours(3, path).stdout == "[0] 328350\n"
    result = ours(3, "-m", "mpi4py.bench", "ringtest", "-n", 1024, "-l", 10)
    assert "time for 10 loops" in result.stdout and not result.returncode, result.stderr


EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "wants_mpi", NULL, -1};
PyMODINIT_FUNC PyInit_wants_mpi(void) {
    PyObject *mpi = PyImport_ImportModule("mpi4py.MPI");
    return mpi && PyObject_GetAttrString(mpi, "%s") ? PyModule_Create(&module) : NULL;
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.parametrize("asks_for", ["__pyx_capi__", "Datatype"])
def test_an_extension_that_wants_real_handles_is_refused(script, tmp_path, asks_for):
    """Those are what mpi4py's `import_mpi4py()` asks for first, and what a module in Cython does."""
    include = f"-I{sysconfig.get_path('include')}"
    _run(
        "cc",
        "-shared",
        "-fPIC",
        include,
        "-xc",
        "-",
        "-o",
        tmp_path / "wants_mpi.so",
        input=EXTENSION % asks_for,
        check=True,
    )
    result = ours(1, script("from mpi4py.MPI import Datatype\nimport wants_mpi"))
    assert result.returncode == 1 and "NotImplementedError: mpi4py's C API" in result.stderr


EMCEE = """
import emcee, schwimmbad

def log_probability(x):
    return -0.5 * np.sum((x - 3) ** 2)

with schwimmbad.MPIPool() as pool:
    np.random.seed(0)
    sampler = emcee.EnsembleSampler(8, 2, log_probability, pool=pool)
    sampler.run_mcmc(np.random.randn(8, 2), 100)
    print(sampler.get_chain().sum().hex())
"""
FFT = """
from mpi4py import MPI
from mpi4py_fft import PFFT, newDistArray
fft = PFFT(MPI.COMM_WORLD, (17, 18, 20), dtype=float, planner_effort="FFTW_ESTIMATE")
u = newDistArray(fft, False)
u[:] = np.random.default_rng(MPI.COMM_WORLD.rank).random(u.shape)
spectrum = fft.forward(u).copy()
assert np.allclose(fft.backward(spectrum), u)
hashes = MPI.COMM_WORLD.gather([x.real.sum().hex() for x in (spectrum, np.asarray(u.redistribute(0)))])
if hashes:
    print(hashes)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "program"), [("schwimmbad", EMCEE), ("mpi4py_fft", FFT)], ids=["emcee", "fft"]
)
def test_other_peoples_libraries_give_open_mpis_results(script, package, program):
    """`tools/platforms mpi-programs` installs them."""
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    found, expected = ours(4, script(program)), on_open_mpi(4, script(program))
    assert "0x" in expected.stdout and found.stdout == f"[0] {expected.stdout}", found.stderr


@pytest.mark.slow
def test_a_call_that_takes_the_long_way_is_traced_once(script, tmp_path):
    path = script(PRELUDE + "comm.Allreduce(MPI.IN_PLACE, np.ones((2, 3), order='F' if rank else 'C'))")
    assert not ours(2, "--trace", tmp_path / "trace.json", path).returncode
    assert (tmp_path / "trace.json").read_text().count('"Allreduce"') == 2
