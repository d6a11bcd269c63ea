"""scan gives the bits of an allreduce in a smaller world."""

import math

import numpy as np
import pytest

import model
import numbacoll as nc

IDENTITIES = {
    "float16": {"sum": 0, "prod": 1, "min": math.inf, "max": -math.inf},
    "bfloat16": {"sum": 0, "prod": 1, "min": math.inf, "max": -math.inf},
    "complex128": {"sum": 0, "prod": 1},
    "int8": {"sum": 0, "prod": 1, "min": 127, "max": -128, "band": -1, "bor": 0, "bxor": 0},
    "uint32": {"sum": 0, "prod": 1, "min": 2**32 - 1, "max": 0, "band": 2**32 - 1, "bor": 0, "bxor": 0},
    "bool": {"sum": 0, "prod": 1, "min": 1, "max": 0, "band": 1, "bor": 0, "bxor": 0},
}


@pytest.mark.parametrize("layout", ["a", "aa", "aaaaaaa", "abcde", "aabbbaccc"])
def test_seeded_scans_have_the_defined_bits(on_hosts, layout):
    def work(comm):
        for seed in range(40):
            rng = np.random.default_rng([seed, len(layout)])
            name = rng.choice(list(IDENTITIES))
            op = str(rng.choice(model.ops_for(model.dtype_of(name))))
            exclusive = op != "avg" and bool(rng.integers(2))
            shape = (int(rng.choice([0, 1, 50, 25_000])), 3)
            inputs = [model.values([seed, r], shape, name, special=True) for r in range(comm.rank + 1)]
            x = model.scattered(inputs[-1], seed)
            out = model.scattered(np.zeros_like(x), [seed, comm.rank]) if (seed + comm.rank) % 2 else None
            result = comm.scan(x, op, exclusive=exclusive, out=out)
            assert result is (x if out is None else out)
            if included := inputs[: len(inputs) - exclusive]:
                expected = model.reduced(included, op)
            else:
                expected = np.full(shape, IDENTITIES[name][op], x.dtype)
            model.assert_same(result, expected, f"seed {seed}: {op} {name} {shape} {exclusive}")

    on_hosts(layout, work)


def test_numbers_nests_reducers_and_programs_scan_too(run_ranks):
    @nc.reducer
    def digits(a, b):
        return 10 * a + b

    def work(comm):
        me, x = comm.rank + 1, np.ones(2)
        with comm.record() as program:
            comm.scan(x)
        program.run(), program.run()
        nest = comm.scan({"rows": me, "mass": np.float32(me), "on": True}, exclusive=True)
        least = comm.scan(0.5 * me, "min", exclusive=True)
        return *nest.values(), least, comm.scan(me, "avg"), comm.scan(np.array(me), digits).item(), x[0]

    assert run_ranks(work, 3, threads=True) == [
        (0, 0, 0, math.inf, 1, 1, 1),
        (1, 1, 1, 0.5, 1.5, 12, 3),
        (3, 3, 2, 0.5, 2, 123, 6),
    ]


def test_bad_scans_are_refused_and_the_communicator_goes_on(run_ranks):
    def work(comm):
        x = np.ones(3)
        for op in ("avg", nc.reducer(lambda a, b: a + b)):
            with pytest.raises(TypeError, match="has none"):
                comm.scan(x, op, exclusive=True)
        with pytest.raises(TypeError, match="exclusive must be True or False"):
            comm.scan(x, exclusive="yes")
        with pytest.raises(nc.MismatchError, match=r"scan\(sum, exclusive=True\) float64\[3\]"):
            comm.scan(x, exclusive=comm.rank == 1)
        return comm.scan(x)[0]

    assert run_ranks(work, 2, threads=True) == [1, 2]
