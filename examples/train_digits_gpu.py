"""The training of train_digits.py on GPUs, checked against the same job on the CPUs.

    numbacoll run -n 2 examples/train_digits_gpu.py

One GPU is enough, since ranks may share it. All of the arithmetic is numbacoll's kernels, so the extra
`cu12` or `cu13` is all that it needs. A larger model would take its matrix products from cuBLAS.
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
def add(a, b):
    return a + b


@nc.elementwise
def multiply(a, b):
    return a * b


@nc.elementwise
def larger(a, b):
    return max(a, b)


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


def fold(combine, x: cp.ndarray) -> cp.ndarray:
    """Combine a copy of `x` along its first axis, half onto half."""
    x, count = store(x), x.shape[0]
    while count > 1:
        half, count = count // 2, count - count // 2
        combine(x[:half], x[count : count + half], out=x[:half])
    return x[0]


def matmul(a: cp.ndarray, b: cp.ndarray) -> cp.ndarray:
    return fold(add, multiply(a.T[:, :, None], b[:, None, :]))


def step(comm: nc.Communicator, weights: cp.ndarray, grad: cp.ndarray, batch: np.ndarray) -> None:
    rows = batch[comm.rank :: comm.world_size]
    images, wanted = cp.asarray(IMAGES[rows]), cp.asarray(np.eye(10, dtype=np.float32)[LABELS[rows]])
    w1, b1, w2, b2 = layers(weights)
    hidden = activate(matmul(images, w1), b1)
    scores = add(matmul(hidden, w2), b2)
    odds = odds_of(scores, fold(larger, scores.T)[:, None])
    error = error_of(odds, fold(add, odds.T)[:, None], wanted)
    inner = back_through(matmul(error, w2.T), hidden)
    parts = (matmul(images.T, inner), fold(add, inner), matmul(hidden.T, error), fold(add, error))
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
