"""Cases for any kind of array: the elementwise ones of Paddle, CINN and Poplibs, and reductions of halves.

Each takes `up`, from NumPy to that kind, and `down`, the other way. Some take `run`, which makes the calls
of a function directly or through a program.
"""

import itertools

import numpy as np

import model
import numbacoll as nc

BROADCASTS = [
    ((1, 2048, 3584), (1, 2048, 1), (1, 1, 3584)),
    ((1, 256, 4, 256, 256), (1, 256, 1, 1, 256), (1, 1, 4, 256, 256)),
    ((1, 256, 256), (1, 1, 256), (1, 256, 1)),
]
CINN_SHAPES = [(1,), (1024,), (512, 256), (128, 64, 32), (16, 8, 4, 2), (16, 8, 4, 2, 1)]
CINN_DTYPES = ["int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float64"]


@nc.elementwise
def add3(a, b, c):
    return a + b + c


def directly(calls):
    return calls()


def from_a_program(calls):
    with nc.record() as program:
        result = calls()
    program.run()
    return result


def paddle_broadcast(up, down, run, shapes, name):
    a, b, c = (np.resize(model.values(i, 10_007, name), shape) for i, shape in enumerate(shapes))
    operands = up(a), up(b), up(c)
    result = down(run(lambda: add3(*operands)))
    expected = a.astype(np.float32)
    expected += b.astype(np.float32)
    expected += c.astype(np.float32)
    assert result.dtype == a.dtype and np.array_equal(result.view("u1"), expected.astype(a.dtype).view("u1"))


def cinn_floor_divide(up, down, run, name):
    rng = np.random.default_rng(0)
    for shape, same_shape, sign in itertools.product(
        CINN_SHAPES, (True, False), (1,) if name == "uint8" else (1, -1)
    ):
        x = rng.uniform(1 if name == "uint8" else -10, 10, shape).astype(name)
        y = (sign * rng.uniform(1, 10, shape if same_shape else (1,) * len(shape))).astype(name)
        operands = up(x), up(y)
        model.assert_same(down(run(lambda: nc.floor_divide(*operands))), x // y)  # noqa: B023


def poplibs_scaled_add(up, down, run):
    def result(form, x, y, **scales):
        x, y = up(x.copy()), up(y)
        scales = {name: up(v) if isinstance(v, np.ndarray) else v for name, v in scales.items()}
        assert run(lambda: form(x, y, **scales)) is x
        return down(x)

    ints = np.int32([1, 2, 3, 4])
    assert result(nc.scaled_add, ints, ints, a=2, b=1).tolist() == [3, 6, 9, 12]
    assert result(nc.scaled_add, ints, ints, a=np.int32([2]), b=np.int32([1])).tolist() == [3, 6, 9, 12]

    y = np.float16([sign * 1000 * i for i in range(1, 9) for sign in (1, -1)])
    added = result(nc.scaled_add, np.zeros_like(y), y, b=1.33e-7)
    model.assert_same(added, (np.float32(1.33e-7) * y.astype("f4")).astype("f2"))
    model.assert_same(result(nc.scaled_subtract, np.zeros_like(y), y, b=np.float32([-1.33e-7])), added)
    assert added.all()
    assert result(nc.scaled_add, np.float16([60000]), np.float16([-60000]), b=2)[0] == -60000

    single = np.dtype("f4")
    for x_type, y_type, b_type in itertools.product(("f2", "f4"), ("f2", "f4"), (None, "f2", "f4")):
        x, y = model.values(0, 19, np.dtype(x_type)), model.values(1, 19, np.dtype(y_type))
        wide = x.astype(single)
        for a, value in ((1, 1), (1, 2), (1, 1e-6), (2, 1e-6)):
            b = value if b_type is None else np.array([value], b_type)
            exact = np.float32(b)
            for form, factor, base in (
                (nc.scaled_add, exact, a * wide),
                (nc.scaled_subtract, -exact, a * wide),
                (nc.decay_add, exact, model.fma(-a, wide, wide, single)),
            ):
                model.assert_same(
                    result(form, x, y, a=a, b=b), model.fma(factor, y, base, single).astype(x_type)
                )

    x, y = up(np.arange(12, dtype="f2")), up(np.ones(12, "f4"))
    run(lambda: nc.scaled_add(x.reshape(3, 4)[::2], y.reshape(3, 4)[::2], b=2))
    assert down(x).tolist() == [2, 3, 4, 5, 4, 5, 6, 7, 10, 11, 12, 13]


_UNEVEN = nc.reducer(lambda a, b: a * 0.5 + b)  # one for all ranks that are threads, so that it compiles once


def reductions_of_halves(comm, up, down, name):
    """Each has the defined value, in a short array and in one of several chunks with a tail."""
    size, rank, uneven = comm.world_size, comm.rank, _UNEVEN
    for count in (5, 10_007):
        everyone = [model.values([r, count], count, name) for r in range(size)]
        x, total = everyone[rank], model.reduced(everyone, "sum")
        for op in ("sum", "avg", "max", uneven):
            model.assert_same(down(comm.allreduce(up(x.copy()), op)), model.reduced(everyone, op), str(op))
        result = comm.reduce(up(x.copy()), root=size - 1)
        assert result is None if rank < size - 1 else model.assert_same(down(result), total) is None
        model.assert_same(down(comm.reduce_scatter(up(x))), np.array_split(total, size)[rank])
        model.assert_same(down(comm.scan(up(x.copy()), "avg")), model.reduced(everyone[: rank + 1], "avg"))
        weights, mean = model.values(rank, count, "float32"), model.reduced(everyone, "avg", rounded=False)
        result = comm.allreduce_scaled_add(
            up(weights.copy()), up(x), a=rank, b=up(np.float32([0.3])), op="avg"
        )
        model.assert_same(down(result), nc.scaled_add(weights, mean, a=rank, b=0.3))
    whole, cuts = up(x.copy()), [0, 1, 8, 8, 11, 500, 3000, 3001, 9000]
    nest = [
        whole[start:end:step]
        for (start, end), step in zip(itertools.pairwise(cuts), [1, 1, 1, 1, 2, 1, 1, 1])
    ]
    comm.allreduce(nest)
    total[12:500:2], total[9000:] = x[12:500:2], x[9000:]
    model.assert_same(down(whole), total)
