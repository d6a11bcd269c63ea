"""What a call costs beyond a repeated one on a plain `ndarray`: with a new layout, a subclass or a tensor."""

import itertools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

import numbacoll as nc
from numbacoll.bench.math import add3

from .report import table
from .speed import alternating

COUNT = 2000
Pair = tuple[Callable[[Any], Any], list[Any], list[Any]]  # a call, its plain arguments, and the others


RATE = 0.5


@nc.elementwise
def _damped(x: Any) -> Any:
    return x * 0.5 + 1


@nc.elementwise
def _damped_by_rate(x: Any) -> Any:
    return x * RATE + 1


class Subclass(np.ndarray):
    pass


def _shapes() -> list[tuple[int, ...]]:
    """Each is different, and all have 24 elements."""
    padded = ([*lengths, *[1] * 7] for lengths in ((24,), (2, 12), (3, 8), (4, 6), (2, 3, 4), (2, 2, 6)))
    orders = (set(itertools.permutations(lengths[:ndim])) for lengths in padded for ndim in range(3, 9))
    return sorted(set().union(*orders))[:COUNT]


def _cases(comm: nc.Communicator) -> dict[str, Pair]:
    import torch

    x, out, peer = np.zeros(24, np.float32), np.zeros(24, np.float32), 1 - comm.rank
    plain, tensors, tensor_out = [x] * COUNT, [torch.zeros(24)] * COUNT, torch.zeros(24)
    wide = np.zeros(24 * (COUNT + 2), np.float32)
    lengths = [wide[: 1 + i] for i in np.random.default_rng(0).permutation(COUNT)]
    shapes = [x.reshape(shape) for shape in _shapes()]
    one_shape = [shapes[len(shapes) // 2].view() for _ in shapes]
    steps = [wide[:: 2 + i % 30][i : i + 24] for i in range(COUNT)]

    def swap(x: Any) -> Any:
        return comm.sendrecv(x, peer, out if x is plain[0] else tensor_out, peer)

    def damp(given: Any) -> Any:
        return (_damped if given is x else _damped_by_rate)(given, out=given)

    return {
        "`allreduce`, a new length": (comm.allreduce, [wide[: COUNT // 2] for _ in lengths], lengths),
        "`allreduce`, a new shape": (comm.allreduce, one_shape, shapes),
        "`allreduce`, new strides": (comm.allreduce, [steps[15].view() for _ in steps], steps),
        "`allreduce`, an `ndarray` subclass": (comm.allreduce, plain, [x.view(Subclass)] * COUNT),
        "`allreduce`, a tensor": (comm.allreduce, plain, tensors),
        "`sendrecv`, two tensors": (swap, plain, tensors),
        "`allgather` of a tensor into a new one": (comm.allgather, plain, tensors),
        "`scaled_add`, a new shape": (lambda x: nc.scaled_add(x, x, b=0.5), one_shape, shapes),
        "`scaled_add`, two tensors": (lambda x: nc.scaled_add(x, x, b=0.5), plain, tensors),
        "`@elementwise`, a captured number for a literal": (damp, plain, [out] * COUNT),
        "`a + b + c` into `out`, four tensors": (lambda x: add3(x, x, x, out=x), plain, tensors),
        "`a + b + c` of tensors into a new one": (lambda x: add3(x, x, x), plain, tensors),
    }


def _measure(comm: nc.Communicator, options: Namespace) -> list[list[Any]]:
    rows = []
    for name, (call, *arguments) in _cases(comm).items():
        runs = [lambda given=given, call=call: [call(x) is None for x in given] for given in arguments]
        plain, other = (time / len(arguments[0]) for time in alternating(comm, options, *runs))
        arguments[1][-1][...] = 1
        assert call(arguments[1][-1]).max() > 0
        arguments[1][-1][...] = 0
        rows.append([name, plain, other, other - plain, other / plain])
    return rows


def overheads(options: Namespace) -> None:
    heading = ["Case", "Repeated `ndarray`", "This case", "More", "Ratio"]
    table("Small calls on two ranks, in µs", heading, nc.spawn(_measure, 2, (options,))[0])
