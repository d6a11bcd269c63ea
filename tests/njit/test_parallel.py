"""With `parallel=True`, Numba must know which arrays a call gives back."""

import numba
import numpy as np
import pytest

import numbacoll as nc

RESULTS = [
    "comm.allreduce(x)",
    "comm.allreduce(np.ones(3), out=x[1:])",
    "comm.broadcast(x)[1:]",
    "comm.sendrecv(np.ones(4), 0, x, 0)",
    "[comm.irecv(x, 0)][int(comm.isend(np.ones(4), 0).wait() is not None)].wait()",
]


@pytest.mark.parametrize("result", RESULTS)
def test_a_prange_that_writes_a_result_is_neither_dropped_nor_moved(result):
    text = f"""def update(comm):
    x = np.full(4, 2.0)
    result = {result}
    for i in numba.prange(3):
        result[i] *= 3
    first = x[1]
    for i in numba.prange(3):
        result[i] += 1
    return x, first
"""
    exec(text, names := {"np": np, "numba": numba})
    with nc.init() as comm:
        np.testing.assert_equal(numba.njit(names["update"], parallel=True)(comm), names["update"](comm))
