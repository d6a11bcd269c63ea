"""Views of one array, against NumPy's exact answer and against calls on copies."""

import numpy as np

import numbacoll as nc
from numbacoll.buffers.buffer import Buffer
from numbacoll.buffers.overlap import _share_bytes
from numbacoll.jit.structs import PyObject
from numbacoll.pyobjects.arena import Arena, owner_of
from numbacoll.pyobjects.describe import _read_ndarray


def _view(rng, base, shape):
    index = []
    for length, whole in zip(shape, base.shape):
        step = rng.integers(1, (whole - 1) // max(length - 1, 1) + 1)
        start = rng.integers(whole - (length - 1) * step)
        index.append(slice(start, start + (length - 1) * step + 1, step))
    view = base[tuple(index)]
    return np.flip(view, tuple(np.flatnonzero(rng.random(base.ndim) < 0.2)))


def test_views_that_share_a_byte_are_never_taken_for_apart():
    rng, base, apart = np.random.default_rng(0), np.zeros((6, 8, 12), np.int16), 0
    held = owner_of(arena := Arena.new())
    for _ in range(3000):
        bases = [base.view(rng.choice(["i1", "i2", "i4"])) for _ in "ab"]
        views, buffers = [_view(rng, b, rng.integers(1, 5, 3)) for b in bases], [Buffer.new(), Buffer.new()]
        for buffer, view in zip(buffers, views):
            _read_ndarray(arena, buffer, PyObject(id(view)))
        if np.may_share_memory(*views):
            assert _share_bytes(*buffers) or not np.shares_memory(*views)
            apart += not _share_bytes(*buffers)
    assert apart > 500 and held


def test_calls_on_views_of_one_array_act_as_on_copies():
    rng = np.random.default_rng(1)
    with nc.init() as comm:
        for _ in range(500):
            base, shape = rng.random((6, 8, 12)), rng.integers(1, 6, 3)
            x, out = _view(rng, base, shape), _view(rng, base, shape)
            expected = x.copy()
            assert (comm.sendrecv(x, 0, out, 0) == expected).all()
            expected = out + x
            assert (nc.scaled_add(out, x) == expected).all()
