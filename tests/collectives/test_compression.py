"""`compress`: its values, its feedback, its bytes, and what it refuses."""

import copy
import importlib.util
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import model
import numbacoll as nc
from numbacoll.collectives import planner
from numbacoll.testing.simulation import simulate

ERRORS = {8: 0.025, 4: 0.45}  # of one call on normal values, over the result's norm


def _normal(seed, shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(model.dtype_of(dtype))


def _error(result, exact):
    return np.linalg.norm(np.float64(result) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("seed", range(16))
def test_all_ranks_get_the_same_bits_and_errors_do_not_pile_up(monkeypatch, seed):
    monkeypatch.setattr(planner, "_LEAST_PIECE", 64)
    rng, calls = random.Random(seed), 20
    hosts = [host for host in range(rng.randint(2, 6)) for _ in range(rng.choice([1, 1, 2, 3]))]
    rng.shuffle(hosts)
    sites = [host % 2 * (seed % 3 == 0) for host in hosts]
    bits, op, count = rng.choice([8, 4]), rng.choice(["sum", "avg"]), rng.choice([100, 257, 5000, 30_011])
    dtype = ["float32", "bfloat16", "float16", "float64"][seed % 4]
    inputs = [_normal(rank, count, dtype) for rank in range(len(hosts))]
    exact = np.sum(np.float64(inputs), 0) / (len(hosts) if op == "avg" else 1)

    def work(comm):
        codec, mine = nc.Quantizer(bits), inputs[comm.rank]
        fresh = (lambda: model.scattered(mine, comm.rank)) if comm.rank % 2 else mine.copy
        return np.stack([comm.allreduce(fresh(), op, compress=codec) for _ in range(calls)])

    first, *others = simulate(work, hosts, sites=sites)[0]
    for results in others:
        model.assert_same(results, first)
    assert 0 < _error(first[0], exact) < ERRORS[bits]
    assert _error(np.float64(first).mean(0), exact) < 1.5 * ERRORS[bits] / calls + 0.003 * (
        dtype == "bfloat16"
    )


@pytest.mark.parametrize(("bits", "fewer"), [(8, 3.8), (4, 7.3)])
@pytest.mark.parametrize("hosts", ["abcd", "aabb"])
def test_it_sends_fewer_bytes(hosts, bits, fewer):
    def sent(make):
        network = simulate(lambda comm: comm.allreduce(np.ones(1 << 19, "f4"), compress=make()), hosts)[1]
        return sum(network.sent.values())

    assert sent(lambda: None) / sent(lambda: nc.Quantizer(bits)) > fewer


@pytest.mark.parametrize("bits", [8, 4])
def test_the_digits_example_stays_with_float32(bits):
    spec = importlib.util.spec_from_file_location(
        "digits", Path(__file__).parents[2] / "examples/train_digits.py"
    )
    spec.loader.exec_module(digits := importlib.util.module_from_spec(spec))

    def train(comm):
        weights, codec = digits.initial_weights(), nc.Quantizer(bits)
        for batch in (batch for epoch in range(digits.EPOCHS) for batch in digits.batches(epoch)):
            grad = digits.gradient(weights, batch[comm.rank :: comm.world_size])[0]
            comm.allreduce_scaled_add(weights, grad, b=-digits.RATE / digits.BATCH, compress=codec)
        return weights

    drift = _error(simulate(train, "abcd")[0][0], digits.train_alone())
    assert drift < 0.002


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_an_infinity_or_nan_shows_where_it_is_and_poisons_nothing(bits, dtype):
    def work(comm):
        codec, x = nc.Quantizer(bits), np.ones(3000, dtype)
        x[[[0, 700, 2999], [1, 700], [2, 1500]][comm.rank]] = [np.inf, -np.inf, np.nan][comm.rank]
        return [comm.allreduce(y, compress=codec) for y in (x, np.ones(3000, dtype))]

    wanted = np.full(3000, 3.0)
    wanted[[0, 2999]], wanted[1], wanted[[2, 700, 1500]] = np.inf, -np.inf, np.nan
    for spoilt, later in simulate(work, "abc")[0]:
        np.testing.assert_allclose(spoilt, wanted, 1e-3)
        np.testing.assert_allclose(later, 3, 1e-3)


@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 0), ("f4", 1e-30), ("f4", 1.1e38), ("f8", 1e300), ("f8", 1e-300)]
)
def test_it_has_the_range_of_its_dtype(dtype, size):
    def work(comm):
        return comm.allreduce(np.array([size, -size] * 200, dtype), compress=nc.Quantizer())

    np.testing.assert_allclose(simulate(work, "abc")[0][0], [3 * size, -3 * size] * 200, 1e-5)


def _nest(rank):
    tied = _normal(rank + 9, 700)
    parts = [_normal(rank, (30, 40), "bfloat16"), _normal(rank, 20_000)[::2], np.zeros(0, "f4"), tied, tied]
    return {"layers": parts, "bias": _normal(rank, 3, "float64"), "seen": 32, "name": "model"}


def test_every_form_of_the_call_gives_the_same(on_hosts):
    def work(comm):
        def twice(call):
            codec = nc.Quantizer(4)
            return [call(_nest(comm.rank), codec) for _ in range(2)]

        def recorded(x, codec):
            arrays = {key: x[key] for key in ("layers", "bias")}
            with comm.record() as program:
                comm.allreduce(arrays, compress=codec)
                comm.allreduce(exact := np.full(3, 1 / 3, "f4"))
            program.run()
            assert (exact == np.float32(1 / 3) * 3).all()
            return x

        plain = twice(lambda x, codec: comm.allreduce(x, compress=codec))
        assert (plain[0]["seen"], plain[0]["name"]) == (96, "model")
        for call in (lambda x, codec: comm.iallreduce(x, compress=codec).wait(), recorded):
            for result, wanted in zip(twice(call), plain):
                for a, b in zip([result["bias"], *result["layers"]], [wanted["bias"], *wanted["layers"]]):
                    model.assert_same(a, b)
        return plain[0]["layers"]

    first, *others = on_hosts("abb", work)
    for i, leaf in enumerate(first):
        for theirs in others:
            model.assert_same(theirs[i], leaf)
        if leaf.size:
            assert _error(leaf, sum(np.float64(_nest(rank)["layers"][i]) for rank in range(3))) < ERRORS[4]


def test_out_and_the_fused_update_leave_the_source_alone(on_hosts):
    import torch

    def work(comm):
        y, out, x = _normal(comm.rank, 999, "float16"), torch.empty(999, dtype=torch.half), np.ones(999, "f4")
        comm.allreduce(y, "avg", out=out, compress=nc.Quantizer())
        comm.iallreduce_scaled_add(x, y, a=0, b=2, op="avg", compress=nc.Quantizer()).wait()
        model.assert_same(y, _normal(comm.rank, 999, "float16"))
        model.assert_same((x / 2).astype("f2"), out.numpy())
        return x

    exact = sum(np.float64(_normal(rank, 999, "float16")) for rank in range(2))
    assert 0 < _error(on_hosts("ab", work)[0], exact) < ERRORS[8]


def test_within_a_host_it_gives_the_defined_value(run_ranks):
    def work(comm):
        return comm.allreduce(_normal(comm.rank, 5000), compress=nc.Quantizer(4))

    model.assert_same(
        run_ranks(work, 3, threads=True)[0], model.reduced([_normal(r, 5000) for r in range(3)], "sum")
    )


@pytest.mark.parametrize("again", ["fresh", "used", "pickled", "copied"])
def test_a_codec_goes_on_from_its_state(again):
    def work(comm):
        def call(codec):
            return comm.allreduce(_nest(comm.rank), compress=codec)["layers"][1]

        codec, other = nc.Quantizer(4), nc.Quantizer(4)
        empty, first, state = codec.state_dict(), call(codec), codec.state_dict()
        assert state["residuals"]["x['layers'][0]"].shape == (30, 40)
        if again == "used":
            call(other), call(other)
        other.load_state_dict(state)
        other = {"pickled": pickle.loads(pickle.dumps(codec)), "copied": copy.deepcopy(codec)}.get(
            again, other
        )
        second = call(codec)
        assert (second != first).any()
        model.assert_same(call(other), second)
        codec.load_state_dict(empty)
        model.assert_same(call(codec), first)

    simulate(work, "abc")


def test_a_bad_state_is_refused_and_changes_nothing():
    def work(comm):
        comm.allreduce(_normal(comm.rank, 9), compress=(codec := nc.Quantizer()))
        before = codec.state_dict()
        for state, problem in [
            ([], "state_dict"),
            (before | {"bits": 4}, "bits=4, not 8"),
            (
                before | {"residuals": {"x": np.zeros(8)}},
                r"x was of shape \(9,\), and is now of shape \(8,\)",
            ),
            (before | {"residuals": {"x": np.full(9, np.nan)}}, "finite"),
        ]:
            with pytest.raises(ValueError, match=problem):
                codec.load_state_dict(state)
        model.assert_same(codec.state_dict()["residuals"]["x"], before["residuals"]["x"])
        (loaded := nc.Quantizer()).load_state_dict(before)
        with pytest.raises(ValueError, match="one array or nest"):
            comm.allreduce(np.ones(8), compress=loaded)

    simulate(work, "ab")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize(
    ("x", "options", "error", "problem"),
    [
        (np.ones(6, "f4"), {}, ValueError, r"x was float32\[5\], and is now float32\[6\]"),
        (np.ones(5, "f8"), {}, ValueError, "one array or nest"),
        ([np.ones(5, "f4")], {}, ValueError, "x was float32.5., and is now absent"),
        (np.ones(5, "i4"), {}, TypeError, "real floats, and x is int32"),
        (np.ones(5, "c8"), {}, TypeError, "x is complex64"),
        ({"n": np.ones(5, "i8")}, {}, TypeError, r"x\['n'\] is int64"),
        (1.5, {}, TypeError, "needs an array"),
        (np.ones(5, "f4"), {"op": "max"}, ValueError, "'sum' and 'avg', not max"),
        (np.ones(5, "f4"), {"compress": 8}, TypeError, "nc.Quantizer or None, not int"),
    ],
)
def test_what_a_codec_cannot_serve_is_refused(hosts, x, options, error, problem):
    def work(comm):
        codec = nc.Quantizer()
        comm.allreduce(np.ones(5, "f4"), compress=codec)
        with pytest.raises(error if comm.rank else nc.MismatchError, match=problem):
            comm.allreduce(x, **{"compress": codec} | options) if comm.rank else comm.barrier()
        return comm.allreduce(np.ones(5, "f4"), "avg", compress=codec)[0]

    assert simulate(work, hosts)[0] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("bits", "error"), [(16, ValueError), (True, ValueError), (8.0, TypeError), ("8", TypeError)]
)
def test_other_widths_are_refused(bits, error):
    with pytest.raises(error, match="bits must be"):
        nc.Quantizer(bits)


@pytest.mark.parametrize("hosts", ["aaa", "abc"])
@pytest.mark.parametrize("bits", [None, 4])
def test_ranks_that_differ_in_compress_get_a_mismatch(hosts, bits):
    def work(comm):
        x, codec = _normal(0, 900), nc.Quantizer()
        with pytest.raises(
            nc.MismatchError, match=r"ranks 0-1: allreduce\(sum, compress=Quantizer\(bits=8\)\)"
        ) as e:
            comm.allreduce(x, compress=codec if comm.rank < 2 else bits and nc.Quantizer(bits))
        model.assert_same(x, _normal(0, 900))
        assert comm.allreduce(np.ones(7), compress=codec)[0] == pytest.approx(3)  # it has served nothing yet
        return e.value.ranks

    assert simulate(work, hosts)[0] == [[2]] * 3


@pytest.mark.slow
def test_a_codec_in_an_elastic_state_goes_through_a_checkpoint(tmp_path, run_ranks):
    def step(comm, state):
        state["total"] += comm.allreduce(_normal(comm.rank, 300), compress=state["codec"])
        state["steps"] += 1
        return state["steps"] % 5 == 0

    def work(comm):
        for run in range(2):
            state = {"total": np.zeros(300, "f4"), "steps": 0, "codec": nc.Quantizer(4)}
            place = {"rank": comm.rank, "world_size": 2, "job": f"run {run}", "backend": "tcp"}
            nc.elastic(step, state, local=["codec"], checkpoint=tmp_path, **place)
            comm.barrier()
            for mark in tmp_path.glob("*/finished") if comm.rank == 0 else ():
                mark.unlink()
            comm.barrier()
        return state["total"]

    def undisturbed(comm):
        state = {"total": np.zeros(300, "f4"), "steps": 0, "codec": nc.Quantizer(4)}
        for _ in range(10):
            step(comm, state)
        return state["total"]

    model.assert_same(run_ranks(work, 2)[0], simulate(undisturbed, "ab")[0][0])


@pytest.mark.slow
def test_it_takes_our_links_under_another_back_end(on_hosts):
    def work(comm):
        return comm.allreduce(_normal(comm.rank, 999), compress=nc.Quantizer())

    wanted = simulate(work, "ab")[0][0]
    model.assert_same(on_hosts("ab", work, backend="gloo")[0], wanted)


def test_the_trace_shows_which_algorithm_ran(on_hosts, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBACOLL_TRACE", str(trace := tmp_path / "trace.json"))

    def work(comm):
        for count, codec in (1, None), (1 << 20, None), (1000, nc.Quantizer()):
            comm.allreduce(np.ones(count), compress=codec)

    on_hosts("abc", work)
    events = [e for e in json.loads(trace.read_text()) if e["name"] == "allreduce"]
    assert {e["args"]["algorithm"] for e in events} == {"one_shot", "hierarchical", "quantized"}
