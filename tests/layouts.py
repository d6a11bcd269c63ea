"""Seeded pairs of operands in awkward layouts: transposed, broadcast, misaligned, sliced and reversed."""

import math

import numpy as np

import model

DTYPES = [("bfloat16", "bfloat16"), ("float16", "float32"), ("float64", "float16"), ("int8", "int64")]
LENGTHS = [1, 2, 3, 5, 7, 8, 16, 33, 64, 72, 129, 256, 301]


def _view(rng, shape):
    """Give the size of a flat array, and what makes a view of that shape of it."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    steps = [int(rng.choice([1] * 9 + [2, -1])) for _ in shape]
    stored = [shape[axis] * abs(step) + int(rng.choice([0] * 7 + [1, 8])) for axis, step in zip(order, steps)]
    skip, size = int(rng.choice([0, 0, 1, 3])), math.prod(stored)

    def view(flat):
        stepped = flat[skip : skip + size].reshape(stored)[tuple(slice(None, None, step) for step in steps)]
        return stepped[tuple(slice(shape[axis]) for axis in order)].transpose(np.argsort(order).tolist())

    return skip + size + 3, view


def operands(seed, names, lengths=LENGTHS, most=60_000):
    """Give flat arrays of those dtypes, and for each what makes its view. The later ones may broadcast."""
    rng, shape = np.random.default_rng(seed), [most + 1]
    while math.prod(shape) > most:
        shape = rng.choice(lengths, rng.choice([2, 2, 3])).tolist()
    shapes = [shape] + [[1 if rng.random() < 0.2 else n for n in shape] for _ in names[1:]]
    sizes, views = zip(*(_view(rng, shape) for shape in shapes))
    return [model.values([seed, k], size, name) for k, (size, name) in enumerate(zip(sizes, names))], views
