"""Checkpoints: a job goes on from the last whole one, and nothing that is there is lost."""

import collections
import enum
import json
import os
import random
import resource
import shutil
import signal
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import numbacoll as nc
from numbacoll.checkpoint import directory, files, writer
from ranks import command, wait_until

Phase = enum.Enum("Phase", "WARM HOT", module="checkpoint_sample")
Pair = collections.namedtuple("Pair", "a b", module="checkpoint_sample")


class Stop(Exception):
    pass


class Average:
    __module__ = "checkpoint_sample"

    def __init__(self):
        self.value = np.zeros(2, np.float32)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def _start(rank):
    """Give a state with every kind of entry. The stored sample is of it, so it must stay as it is."""
    flat = np.zeros(6)
    return {
        "steps": 0,
        "flat": flat,
        "layer": flat[2:].reshape(2, 2).T,
        "half": np.zeros(3, nc.bfloat16),
        "plain": {(1, "é"): [None, 2**70, b"\0", 1j, np.float32(2)], "set": {3}, "phase": Phase.WARM},
        "recent": collections.deque(maxlen=2),
        "average": Average(),
        "rng": np.random.default_rng(rank),
        "rows": np.array([(10 * rank + i, 0) for i in range(3 + rank)], [("name", "i4"), ("age", "f2")]),
    }


def _step(comm, state):
    state["steps"] += 1
    for array in (state["flat"], state["half"], state["average"].value, state["rows"]["age"]):
        array += 1
    state["plain"]["phase"] = Phase.HOT
    state["recent"].append(Pair(state["steps"], "b"))
    state["rng"].random()


def _run(folder, stop, last=None, rank=0, elastic=nc.elastic, state=None, **options):
    """Go on until step `last`, which finishes the job, or until an exception in the step after `stop`."""

    def step(comm, state):
        _step(comm, state)
        if state["steps"] > stop:
            comm.barrier()
            raise Stop
        return state["steps"] == last

    state = state or _start(rank)
    try:
        elastic(step, state, checkpoint=folder, **{"local": ["rng"], "sharded": ["rows"]} | options)
    except (Stop, nc.AbortedError):
        assert state["steps"] == stop
    return state


def _check(state, steps, names):
    average = state["average"]["value"] if isinstance(state["average"], dict) else state["average"].value
    for array in (state["flat"], state["layer"], state["half"], average, state["rows"]["age"]):
        assert (array == steps).all()
    assert state["plain"] == _start(0)["plain"] | {"phase": Phase.HOT} and state["half"].dtype == nc.bfloat16
    assert (state["steps"], state["recent"].maxlen, state["recent"][-1].a) == (steps, 2, steps)
    assert state["rows"]["name"].tolist() == list(names)


def _contents(folder):
    return {path: path.read_bytes() for path in folder.glob("step-*/*")}


_NAMES = [0, 1, 2, 10, 11, 12, 13]  # of the rows of two ranks


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_job_goes_on_with_any_number_of_ranks_and_from_the_first_format(
    together, tmp_path, size, is_stored
):
    if is_stored:
        shutil.copytree(Path(__file__).with_name("checkpoint_format_1"), tmp_path, dirs_exist_ok=True)
    else:
        together(2, lambda rank, elastic: _run(tmp_path, 3, None, rank, elastic))
    _check(loaded := nc.load_checkpoint(tmp_path), 3, _NAMES)
    assert loaded["rng"].random() == np.random.default_rng(0).random(4)[3]
    states = together(size, lambda rank, elastic: _run(tmp_path, 9, 5, rank + 7, elastic))
    for rank, (state, names) in enumerate(zip(states, np.array_split(_NAMES, size))):
        _check(state, 5, names)
        seed, draws = (rank, 5) if rank < 2 else (rank + 7, 2)
        assert state["rng"].random() == np.random.default_rng(seed).random(draws + 1)[-1]
    _check(nc.load_checkpoint(tmp_path), 5, _NAMES)
    assert sorted(path.name[:14] for path in tmp_path.iterdir()) == ["lock", "step-000000005"]


def test_numpy_alone_reads_the_arrays(tmp_path):
    _run(tmp_path, 3)
    with np.load(next(tmp_path.glob("step-*/shared.npz")), allow_pickle=False) as archive:
        assert archive["array-0"].tolist() == [3] * 6


def test_a_finished_job_makes_no_step_until_its_marker_is_deleted(tmp_path, caplog):
    _run(tmp_path, 9, 3)
    _check(_run(tmp_path, 9, 5), 3, range(3))
    assert "of a finished job, so no step runs" in caplog.text
    next(tmp_path.glob("step-*/finished")).unlink()
    _check(_run(tmp_path, 9, 5), 5, range(3))


def test_steps_go_on_during_a_write_and_do_not_reach_it(tmp_path, monkeypatch):
    may_write, write, found = threading.Event(), files._write_archive, []
    monkeypatch.setattr(files, "_write_archive", lambda *args: may_write.wait(60) and write(*args))

    def step(comm, state):
        _step(comm, state)
        if state["steps"] % 3 == 0:
            may_write.set()
            wait_until(lambda: "numbacoll-checkpoint" not in [t.name for t in threading.enumerate()])
            found.append(nc.load_checkpoint(tmp_path))
            if len(found) < 5:
                may_write.clear()
        return len(found) == 5

    nc.elastic(step, _start(0), local=["rng"], sharded=["rows"], checkpoint=tmp_path, checkpoint_every=0)
    for state, steps in zip(found, (1, 3, 6, 9, 12), strict=True):
        _check(state, steps, range(3))


def test_a_damaged_or_cut_file_is_refused_or_still_gives_the_same_state(tmp_path):
    _run(tmp_path, 3)
    rng, whole, refused = random.Random(0), _contents(tmp_path), 0
    for _ in range(200):
        path, good = rng.choice(list(whole.items()))
        bad, place = bytearray(good), rng.randrange(len(good))
        bad[place] ^= 1 << rng.randrange(8)
        path.write_bytes(rng.choice([bad, bad, good[:place]]))
        try:
            _check(nc.load_checkpoint(tmp_path), 3, range(3))
        except nc.CheckpointError as error:
            assert str(path.parent) in str(error)
            refused += 1
        path.write_bytes(good)
    assert refused > 100


def _later_format(folder):
    (path := folder / files.MANIFEST).write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))


@pytest.mark.parametrize(
    ("spoil", "options", "reason"),
    [
        (lambda folder: os.truncate(folder / "rank-1.npz", 500), {}, "damaged or cut short: rank-1.npz"),
        (lambda folder: (folder / "shared.npz").unlink(), {}, "cut short: it lacks shared.npz"),
        (lambda folder: shutil.copy(folder / "rank-0.npz", folder / "rank-1.npz"), {}, "another rank"),
        (_later_format, {}, "has format 2, from numbacoll"),
        (print, {"local": ["rng", "half"]}, "another program: local= is ['rng'] there"),
        (print, {"flat": np.zeros(7)}, "state['flat'] starts as float64[6] there, and float64[7] here"),
        (print, {"more": 1}, "another program: state['more'] starts as absent there"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_refused_and_kept(together, tmp_path, spoil, options, reason):
    shutil.copytree(Path(__file__).with_name("checkpoint_format_1"), tmp_path, dirs_exist_ok=True)
    spoil(directory.checkpoints_in(tmp_path)[0])
    before = _contents(tmp_path)

    def work(rank, elastic):
        if "local" in options:
            return _run(tmp_path, 9, 5, rank, elastic, **options)
        return _run(tmp_path, 9, 5, rank, elastic, _start(rank) | options)

    errors = together(2, work)
    assert nc.CheckpointError in map(type, errors) and all(reason in str(error) for error in errors), errors
    assert _contents(tmp_path) == before


def test_a_re_saved_manifest_and_stray_files_change_nothing(tmp_path):
    _run(tmp_path, 3)
    path = next(tmp_path.glob("step-*/manifest.json"))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    for stray in (tmp_path / "notes.txt", tmp_path / ".DS_Store", tmp_path / "step-9.txt"):
        stray.write_text("mine")
    _check(_run(tmp_path, 9, 5), 5, range(3))
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "step-9.txt").read_text() == "mine"


def test_a_directory_that_cannot_be_used_fails_before_the_first_step(together, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(nc.CheckpointError, match="cannot be written"):
        nc.elastic(pytest.fail, {}, checkpoint=tmp_path / "file" / "below")
    for error in together(2, lambda rank, elastic: elastic(pytest.fail, {}, checkpoint=tmp_path / str(rank))):
        assert "must be on a file system that all ranks share" in str(error)
    with pytest.raises(nc.CheckpointError, match="there is no checkpoint in"):
        nc.load_checkpoint(tmp_path / "0")


def test_two_live_jobs_cannot_use_one_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "_LOCK_SECONDS", 0)

    def step(comm, state):
        with pytest.raises(nc.CheckpointError, match="in use by another job"):
            nc.elastic(pytest.fail, {"x": 0}, checkpoint=tmp_path)
        state["x"] += 1
        return True

    nc.elastic(step, {"x": 0}, checkpoint=tmp_path)
    assert nc.elastic(step, {"x": 0}, checkpoint=tmp_path) == {"x": 1}


def test_a_write_that_fails_is_reported_and_the_last_checkpoint_stays(workers, tmp_path, capfd):
    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        _run(tmp_path / "saved", 99, 50, checkpoint_every=0)

    _run(tmp_path / "saved", 3)
    workers.start_world(1, work)
    error = workers.result(0)
    assert type(error) is nc.CheckpointError and "step 50: File too large; the last one stays" in str(error)
    assert "did not take the checkpoint of step 4" in capfd.readouterr().err
    _check(nc.load_checkpoint(tmp_path / "saved"), 3, range(3))


@pytest.mark.slow
def test_a_death_at_any_call_to_the_file_system_leaves_a_whole_checkpoint(tmp_path):
    def run_until_call(folder, number):
        """Make a step, save it, and exit at once in that call. Tell whether there were so many calls."""
        if pid := os.fork():
            return os.waitpid(pid, 0)[1] == 0
        calls = iter(range(number))
        for name in ("fsync", "rename", "replace", "unlink", "rmdir", "mkdir"):
            real = getattr(os, name)
            setattr(
                os, name, lambda *a, real=real, **k: real(*a, **k) if 1 + next(calls, -1) else os._exit(0)
            )
        try:
            _run(folder, 4)
        finally:
            os._exit(1)

    _run(tmp_path / "first", 3)
    found = []
    while run_until_call(
        folder := shutil.copytree(tmp_path / "first", tmp_path / str(len(found))), len(found)
    ):
        found.append(nc.load_checkpoint(folder)["steps"])
        _check(_run(folder, 9, 6), 6, range(3))
        assert len(list(folder.iterdir())) == 2
    assert found == sorted(found) and set(found) == {3, 4}


def test_a_rank_needs_memory_only_for_its_own_rows(tmp_path):
    rows = np.arange(8 << 20)
    nc.elastic(lambda comm, state: True, {"rows": rows}, sharded=["rows"], checkpoint=tmp_path)
    target = np.empty(1 << 20, rows.dtype)
    tracemalloc.start()
    files.CheckpointReader(directory.checkpoints_in(tmp_path)[0]).read_rows(0, 0, 12345, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 6 and (target == rows[12345:][: len(target)]).all()


_PREEMPTED = """
import signal
def step(comm, state):
    state["rows"] += 1
    if state["steps"] == int(sys.argv[2]):
        comm.barrier()
        comm.rank or os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60) if comm.rank == 0 else comm.barrier()
    state["steps"] += 1
rows = np.full(2, 100 * int(os.environ["NUMBACOLL_RANK"]))
nc.elastic(step, {"steps": 0, "rows": rows}, sharded=["rows"], checkpoint=sys.argv[1])
"""


def test_sigterm_saves_the_last_step_that_counted(script, tmp_path):
    for size, steps in ((3, 5), (2, 8)):
        result = command("run", "-n", size, script(_PREEMPTED), tmp_path / "saved", steps)
        state = nc.load_checkpoint(tmp_path / "saved")
        assert result.returncode == 128 + signal.SIGTERM and state["steps"] == steps
        assert (state["rows"] - steps).tolist() == [0, 0, 100, 100, 200, 200]


def test_the_programs_own_handler_of_sigterm_still_runs_and_is_put_back(tmp_path):
    def step(comm, state):
        state["x"] += 1
        if state["x"] == 3:
            signal.raise_signal(signal.SIGTERM)
        return seen

    seen = []
    before = signal.signal(signal.SIGTERM, own := lambda *_: seen.append(nc.load_checkpoint(tmp_path)))
    try:
        nc.elastic(step, {"x": 0}, checkpoint=tmp_path)
    finally:
        assert signal.signal(signal.SIGTERM, before) is own
    assert (seen, nc.load_checkpoint(tmp_path)) == ([{"x": 2}], {"x": 3})


@pytest.mark.slow
def test_a_module_and_its_optimizer_go_on_as_if_never_stopped(tmp_path):
    import torch

    def train(stop, folder):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).bfloat16()
        optimizer, rng = torch.optim.Adam(model.parameters()), torch.Generator().manual_seed(1)

        def step(comm, state):
            optimizer.zero_grad()
            model(torch.randn(4, 3, generator=rng).bfloat16()).exp().sum().backward()
            optimizer.step()
            state["steps"] += 1
            if state["steps"] == stop:
                raise Stop
            return state["steps"] == 6

        nc.elastic(step, {"model": model, "optimizer": optimizer, "rng": rng, "steps": 0}, checkpoint=folder)
        return model.state_dict()

    with pytest.raises(Stop):
        train(3, tmp_path)
    expected = train(None, None)
    for found in (train(None, tmp_path), nc.load_checkpoint(tmp_path)["model"]):
        torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_a_draft_that_another_rank_renames_just_as_it_is_made_is_no_error(tmp_path, monkeypatch):
    def write(self, own):
        real(self, own)
        raise FileExistsError(17, "File exists")

    real = writer.Writer._write
    monkeypatch.setattr(writer.Writer, "_write", write)
    nc.elastic(lambda *_: True, {"steps": 7}, checkpoint=tmp_path)
    assert nc.load_checkpoint(tmp_path) == {"steps": 7}
