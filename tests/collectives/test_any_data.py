"""Calls that only move data take any fixed-size dtype and any buffer; nests take text and None."""

import array
import collections
import mmap
import random

import ml_dtypes
import numpy as np
import pytest

import numbacoll as nc

DTYPES = [
    np.dtype([("id", "i4"), ("mass", "f8"), ("at", "f4", (3,)), ("inner", [("tag", "S3")])]),
    np.dtype([("flag", "?"), ("mass", nc.bfloat16)], align=True),
    *map(np.dtype, ("M8[ms]", "m8[D]", "U3", "S5", "V7", ">f4", np.longdouble, ml_dtypes.float8_e4m3fn)),
]


def _given(dtype, rank, rows):
    """With every other column, so that it is strided."""
    data = np.random.default_rng([rank, rows]).bytes(rows * 6 * dtype.itemsize)
    return np.frombuffer(bytearray(data), dtype).reshape(rows, 6)[:, ::2]


def _bits(x):
    if x.dtype.names:
        return [_bits(x[name]) for name in x.dtype.names]
    return x.dtype, x.shape, x[..., None].view(np.uint8).tobytes()


def _every_move(comm):
    me, size = comm.rank, comm.world_size
    for dtype in DTYPES:
        for rows in (size, 3000 * size):
            everyone = [_given(dtype, rank, rows) for rank in range(size)]
            mine, after, before = everyone[me], (me + 1) % size, (me - 1) % size
            stacked = np.array(everyone, dtype)
            out = np.zeros_like(stacked)
            pairs = [
                (comm.broadcast(_given(dtype, me, rows), root=1), everyone[1]),
                (comm.allgather(mine), stacked),
                (comm.gather(mine, out=out), None if me else stacked),
                (comm.sendrecv(mine, after, _given(dtype, 9, rows), before), everyone[before]),
                (comm.alltoall(stacked), stacked[[me] * size]),
                (comm.scatter(stacked if me == 1 else None, root=1), mine),
                (comm.scatterv(None if me else [x[:r] for r, x in enumerate(everyone)]), mine[:me]),
                (comm.allgatherv(mine[: me + 1])[after], everyone[after][: after + 1]),
                (comm.alltoallv([mine[:r] for r in range(size)])[after], everyone[after][:me]),
                (comm.broadcast_object(mine), everyone[0]),
            ]
            for index, (got, wanted) in enumerate(pairs):
                assert got is None if wanted is None else _bits(got) == _bits(wanted), (dtype, rows, index)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "tcp", "gloo"])
def test_every_move_keeps_the_bits_of_any_dtype(run_ranks, backend):
    assert all(run_ranks(_every_move, 3, threads=backend != "gloo", backend=backend))


@pytest.mark.parametrize(
    "dtypes",
    [("M8[s]", "M8[ms]"), ("<f4", ">f4"), ("S4", "U1"), ([("a", "i4")], [("b", "i4")]), ("V8", "i8")],
    ids=str,
)
def test_the_dtype_is_part_of_the_check(run_ranks, dtypes):
    def body(comm):
        x = np.zeros(2, dtypes[comm.rank])
        for call in (
            comm.broadcast,
            comm.allgatherv,
            lambda x: comm.sendrecv(x, 1 - comm.rank, x, 1 - comm.rank),
        ):
            with pytest.raises(nc.MismatchError) as caught:
                call(x)
            assert all(str(np.dtype(dtype)) in str(caught.value) for dtype in dtypes)
        return comm.allreduce(1)

    assert run_ranks(body, 2, threads=True) == [2, 2]


def test_arithmetic_refuses_what_can_only_be_moved():
    with nc.init() as comm:
        for x in [np.zeros(2, dtype) for dtype in DTYPES] + [bytearray(2)]:
            comm.broadcast(x)
            for call in (comm.allreduce, comm.reduce_scatter, lambda x: nc.scaled_add(np.zeros(2), x)):
                with pytest.raises(TypeError, match=r"dtype|frombuffer"):
                    call(x)


def test_elements_that_only_point_to_their_values_are_refused():
    with nc.init() as comm:
        for dtype in (object, np.dtypes.StringDType(), [("a", "i4"), ("b", object)]):
            for call in (comm.allgather, comm.broadcast_object, lambda x: comm.empty(2, x.dtype)):
                with pytest.raises(TypeError, match="tolist"):
                    call(np.zeros(2, dtype))


def test_a_view_of_some_fields_is_never_written():
    records = np.ones(2, [("a", "i4"), ("b", "i4"), ("c", "i4")])
    with nc.init() as comm:
        gathered = comm.allgather(records[["a", "c"]])
        with pytest.raises(ValueError, match="some fields"):
            comm.sendrecv(gathered[0], 0, records[["a", "c"]], 0)
    assert gathered.tolist() == [[(1, 1)] * 2]


def test_buffers_are_written_in_place_and_bytes_returned(run_ranks):
    def body(comm):
        mark = bytes([comm.rank + 1] * 8)
        mapped = mmap.mmap(-1, 8)
        mapped[:] = mark
        given = [bytearray(mark), memoryview(bytearray(mark * 2))[::2], array.array("d", mark), mapped]
        assert all(comm.broadcast(x) is x for x in given)
        assert comm.allgather(mark).tolist() == [[1] * 8, [2] * 8]
        result = comm.broadcast(mark)
        return [*map(bytes, given), result, type(result), mark[0]]

    assert run_ranks(body, 2, threads=True) == [[b"\1" * 8] * 5 + [bytes, rank + 1] for rank in range(2)]


def test_float8_tensors_are_moved(run_ranks):
    def body(comm):
        import torch

        mine = torch.tensor([comm.rank, 2.0]).to(torch.float8_e4m3fn)
        with pytest.raises(TypeError, match="float8"):
            comm.allreduce(mine)
        whole = comm.allgather(mine)
        return whole.float().tolist(), comm.scatter(whole).dtype == torch.float8_e4m3fn

    assert run_ranks(body, 2, threads=True) == [([[0, 2], [1, 2]], True)] * 2


def test_gather_writes_the_roots_out_alone(run_ranks):
    def body(comm):
        out, numbers = np.full((2, 1), -1), None if comm.rank else np.zeros(2)
        result = comm.gather(np.array([comm.rank]), out=out)
        assert result is (None if comm.rank else out) and comm.gather(comm.rank + 0.5, out=numbers) is numbers
        return out.tolist(), numbers is None or numbers.tolist()

    assert run_ranks(body, 2, threads=True) == [([[0], [1]], [0.5, 1.5]), ([[-1], [-1]], True)]


def test_equal_text_and_none_pass_through_a_reduction(run_ranks):
    def body(comm):
        nest = {"name": "é\ud800", "nothing": None, "sum": np.ones(1), "n": 1}
        with pytest.raises(nc.MismatchError, match=r"x\['name'\]: 'rank 1'"):
            comm.allreduce(nest | {"name": f"rank {comm.rank}"})
        with pytest.raises(nc.MismatchError, match=r"x\['nothing'\]: None"):
            comm.allreduce(nest | {"nothing": "None" if comm.rank else None})
        into = {"name": None, "nothing": None, "sum": np.zeros(1), "n": None}
        return comm.allreduce(nest, out=into), comm.allreduce(nest), comm.allreduce(["alone"])

    wanted = {"name": "é\ud800", "nothing": None, "sum": 2, "n": 2}
    assert run_ranks(body, 2, threads=True) == [(wanted, wanted, ["alone"])] * 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "tcp", "gloo"])
def test_broadcast_copies_text_none_and_numbers_over_each_other(run_ranks, backend):
    def body(comm):
        leaves = [None, "", "é\ud800", "long" * 100_000, 3, 0.5, True, np.str_("numpy")]
        for seed in range(40):
            roots, mine = (random.Random(f"{seed} {rank}").choices(leaves, k=3) for rank in (1, comm.rank))
            x = np.array([comm.rank])
            assert comm.broadcast({"x": x, "rest": mine}, root=1) == {"x": 1, "rest": roots}
        return True

    assert all(run_ranks(body, 3, threads=backend != "gloo", backend=backend))


def test_an_error_about_a_leaf_names_its_path():
    with nc.init() as comm:
        for leaf, op in [
            (np.ones(1, int), "avg"),
            (0.5, "band"),
            (object(), "sum"),
            (np.zeros(1, "U1"), "sum"),
        ]:
            with pytest.raises(TypeError, match=r"x\['a'\]\[1\]"):
                comm.allreduce({"a": [None, leaf]}, op)


def test_an_optimizers_state_is_shared_by_either_call(run_ranks):
    def body(comm):
        import torch

        weight = torch.nn.Parameter(torch.ones(2))
        weight.grad = torch.full((2,), comm.rank + 1.0)
        adam = torch.optim.Adam([weight], lr=0.1 if comm.rank else 0.5)
        adam.step()
        states = [call(adam.state_dict()) for call in (comm.broadcast_object, comm.broadcast)]
        return [(s["param_groups"][0]["lr"], round(s["state"][0]["exp_avg"][0].item(), 3)) for s in states]

    assert run_ranks(body, 2, threads=True) == [[(0.5, 0.1)] * 2] * 2


def test_tensors_memmaps_and_dtypes_are_plain_data(tmp_path):
    import torch

    mapped = np.memmap(tmp_path / "file", "f4", "w+", shape=2)
    tensors = [
        torch.tensor(1.5),
        torch.eye(3, dtype=torch.bfloat16).T[1:],
        torch.zeros(0, 2, dtype=torch.bool),
    ]
    kinds = [*DTYPES, nc.bfloat16, torch.float16]
    with nc.init() as comm:
        assert repr(comm.broadcast_object(tensors)) == repr(tensors)
        assert comm.broadcast_object(kinds) == kinds and comm.broadcast_object(np.float32) is np.float32
        assert repr(comm.broadcast_object(mapped)) == repr(np.zeros(2, "f4"))
        assert type(comm.broadcast_object(torch.nn.Parameter(tensors[0]))) is torch.Tensor


class _Telltale:
    loads = 0

    def __reduce__(self):
        return _load, ()


def _load():
    _Telltale.loads += 1


def test_pickle_is_used_only_if_every_rank_asks(run_ranks):
    def body(comm):
        with pytest.raises(nc.MismatchError, match="pickle=True"):
            comm.allgather_object(None if comm.rank else _Telltale(), pickle=not comm.rank)
        with pytest.raises(TypeError, match="pickle must be"):
            comm.allgather_object(0, pickle="no")
        with pytest.raises(nc.MismatchError if comm.rank else TypeError, match="generator"):
            comm.broadcast_object((x for x in ()), pickle=True)
        counts = comm.allgather_object(collections.Counter([comm.rank]), pickle=True)
        return comm.broadcast_object(lambda: 7, pickle=True)(), repr(counts[1]), _Telltale.loads

    assert run_ranks(body, 2, threads=True) == [(7, "Counter({1: 1})", 0)] * 2
