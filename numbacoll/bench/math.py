"""The elementwise benchmarks on the CPU, beside NumPy, and numexpr and PyTorch where they are installed."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..fused.builtin import floor_divide, scaled_add
from ..fused.custom import elementwise
from ..numerics import dtypes
from .timing import race

BROADCASTS = {
    "broadcast 1": ((1, 2048, 3584), (1, 2048, 1), (1, 1, 3584)),
    "broadcast 2": ((1, 256, 4, 256, 256), (1, 256, 1, 1, 256), (1, 1, 4, 256, 256)),
}
FLOATS = ("float32", "float16", "bfloat16")
_COUNT, _SIDE = 1 << 24, 4096
A, B = 0.5, 0.25  # powers of two, so that NumPy's unfused answer is the right one


@elementwise
def add3(a: Any, b: Any, c: Any) -> Any:
    return a + b + c


@elementwise
def add(a: Any, b: Any) -> Any:
    return a + b


class Row(NamedTuple):
    case: str
    dtype: str
    seconds: dict[str, float]  # by contender
    wrong: int
    aim: float | None = None  # in per cent of the first contender's speed


def random(shape: Any, dtype: str, seed: int) -> np.ndarray:
    values = np.random.default_rng(seed).uniform(1, 100, 65521) * (-1) ** np.arange(65521)
    return np.resize(values.astype(np.float32).astype(dtypes.named(dtype)), shape)


def _tensors(*arrays: np.ndarray) -> list[Any]:
    import torch

    return [torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name)) for x in arrays]


def _row(
    case: str,
    out: np.ndarray,
    calls: dict[str, Callable[[], Any]],
    expected: Callable[[], Any],
    budget: float,
) -> Row:
    source = np.ones_like(out)
    calls = {"copy": lambda: np.copyto(out, source), **calls}
    seconds = dict(zip(calls, race(list(calls.values()), budget)))
    right = expected().astype(out.dtype)
    calls["numbacoll"]()
    return Row(case, out.dtype.name, seconds, int(np.count_nonzero(out != right)))


def _contenders(dtype: str, **calls: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
    if dtype != "float32":
        calls.pop("numexpr", None)  # it has no halves
    return {name: call for name, call in calls.items() if importlib.util.find_spec(name)}


def _evaluate(expression: str, out: np.ndarray, **operands: Any) -> None:
    import numexpr

    numexpr.evaluate(expression, operands, out=out)


def _broadcast(case: str, dtype: str, torch: Any, budget: float) -> Row:
    a, b, c = (random(shape, dtype, i) for i, shape in enumerate(BROADCASTS[case]))
    out = np.ones_like(a)
    ta, tb, tc, tout = _tensors(a, b, c, out) if torch else [None] * 4
    calls = _contenders(
        dtype,
        numbacoll=lambda: add3(a, b, c, out=out),
        numpy=lambda: np.add(np.add(a, b, out=out), c, out=out),
        numexpr=lambda: _evaluate("a + b + c", out, a=a, b=b, c=c),
        torch=lambda: torch.add(ta, tb, out=tout).add_(tc),
    )
    return _row(case, out, calls, lambda: a.astype("f4") + b.astype("f4") + c.astype("f4"), budget)


def _layouts(dtype: str) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Give the operands of `x + y` whose rows are short, or that lie across each other."""
    for length in (3, 7):
        x = random((2 * _COUNT // length, length), dtype, 0)
        yield f"rows of {length} + a row", x, random(length, dtype, 1)
        yield f"rows of {length} + a column", x, random((len(x), 1), dtype, 1)
    yield "x + y.T", random((_SIDE, _SIDE), dtype, 0), random((_SIDE, _SIDE), dtype, 1).T


def _sum(case: str, x: np.ndarray, y: np.ndarray, torch: Any, budget: float) -> Row:
    out = np.ones_like(x)
    tx, ty, tout = _tensors(x, y, out) if torch else [None] * 3
    calls = _contenders(
        x.dtype.name, numbacoll=lambda: add(x, y, out=out), torch=lambda: torch.add(tx, ty, out=tout)
    )
    return _row(case, out, calls, lambda: x.astype("f4") + y.astype("f4"), budget)


def _scaled(dtype: str, torch: Any, budget: float) -> Row:
    x, y = random(_COUNT, dtype, 0), random(_COUNT, dtype, 1)
    spare, a, b = np.ones_like(x), x.dtype.type(A), x.dtype.type(B)
    tx, ty = _tensors(x, y) if torch else (x, y)
    calls = _contenders(
        dtype,
        numbacoll=lambda: scaled_add(x, y, a=A, b=B),
        numpy=lambda: np.add(np.multiply(x, a, out=x), np.multiply(y, b, out=spare), out=x),
        numexpr=lambda: _evaluate("a*x + b*y", x, a=a, x=x, b=b, y=y),
        torch=lambda: torch.mul(tx, A, out=tx).add_(ty, alpha=B),
    )
    return _row("a*x + b*y", x, calls, lambda: A * x.astype("f4") + B * y.astype("f4"), budget)


def _division(dtype: str, torch: Any, budget: float) -> Row:
    x, y = random(_COUNT, dtype, 0) * 100, random(_COUNT, dtype, 1)
    np.random.default_rng(2).shuffle(y)
    out = np.ones_like(x)
    tx, ty, tout = _tensors(x, y, out) if torch else [None] * 3
    calls = _contenders(
        dtype,
        numbacoll=lambda: floor_divide(x, y, out=out),
        numpy=lambda: np.floor_divide(x, y, out=out),
        torch=lambda: torch.floor_divide(tx, ty, out=tout),
    )
    return _row("floor_divide", out, calls, lambda: x // y, budget)


def _small(budget: float) -> Iterator[Row]:
    a, b, c, out = (random(16, "float32", seed) for seed in range(4))
    yield _row(
        "16: a + b + c",
        out,
        {"numbacoll": lambda: add3(a, b, c, out=out), "numpy": lambda: a + b + c},
        lambda: a + b + c,
        budget,
    )
    calls = {"numbacoll": lambda: scaled_add(out, b, a=A, b=B), "numpy": lambda: A * out + B * b}
    yield _row("16: a*x + b*y", out, calls, calls["numpy"], budget)
    yield _row(
        "16: floor_divide",
        out,
        {"numbacoll": lambda: floor_divide(a, b, out=out), "numpy": lambda: a // b},
        lambda: a // b,
        budget,
    )


def run(threads: int, budget: float) -> Iterator[Row]:
    """Yield a row for each case. Every contender that has threads gets `threads` of them.

    NumPy, and so the copy, has one.
    """
    os.environ["NUMBACOLL_NUM_THREADS"] = os.environ["NUMEXPR_NUM_THREADS"] = str(threads)
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if torch:
        torch.set_num_threads(threads)
    for dtype in FLOATS:
        for case in BROADCASTS:
            yield _broadcast(case, dtype, torch, budget)
        yield _scaled(dtype, torch, budget)
        for layout in _layouts(dtype):
            yield _sum(*layout, torch, budget)
    for dtype in ("int32", "float32"):
        yield _division(dtype, torch, budget)
    yield from _small(budget)
