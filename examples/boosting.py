"""Gradient-boosted trees: ranks sum histograms of their own rows, so all choose the same splits.

    numbacoll run -n 3 examples/boosting.py

The data are the UCI Breast Cancer Wisconsin (Diagnostic) set (W. Wolberg, O. Mangasarian and
N. Street), as scikit-learn ships it.
"""

from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_breast_cancer

import numbacoll as nc

TREES, DEPTH, BINS, RATE = 30, 3, 32, 0.3
UNIT = 2**20  # sums are in fixed point, so they do not depend on how the rows are divided

data, target = load_breast_cancer(return_X_y=True)
binned = np.stack([np.searchsorted(np.quantile(c, np.arange(1, BINS) / BINS), c) for c in data.T], axis=1)
held_out = np.arange(len(target)) % 4 == 0


def boost(rows: np.ndarray, total: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Train on these rows, and give every row's score."""
    scores, features = np.zeros(len(target)), np.arange(binned.shape[1])
    for _ in range(TREES):
        chance = 1 / (1 + np.exp(-scores[rows]))
        slopes = np.rint(UNIT * np.stack([chance - target[rows], chance * (1 - chance)], axis=1)).astype(
            np.int64
        )
        node = np.zeros(len(target), int)
        for depth in range(DEPTH + 1):
            histogram = np.zeros((2**depth, len(features), BINS, 2), np.int64)
            np.add.at(histogram, (node[rows, None], features, binned[rows]), slopes[:, None])
            left = total(histogram).cumsum(axis=2) / UNIT
            if depth < DEPTH:
                gain = sum(side[..., 0] ** 2 / (side[..., 1] + 1) for side in (left, left[:, :, -1:] - left))
                feature, cut = np.divmod(gain.reshape(2**depth, -1).argmax(axis=1), BINS)
                node = 2 * node + (binned[np.arange(len(target)), feature[node]] > cut[node])
        scores -= RATE * (left[:, 0, -1, 0] / (left[:, 0, -1, 1] + 1))[node]
    return scores


training = np.flatnonzero(~held_out)
with nc.init() as comm:
    together = boost(training[comm.rank :: comm.world_size], comm.allreduce)

if comm.rank == 0:
    print(f"held-out accuracy {((together > 0) == target)[held_out].mean():.2%}")
    assert np.allclose(together, boost(training, lambda histogram: histogram), rtol=0, atol=1e-9)
    print("matches the single-process result")
