"""Every half through widening and narrowing, on this CPU and on one with no half instructions."""

import os
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

import model
import numbacoll as nc

same = nc.elementwise(lambda x: x)


def check_all_values():
    np.seterr(all="ignore")
    for dtype in (np.dtype(np.float16), np.dtype(nc.bfloat16)):
        halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        wide = halves.astype(np.float32)
        model.assert_same(same(halves, out=np.empty_like(wide)), wide)
        model.assert_same(same(halves), halves)
        # Each value, each tie between neighbours, the floats on either side of those, and NaNs.
        ties = (wide[:-1].astype(float) + wide[1:]) / 2
        edges = np.float32(
            [65520, 1e30, 3.4e38, 1e-45, *np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF]).view("f4")]
        )
        points = np.concatenate([wide, ties.astype(np.float32), edges])
        for x in (
            points,
            np.nextafter(points, np.float32(np.inf)),
            np.nextafter(points, np.float32(-np.inf)),
        ):
            model.assert_same(same(x, out=np.empty(x.shape, dtype)), x.astype(dtype))
        # From float64, rounding to float32 on the way would turn these into ties.
        near = np.concatenate([np.nextafter(ties[1:31000:97], side) for side in (np.inf, -np.inf)])
        expected = np.float32([model.round_exactly(Fraction(x), dtype) for x in near]).astype(dtype)
        model.assert_same(same(near, out=np.empty(near.shape, dtype)), expected)
        model.assert_same(
            nc.scaled_add(halves.copy(), halves[::-1].copy(), b=0.5),
            (wide.astype(float) + wide[::-1].astype(float) / 2).astype("f4").astype(dtype),
        )


def test_all_values_on_this_cpu():
    check_all_values()


@pytest.mark.slow
def test_all_values_on_a_generic_cpu():
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "generic\n"), result.stderr


@pytest.mark.parametrize("op", ["sum", "prod", "avg"])
def test_every_bfloat16_reduces_right_beside_nans_and_infinities(run_ranks, op):
    def work(comm):
        bits = np.arange(1 << 16, dtype=np.uint16)
        for other in (bits[::-1], bits ^ 0x8000, np.roll(bits, 77)):
            inputs = [x.copy().view(nc.bfloat16) for x in (bits, other)]
            expected = model.reduced(inputs, op)
            model.assert_same(comm.allreduce(inputs[comm.rank], op), expected)

    run_ranks(work, 2, threads=True)


if __name__ == "__main__":
    from numbacoll.jit import linker

    check_all_values()
    print(linker.target()[0])
