"""Data-parallel training of a small network on handwritten digits, checked against one process.

    numbacoll run -n 4 examples/train_digits.py

Weights are float32 and gradients travel as bfloat16. The data are the UCI "Optical Recognition of
Handwritten Digits" set (E. Alpaydin and C. Kaynak, 1998; CC BY 4.0). digits.csv.gz is its test part, as
scikit-learn ships it: 64 pixels and the digit in each row.
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import numbacoll as nc

EPOCHS, BATCH, RATE = 20, 100, 0.3
SHAPES = [(64, 64), (64,), (64, 10), (10,)]
SIZES = [int(np.prod(shape)) for shape in SHAPES]

_digits = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",")
_digits = _digits[np.random.default_rng(0).permutation(len(_digits))]
IMAGES, LABELS = (_digits[:, :-1] / 16).astype(np.float32), _digits[:, -1].astype(int)
TRAIN, TEST = np.arange(1400), np.arange(1400, len(LABELS))


def initial_weights() -> np.ndarray:
    return np.random.default_rng(1).normal(0, 0.15, sum(SIZES)).astype(np.float32)


def layers(flat: np.ndarray) -> list[np.ndarray]:
    """Views into one array, so that a step is one collective."""
    ends = itertools.accumulate(SIZES)
    return [flat[end - size : end].reshape(shape) for end, size, shape in zip(ends, SIZES, SHAPES)]


def forward(weights: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    w1, b1, w2, b2 = layers(weights)
    hidden = np.tanh(IMAGES[rows] @ w1 + b1)
    scores = hidden @ w2 + b2
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def gradient(weights: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, float]:
    """The gradient and the loss, summed over the rows."""
    hidden, error = forward(weights, rows)
    right = np.arange(len(rows)), LABELS[rows]
    loss = -np.log(error[right]).sum()
    error[right] -= 1
    inner = error @ layers(weights)[2].T * (1 - hidden**2)
    parts = IMAGES[rows].T @ inner, inner.sum(axis=0), hidden.T @ error, error.sum(axis=0)
    return np.concatenate([part.ravel() for part in parts]), float(loss)


def accuracy(weights: np.ndarray) -> float:
    return float((forward(weights, TEST)[1].argmax(axis=1) == LABELS[TEST]).mean())


def batches(epoch: int) -> Iterator[np.ndarray]:
    return iter(np.random.default_rng(epoch).permutation(TRAIN).reshape(-1, BATCH))


def step(comm: nc.Communicator, weights: np.ndarray, batch: np.ndarray) -> float:
    """Each rank takes its share of the batch. One call sums the gradients and updates the weights."""
    grad, loss = gradient(weights, batch[comm.rank :: comm.world_size])
    comm.allreduce_scaled_add(weights, grad.astype(nc.bfloat16), b=-RATE / BATCH)
    return loss


def train_alone() -> np.ndarray:
    """The same training in plain float32 NumPy."""
    weights = initial_weights()
    for epoch in range(EPOCHS):
        for batch in batches(epoch):
            weights -= RATE / BATCH * gradient(weights, batch)[0]
    return weights


def compare(weights: np.ndarray) -> bool:
    alone = train_alone()
    distance = np.linalg.norm(weights - alone) / np.linalg.norm(alone)
    print(f"test accuracy {accuracy(weights):.2%}, and {accuracy(alone):.2%} in one process")
    print(f"the weights differ by {distance:.3%}, from rounding the gradients to bfloat16")
    matches = distance < 0.005 and abs(accuracy(weights) - accuracy(alone)) < 0.005
    print("matches the single-process result" if matches else "DIFFERS from the single-process result")
    return bool(matches)


def main() -> bool:
    with nc.init() as comm:
        weights = comm.broadcast(initial_weights())
        for epoch in range(EPOCHS):
            loss = comm.allreduce(sum(step(comm, weights, batch) for batch in batches(epoch))) / len(TRAIN)
            if comm.rank == 0:
                print(f"epoch {epoch + 1:2}/{EPOCHS}  loss {loss:.4f}  test accuracy {accuracy(weights):.2%}")
    return comm.rank != 0 or compare(weights)


if __name__ == "__main__":
    sys.exit(not main())
