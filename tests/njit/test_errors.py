"""Compiled callers get Python's exceptions, and their functions can be cached."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numba
import numpy as np
import pytest

import numbacoll as nc
from numbacoll.calls.njit import abi
from numbacoll.calls.njit.numba_types import COMMUNICATOR
from ranks import command


@numba.njit
def _reduce(comm, x, op, root, out):
    return comm.reduce(x, op, root=root, out=out)


@numba.njit
def _swap(comm, x, peer, out, tag):
    comm.sendrecv(x, peer, out, peer, tag=tag)


@numba.njit
def _post(comm, x, peer, out, tag):
    receiving = comm.irecv(out, peer, tag=tag)
    comm.isend(x, peer, tag=tag).wait()
    return receiving.wait(), receiving.wait()


def _error(function, *args):
    with pytest.raises((nc.Error, TypeError, ValueError)) as caught:
        function(*args)
    return type(caught.value), str(caught.value).split("\n")[-2:] if "#" in str(caught.value) else str(
        caught.value
    )


def test_bad_arguments_and_mismatches_raise_what_python_raises(run_ranks):
    def work(comm):
        x, peer, is_bad = np.ones(3), 1 - comm.rank, comm.rank == 1
        cases = [
            (_reduce, np.ones(3 + is_bad), "sum", 0, x),
            (_reduce, x, "mean" if is_bad else "sum", 0, x),
            (_reduce, x, "band" if is_bad else "sum", 0, x),
            (_reduce, x, "sum", -comm.rank, x),
            (_reduce, x, "sum", 1, np.ones(3 + is_bad)),
            (_swap, x, peer, np.ones(3 + is_bad), 0),
            (_swap, x, peer, x, -1),
            (_swap, x, 2, x, 0),
            (_post, np.ones(2), peer, x, 0),
            (_post, x, peer, x, 2**31),
        ]
        for function, *args in cases:
            assert _error(function, comm, *args) == _error(function.py_func, comm, *args), args
        assert threading.get_ident() not in abi.ERRORS
        got, again = _post(comm, x * comm.rank, peer, np.zeros(3), 1)
        comm.close()
        assert _error(_swap, comm, x, peer, x, 0) == (nc.Error, "the communicator is closed")
        return got[0], again[0]

    assert run_ranks(work, 2, threads=True) == [(1, 1), (0, 0)]


def test_compiled_code_can_catch_an_error_and_go_on(run_ranks):
    @numba.njit
    def retry(comm):
        try:
            comm.allreduce(np.ones(1 + comm.rank))
        except Exception:
            return comm.allreduce(1)
        return -1

    assert run_ranks(retry, 2, threads=True) == [2, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda comm: comm.allgather_object(1), "cannot use a communicator's allgather_object; it has rank"),
        (lambda comm: comm.recv(None, 0), "out must be an array, not none"),
        (lambda comm: comm.allreduce([1, 2]), "x must be an array or a number, not list"),
        (lambda comm: comm.allreduce(1, "mean"), "write 'avg'"),
        (lambda comm: comm.send(1, 0.5), "dst must be an integer or None, not float64"),
        (lambda comm: comm.alltoall(1.0), "x must be an array with an axis, not float64"),
        (lambda comm: comm.barrier(1), "too many positional arguments"),
    ],
)
def test_an_unsupported_call_fails_to_compile_with_a_short_message(call, message):
    with nc.init() as comm, pytest.raises(numba.TypingError, match=message) as caught:
        numba.njit(call)(comm)
    assert len(str(caught.value).splitlines()) <= 14, str(caught.value)


def test_a_call_in_a_prange_is_refused_since_that_swallows_errors(script):
    path = script("""
import numba

def total(comm):
    count = 0
    for i in numba.prange(64):
        count += add(comm) if HIDDEN else comm.allreduce(1)
    return count

add = numba.njit(lambda comm: comm.allreduce(1))
with nc.init() as comm:
    for HIDDEN in (False, True):
        try:
            numba.njit(total, parallel=True)(comm), comm.barrier()
        except (numba.TypingError, nc.AbortedError, SystemError) as error:
            error = error.__cause__ if isinstance(error, SystemError) else error  # Numba's doing
            print(type(error).__name__, "cannot be called in a prange" in str(error))
""")
    result = command("run", "-n", 1, path, env={"NUMBA_NUM_THREADS": "2"})
    assert result.stdout == "[0] TypingError True\n[0] AbortedError True\n", result.stdout + result.stderr


def test_dropped_handles_keep_their_arrays_and_take_bounded_memory():
    @numba.njit
    def flood(comm, count, receives):
        out, total = np.zeros(9000 if count < 100 else 1), 0.0
        for i in range(count):
            comm.isend(np.full(len(out), float(i)), 0)
            if receives and i % 10 == 9:
                for _ in range(10):
                    total += comm.recv(out, 0)[-1]
        return total

    with nc.init() as comm:
        assert flood(comm, 90, True) == sum(range(90)) and flood(comm, 200_000, True) == sum(range(200_000))
        with pytest.raises(nc.Error, match="65536 posted messages that are unfinished"):
            flood(comm, 200_000, False)
        assert comm.recv(None, 0)[0] == 0
        with pytest.warns(RuntimeWarning, match="messages of compiled code unfinished"):
            comm.close()


def _spin(comm):
    while True:
        comm.allreduce(1.0)


@pytest.mark.parametrize(("how", "nogil"), [("kill", False), ("interrupt", False), ("interrupt", True)])
def test_a_death_or_ctrl_c_ends_a_compiled_loop(start_ranks, how, nogil):
    def work(comm):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        spin = numba.njit((numba.typeof(comm),), nogil=nogil)(_spin)
        comm.barrier()
        if comm.rank:  # this thread also shows that the loop lets others run
            number = signal.SIGKILL if how == "kill" else signal.SIGINT
            threading.Thread(target=lambda: (time.sleep(0.3), os.kill(os.getpid(), number))).start()
        try:
            with comm:
                spin(comm)
        except (KeyboardInterrupt, nc.Error) as error:
            return type(error), getattr(error, "ranks", None)

    ranks = start_ranks(work, 2)
    assert ranks.result(0) == (nc.RankFailedError if how == "kill" else nc.AbortedError, [1])
    assert how == "kill" or ranks.result(1) == (KeyboardInterrupt, None)


def test_a_second_process_loads_the_cached_function_without_compiling(script):
    path = script("""
import numba

@numba.njit(cache=True, nogil=True)
def step(comm, x):
    comm.isend(x, 1 - comm.rank).wait()
    return comm.allreduce(comm.recv(x, nc.ANY)[0], "max")

with nc.init() as comm:
    print(step(comm, np.full(1, comm.rank + 1.0)), step.stats.cache_hits.total())
""")
    first, second = (command("run", "-n", 2, path) for _ in range(2))
    assert first.stdout.count("2.0") == 2 and second.stdout.count("2.0 1") == 2, first.stderr + second.stderr


def test_numbas_other_users_do_not_load_the_engine():
    program = (
        "import sys, numba; numba.njit(lambda: 1)(); print([m for m in sys.modules if 'numbacoll.c' in m])"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "njit.methods" in loaded and "dispatcher" not in loaded


def test_a_global_communicator_is_refused_with_the_remedy():
    with nc.init() as comm, pytest.raises(numba.TypingError, match="pass the communicator as an argument"):
        numba.njit(lambda x: comm.allreduce(x))(1)


def test_the_indexes_that_numba_stored_with_the_first_release_open_and_are_stale():
    names = []
    for path in Path(__file__).with_name("index_0.2.0").iterdir():
        with path.open("rb") as file:
            pickle.load(file)  # Numba's version
            _, overloads = pickle.loads(file.read())
        names += [
            kind for signature, *_ in overloads for kind in signature if "numbacoll" in type(kind).__module__
        ]
    assert sorted(type(kind).__name__ for kind in names) == ["CommunicatorType", "HandleType", "ReducerType"]
    assert COMMUNICATOR not in names
