"""The training of train_digits.py on GPUs, checked against the same job on the CPUs.

    numbacoll run -n 2 examples/train_digits_gpu.py

It needs a GPU for each rank, and cuBLAS, which the extra `ctk` of CuPy installs. CuPy does the
matrix products, sums and maxima, and the rest are numbacoll's kernels.
"""

import math
import sys

import cupy as cp
import numpy as np

import numbacoll as nc
import train_digits as digits
from train_digits import BATCH, EPOCHS, IMAGES, LABELS, RATE, batches, layers


@nc.elementwise
def activate(x, bias):
    return math.tanh(x + bias)


@nc.elementwise
def add(x, bias):
    return x + bias


@nc.elementwise
def odds_of(score, highest):
    return math.exp(score - highest)


@nc.elementwise
def error_of(odds, total, wanted):
    return odds / total - wanted


@nc.elementwise
def back_through(error, hidden):
    return error * (1 - hidden * hidden)


@nc.elementwise
def store(x):
    return x


def step(comm: nc.Communicator, weights: cp.ndarray, grad: cp.ndarray, batch: np.ndarray) -> None:
    rows = batch[comm.rank :: comm.world_size]
    images, wanted = cp.asarray(IMAGES[rows]), cp.asarray(np.eye(10, dtype=np.float32)[LABELS[rows]])
    w1, b1, w2, b2 = layers(weights)
    hidden = activate(cp.matmul(images, w1), b1)
    scores = add(cp.matmul(hidden, w2), b2)
    odds = odds_of(scores, cp.max(scores, axis=1, keepdims=True))
    error = error_of(odds, cp.sum(odds, axis=1, keepdims=True), wanted)
    inner = back_through(cp.matmul(error, w2.T), hidden)
    parts = (
        cp.matmul(images.T, inner),
        cp.sum(inner, axis=0),
        cp.matmul(hidden.T, error),
        cp.sum(error, axis=0),
    )
    for part, place in zip(parts, layers(grad)):
        store(part, out=place)  # rounded to bfloat16
    comm.allreduce_scaled_add(weights, grad, b=-RATE / BATCH)


def train(comm: nc.Communicator) -> bool:
    on_cpu = digits.initial_weights()
    weights = comm.broadcast(cp.asarray(on_cpu))
    grad = cp.empty(weights.shape, nc.bfloat16)
    for epoch in range(EPOCHS):
        for batch in batches(epoch):
            step(comm, weights, grad, batch)
            digits.step(comm, on_cpu, batch)
    comm.synchronize()
    on_gpu = weights.get()
    distance = np.linalg.norm(on_gpu - on_cpu) / np.linalg.norm(on_cpu)
    if comm.rank == 0:
        print(f"the weights differ from those of the same job on the CPUs by {distance:.3%}")
    return distance < 0.002 and (comm.rank != 0 or digits.compare(on_gpu))


if __name__ == "__main__":
    with nc.init() as world:
        cp.cuda.Device(world.local_rank % cp.cuda.runtime.getDeviceCount()).use()
        matches = train(world)
    sys.exit(not matches)
