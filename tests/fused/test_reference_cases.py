"""The reference cases on NumPy arrays."""

import numpy as np
import pytest

import reference

pytestmark = pytest.mark.parametrize("run", [reference.directly, reference.from_a_program])


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shapes", reference.BROADCASTS)
def test_paddle_broadcast(run, shapes, name):
    reference.paddle_broadcast(np.asarray, np.asarray, run, shapes, name)


@pytest.mark.parametrize("name", reference.CINN_DTYPES)
def test_cinn_floor_divide(run, name):
    reference.cinn_floor_divide(np.asarray, np.asarray, run, name)


def test_poplibs_scaled_add(run):
    reference.poplibs_scaled_add(np.asarray, np.asarray, run)
