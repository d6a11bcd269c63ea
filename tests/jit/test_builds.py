"""The release, checked and interpreted builds of the engine."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import numbacoll as nc

SAMPLE = """
from numbacoll.pyobjects.arena import Arena, allocate, release
from numbacoll.jit.functions import compiled, inline
from numbacoll.jit.intrinsics import on_stack
from numbacoll.jit.structs import Words


@inline
def halved(value: int) -> int:
    assert value > 0 and (value == 1 or value % 2 == 0)
    return value // 2


@compiled
def show(value: int) -> int:
    print("half of", value, "is", halved(value))
    return value


@compiled
def on_the_stack(index: int) -> None:
    on_stack(Words, 4)[index] = 1


@compiled
def in_an_arena(index: int) -> None:
    arena = on_stack(Arena)
    Words(allocate(arena, 32))[index] = 1
    release(arena)


@compiled
def store(words: Words, index: int) -> None:
    words[index] = 1
"""


@pytest.fixture
def run(script):
    def run(build, program, *prefix):
        env = os.environ | {"NUMBACOLL_BUILD": build}
        return subprocess.run(
            [*prefix, sys.executable, script(program)], env=env, capture_output=True, text=True
        )

    return run


@pytest.mark.parametrize("build", ["release", "checked", "interpreted"])
def test_compiled_code_prints_and_asserts_but_for_the_release(run, build):
    result = run(build, SAMPLE + "assert show(6) == 6 and show(1); show(3)")
    assert result.stdout == "half of 6 is 3\nhalf of 1 is 0\n" + "half of 3 is 1\n" * (build == "release")
    has_failed = "AssertionError" in result.stderr and "assert value > 0 and" in result.stderr
    assert has_failed == (build != "release"), result.stderr


@pytest.mark.parametrize(
    ("call", "text"),
    [
        ("on_the_stack", "outside its array of 4 in __main__.on_the_stack"),
        ("in_an_arena", "past the end of its"),
    ],
)
def test_the_checked_build_finds_a_write_past_the_end(run, call, text):
    result = run("checked", SAMPLE + f"{call}(3); print('fine'); {call}(4)")
    assert result.stdout == "fine\n" and text in result.stderr


def test_scratch_memory_ends_at_a_guard_page_in_the_checked_build(run):
    program = SAMPLE + "comm = nc.init(); words = Words(comm._dispatcher.connections.reserve(640))\n"
    result = run("checked", program + "store(words, 79); print('fine', flush=True); store(words, 80)")
    assert result.stdout == "fine\n" and result.returncode == -signal.SIGSEGV


@pytest.mark.slow
def test_machine_code_has_the_names_of_its_functions(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBACOLL_CACHE_DIR", str(tmp_path / "cache"))
    run("release", "nc.scaled_add(np.ones(1), 1)")
    code = b"".join(path.read_bytes() for path in tmp_path.glob("cache/*/*"))
    assert b"numbacoll.kernels.sweeps.arrange." in code and b"numbacoll.kernel.scaled_add.float64." in code


def test_an_unknown_build_is_refused(run):
    assert "NUMBACOLL_BUILD must be release, checked or interpreted" in run("debug", "nc.init()").stderr


def _work(comm):
    seen, rank, size = set(), comm.rank, comm.world_size
    for count in (3, 70_000):
        x = np.arange(count, dtype="f4")
        assert (comm.allreduce(x * (rank + 1)) == x * 6).all()
        assert (
            comm.sendrecv(x + rank, (rank + 1) % size, None, (rank - 1) % size) == x + (rank - 1) % size
        ).all()
    assert comm.iallreduce({"x": np.ones(2, "f2"), "n": 1.5}).wait()["n"] == 4.5
    assert comm.allgather_object({"rank": [rank, "é"]})[2] == {"rank": [2, "é"]}
    assert nc.wait_all([comm.irecv(None, rank), comm.isend(np.ones(2), rank)])[0].sum() == 2
    assert [len(part) for part in comm.allgatherv(nc.scaled_add(np.ones(rank), 1))] == [0, 1, 2]
    with pytest.raises(nc.MismatchError if rank else TypeError):
        comm.allreduce(np.ones(2) if rank else "text")
    with comm.split(0) as part:
        part.barrier()
    sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))
    comm.allreduce(np.ones(3, "f4"))
    sys.setprofile(None)
    return {"tree_reduce", "run_phases", "describe"} <= seen


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_interpreted_ranks_run_as_python_beside_a_compiled_one(start_ranks, backend):
    builds = [["env", f"NUMBACOLL_BUILD={build}"] for build in ("interpreted", "checked", "interpreted")]
    ranks = start_ranks(_work, 3, prefixes=builds, backend=backend)
    assert [ranks.result(rank) for rank in range(3)] == [True, False, True]
