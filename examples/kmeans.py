"""k-means over rows that are spread across ranks, checked against scikit-learn.

    numbacoll run -n 3 examples/kmeans.py

The data are the UCI Wine set (S. Aeberhard and M. Forina), as scikit-learn ships it.
"""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_wine

import numbacoll as nc

data = load_wine().data
data = (data - data.mean(axis=0)) / data.std(axis=0)
start = data[[0, 1, 2]]

with nc.init() as comm:
    rows = np.array_split(data, comm.world_size)[comm.rank]
    centres, labels = start, np.full(len(rows), -1)
    while True:
        previous, labels = labels, ((rows[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        member = np.eye(len(centres))[labels]
        totals = comm.allreduce(
            {"sums": member.T @ rows, "counts": member.sum(axis=0), "moved": int((labels != previous).sum())}
        )
        centres = totals["sums"] / totals["counts"][:, None]
        if comm.rank == 0:
            print(f"{totals['moved']} wines changed cluster")
        if not totals["moved"]:
            break
    everyone = comm.gatherv(labels)

if everyone:
    alone = KMeans(len(start), init=start, n_init=1, tol=0).fit(data)
    assert np.allclose(centres, alone.cluster_centers_) and (np.concatenate(everyone) == alone.labels_).all()
    print("matches the single-process result")
