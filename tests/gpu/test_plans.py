"""A call is planned once for each layout, and goes to NCCL's own calls where they give the right bits."""

import numpy as np
import pytest

import gpu_arrays
import model
import numbacoll as nc
from gpu_arrays import down, up
from numbacoll.backends import lowering
from numbacoll.kernels.cuda import plans


def _calls_on(comm):
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
    return [
        lambda x, b: comm.allreduce(x),
        lambda x, b: comm.allreduce(x[:, ::2], "max"),
        lambda x, b: comm.allreduce(x[0, 1:], out=x[0, :-1]),
        lambda x, b: comm.allreduce([x[0], x[1, ::3], x[2, 1:]])[1],
        lambda x, b: comm.allreduce_scaled_add(x[0], x[1], a=2, b=b),
        lambda x, b: comm.reduce_scatter(x),
        lambda x, b: comm.broadcast({"a": x[0], "b": x[1:, 0]}, root=1)["b"],
        lambda x, b: comm.allgather(x[comm.rank], out=x),
        lambda x, b: comm.allgather(x[1], out=x),
        lambda x, b: comm.alltoall(x),
        lambda x, b: comm.allgatherv(x[: comm.rank + 1])[1],
        lambda x, b: comm.sendrecv(x[0, 1:], after, x[0, :-1], before),
        lambda x, b: comm.sendrecv(x[0], comm.rank, x[1], comm.rank),
        lambda x, b: nc.scaled_add(x[0, 1:], x[0, :-1], b=b),
    ]


@pytest.mark.slow
def test_a_repeated_call_is_not_planned_again_and_takes_its_own_arrays_and_scales(on_gpu):
    def work(comm):
        kept = []  # so that no array lies where an earlier one did
        for turn in range(3):
            if turn == 2:
                lowering.Lowering.add = plans.plan = None
            for number, call in enumerate(_calls_on(comm)):
                x = model.values([turn, comm.rank], (3, 100), "float32")
                kept.append(up(x))
                model.assert_same(down(call(kept[-1], turn + 0.5)), call(x, turn + 0.5), f"call {number}")

    on_gpu(work, 3, exact=True)


@pytest.mark.slow
def test_calls_that_differ_only_in_layout_or_alignment_do_not_share_a_plan(on_gpu):
    def work(comm):
        rng = np.random.default_rng(0)
        for _ in range(40):
            x = model.values([rng.integers(99), comm.rank], (4, 48), "int16")
            first, second = ((rng.integers(2), slice(s := rng.integers(2), None, 1 + s)) for _ in "xy")
            op = str(rng.choice(["sum", "bxor"]))

            def call(x, first=first, second=second, op=op):
                comm.allreduce(x[first][:24], op, out=x[second][:24])
                return x

            model.assert_same(down(call(up(x))), call(x))

    on_gpu(work, 2)


def test_a_subclass_writes_only_its_own_elements(on_gpu):
    def work(comm):
        import cupy

        special = type("Special", (cupy.ndarray,), {})
        x = up(np.ones(64, "f4"))
        for length in (64, 4):
            view = x[:length].view(special)
            comm.allreduce(nc.scaled_add(view, view))
        return down(x).tolist()

    assert on_gpu(work, 2) == [[16] * 4 + [4] * 60] * 2


def test_a_program_is_a_graph_on_all_ranks_or_on_none(on_gpu):
    def work(comm):
        import cupy

        x, y, on_host, peer = up(np.ones(3)), up(np.ones(3)), np.ones(3), 1 - comm.rank
        with comm.record() as uneven:
            comm.allreduce(x)
            if comm.rank == 0:
                nc.scaled_add(on_host, on_host)
        with comm.record() as open_ended:
            comm.allreduce(x)
            if comm.rank == 0:
                comm.sendrecv(x, peer, y, peer)
        for _ in range(3):
            uneven.run(), open_ended.run()
            if comm.rank:
                comm.sendrecv(x, peer, y, peer)
        return down(y)[0], getattr(cupy.cuda.runtime, "graph_launches", 0)

    assert on_gpu(work, 2) == [(64, 0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_reduce_and_reduce_scatter_have_the_cpus_bits_whoever_combines(on_gpu, size):
    def work(comm):
        from cupy.cuda import nccl

        calls = getattr(nccl, "calls", None)
        for name, op, is_nccls in [
            ("int32", "prod", True),
            ("uint8", "max", True),
            ("float32", "sum", size == 2),
            ("bfloat16", "sum", size == 2),
            ("float16", "prod", size == 2),
            ("float16", "avg", False),
            ("float32", "max", False),
        ]:
            x = model.values(comm.rank, (6, 500), name, special=True)
            for call, own in [
                (lambda x, op=op: comm.reduce(x, op, root=1), "reduce"),
                (lambda x, op=op: comm.reduce_scatter(x, op), "reduceScatter"),
                (lambda x, op=op: comm.reduce_scatter(x[:5], op), "reduce"),
                (lambda x, op=op: comm.reduce_scatter(x[:1], op), "reduce"),
            ]:
                result, expected = call(up(x)), call(x.copy())
                assert result is None if expected is None else not model.assert_same(down(result), expected)
                assert calls is None or (calls[-1] == own) == is_nccls, (name, op, calls[-1])
        comm.allgather(up(x))
        assert calls is None or calls[-1] == "allGather"

    on_gpu(work, size)


def test_a_nest_is_one_group(double, run_ranks):
    def work(comm):
        from cupy.cuda import nccl

        nest = [up(np.ones(n, kind)) for n in (1, 100_000) for kind in ("f4", "i8")] + [up(np.ones(8))[::2]]
        comm.allreduce(nest), comm.broadcast({"nest": nest, "step": 1})
        return list(nccl.groups), {float(down(x)[-1]) for x in nest}

    assert run_ranks(gpu_arrays.on_own_device, 2, work) == [([["allReduce"] * 5, ["broadcast"] * 5], {2})] * 2


@pytest.mark.slow
def test_halves_have_the_defined_value_unless_all_is_left_to_nccl(on_gpu):
    def work(comm):
        ones = np.full(8, 256 if comm.rank == 1 else 1, nc.bfloat16)
        tiny = np.full(8, 2.0**-24, np.float16)
        return float(down(comm.allreduce(up(ones)))[0]), float(down(comm.allreduce(up(tiny), "avg"))[0])

    assert on_gpu(work, 3) == [(258, 2.0**-24)] * 3
    assert {*on_gpu(work, 3, exact=False)} <= {(256, 0), (258, 0)}  # by the order, which is NCCL's to choose
