"""The copy that only some CPUs choose."""

import random

import numpy as np

from numbacoll.buffers import copies


def test_consuming_copies_every_byte_and_no_other():
    rng = random.Random(0)
    for _ in range(200):
        count, start, origin = rng.randrange(1024, 3000), rng.randrange(64), rng.randrange(64)
        given = np.frombuffer(rng.randbytes(4000), np.uint8)
        source, target, wanted = given.copy(), np.zeros(4000, np.uint8), np.zeros(4000, np.uint8)
        copies._consume_lines(
            target.ctypes.data + start, source.ctypes.data + origin, count, rng.random() < 0.5
        )
        wanted[start : start + count] = given[origin : origin + count]
        assert (target == wanted).all()
        source[origin : origin + count] = given[origin : origin + count]
        assert (source == given).all()
