"""Awkward layouts on the CPU: tiles of short rows and of transposed inputs, and streamed outputs."""

import numpy as np
import pytest

import layouts
import model
import numbacoll as nc
from reference import add3


@pytest.mark.parametrize("names", layouts.DTYPES, ids="-".join)
def test_any_layouts_give_what_contiguous_copies_do_and_leave_their_neighbours_alone(names):
    for seed in range(300):
        (x, y), (view, other) = layouts.operands(seed, names, [*layouts.LENGTHS, 3, 5, 1100, 5000], 400_000)
        rounding = {"rounding": "stochastic", "seed": seed} if names[0] == "float16" and seed % 2 else {}
        expected, (first, second) = x.copy(), np.broadcast_arrays(view(x), other(y))
        view(expected)[...] = nc.scaled_add(first.copy(), second.copy(), a=3, b=2, **rounding)
        nc.scaled_add(view(x), other(y), a=3, b=2, **rounding)
        model.assert_same(x, expected, f"seed {seed}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uint8", "complex128"])
def test_an_output_and_three_inputs_may_each_have_their_own_layout(name):
    for seed in range(60):
        arrays, views = layouts.operands(seed, [name] * 4)
        out, a, b, c = (view(x) for view, x in zip(views, arrays))
        a = np.broadcast_to(a, out.shape)
        model.assert_same(add3(a, b, c, out=out), a + b + c, f"seed {seed}")


@pytest.mark.parametrize("name", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize(("length", "gap"), [(3, 0), (301, 0), (9001, 0), (9001, 5)])
def test_a_streamed_output_may_start_and_end_anywhere(name, length, gap):
    rows = (25 << 20) // model.dtype_of(name).itemsize // length
    x, row = np.resize(model.values(0, 10_007, name), (rows, length)), model.values(1, length, name)
    expected = nc.scaled_add(x.copy(), row)
    for skip in (0, 1, 37):
        whole = np.zeros(skip + rows * (length + gap) + 70, x.dtype)
        out = whole[skip:-70].reshape(rows, -1)[:, :length]
        assert nc.scaled_add(x, row, out=out).tobytes() == expected.tobytes()
        out[...] = 0
        assert not whole.view(np.uint8).any()


def test_an_exception_within_a_tile_is_raised():
    exponents = np.ones((64, 64), int)
    exponents[5, 9] = -1
    with pytest.raises(RuntimeError, match="raised an exception"):
        nc.elementwise(lambda a, b: a**b)(np.ones((64, 64), int), exponents.T)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_halves_are_floor_divided_as_by_numpy(name):
    every = np.arange(1 << 16, dtype="u2").view(model.dtype_of(name))
    divisors = np.random.default_rng(0).permutation(every)[:60, None]
    divisors[:8, 0] = [0, -0.0, np.inf, -np.inf, np.nan, 3.344e-5, 1, -3]
    with np.errstate(all="ignore"):
        model.assert_same(nc.floor_divide(every, divisors), every // divisors)
