"""The GPU kernels' benchmarks, beside a device copy, `cupy.ElementwiseKernel` and PyTorch."""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import gpu
from ..fused.builtin import floor_divide, scaled_add
from ..numerics import dtypes
from .math import BROADCASTS, FLOATS, A, B, Row, add3, random
from .timing import race

AIM = 90  # in per cent of a device copy that moves as many bytes
_ARRAY_BYTES = 256 << 20
_UNCACHED_BYTES = 512 << 20  # calls take turns on so many bytes of operands, so that no L2 cache holds them
_BOUND_BY_ARITHMETIC = ("int8", "float64")  # in floor division


@functools.cache
def _torch() -> Any:
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


class _Operation(NamedTuple):
    """Each function takes the output, and then the inputs."""

    ours: Callable[..., Any]
    torch: Callable[..., Any]
    in_c: str | None  # the result, of `x0`, `x1`...; None if CuPy is not timed
    in_place: bool = False


_ADD3 = _Operation(
    lambda out, a, b, c: add3(a, b, c, out=out),
    lambda out, a, b, c: _torch().add(a, b, out=out).add_(c),
    "float(x0) + float(x1) + float(x2)",
)
_SCALED = _Operation(
    lambda out, x, y: scaled_add(x, y, a=A, b=B),
    lambda out, x, y: x.mul_(A).add_(y, alpha=B),
    f"{A}f * float(x0) + {B}f * float(x1)",
    in_place=True,
)
_DIVIDED = _Operation(
    lambda out, x, y: floor_divide(x, y, out=out),
    lambda out, x, y: _torch().floor_divide(x, y, out=out),
    None,
)


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    view: Callable[[Any], Any] = lambda x: x


def upload(x: np.ndarray) -> Any:
    return gpu.cupy().asarray(x.view(np.uint8)).view(x.dtype)


def download(x: Any) -> np.ndarray:
    return x.view(np.uint8).get().view(x.dtype)


def _tensor(x: Any) -> Any:
    return _torch().from_dlpack(x.view(np.uint8)).view(getattr(_torch(), x.dtype.name))


def _in_turn(function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> Callable[[], Any]:
    turns = itertools.cycle(arguments)
    return lambda: function(*next(turns))


def _row(
    case: str,
    dtype: str,
    operation: _Operation,
    operands: list[_Operand],
    aim: int | None,
    budget: float,
    shrink: int,
) -> Row:
    """Time one case. The output is like the first operand, and the copy moves as many bytes in all."""
    cupy, host = gpu.cupy(), [random(operand.shape, dtype, i) for i, operand in enumerate(operands)]

    def arguments(arrays: Sequence[Any]) -> list[Any]:
        """Give the output and the inputs, of the whole arrays and then the output's."""
        inputs = [operand.view(x) for operand, x in zip(operands, arrays)]
        return [inputs[0] if operation.in_place else arrays[-1], *inputs]

    host += [] if operation.in_place else [host[0].copy()]
    moved = sum(x.nbytes for x in arguments(host))
    count = -(-_UNCACHED_BYTES // shrink // moved) if aim else 1
    sets = [list(map(upload, host)) for _ in range(count)]
    operation.ours(*arguments(sets[0]))
    operation.ours(*arguments(host))
    written = 0 if operation.in_place else -1
    wrong = int(np.count_nonzero(download(sets[0][written]) != host[written]))

    copies = [[cupy.empty(moved // 2, np.uint8).data for _ in range(2)] for _ in range(count)]
    calls = {
        "copy": _in_turn(lambda target, source: target.copy_from_device_async(source, moved // 2), copies),
        "numbacoll": _in_turn(operation.ours, list(map(arguments, sets))),
    }
    if operation.in_c:
        names = ", ".join(f"T x{i}" for i in range(len(operands)))
        kernel = cupy.ElementwiseKernel(names, "T z", f"z = T({operation.in_c})", "peer")
        calls["cupy"] = _in_turn(lambda out, *inputs: kernel(*inputs, out), list(map(arguments, sets)))
    if _torch():
        calls["torch"] = _in_turn(operation.torch, [arguments(list(map(_tensor, arrays))) for arrays in sets])
    seconds = race(list(calls.values()), budget, synchronize=cupy.cuda.runtime.deviceSynchronize)
    return Row(case, dtype, dict(zip(calls, seconds)), wrong, aim)


def _layouts(count: int) -> dict[str, list[_Operand]]:
    """Give the operands of a scaled add of about that many elements, as `tools/roofline` names them."""
    side = 1 << count.bit_length() // 2
    return {
        "scaled_add": [_Operand((count,)), _Operand((count,))],
        "row of 50257": [_Operand((-(-count // 50257), 50257)), _Operand((50257,))],
        "inner axis of 3": [_Operand((count // 3, 3)), _Operand((3,))],
        "misaligned by 1": [_Operand((count,)), _Operand((count + 1,), lambda x: x[1:])],
        "transposed": [_Operand((side, side)), _Operand((side, side), lambda x: x.T)],
        "rows with gaps": [_Operand((side, side), lambda x: x[:, 1:-1]), _Operand((side, side - 2))],
    }


def math(budget: float, shrink: int) -> Iterator[Row]:
    """Time every case, with its arrays `shrink` times smaller than usual."""
    gpu.device_count()
    row = functools.partial(_row, budget=budget, shrink=shrink)

    def count_of(dtype: str) -> int:
        return _ARRAY_BYTES // shrink // dtypes.named(dtype).itemsize

    for dtype in FLOATS:
        for case, shapes in BROADCASTS.items():
            operands = [_Operand((one, max(1, rows // shrink), *rest)) for one, rows, *rest in shapes]
            yield row(case, dtype, _ADD3, operands, AIM)
        for case, operands in _layouts(count_of(dtype)).items():
            if dtype != "float16" or case == "scaled_add":  # the halves' layouts have the same kernels
                yield row(case, dtype, _SCALED, operands, AIM)
    for dtype in ("int8", "int16", "int32", "int64", "float16", "float32", "float64"):
        whole, aim = _Operand((count_of(dtype),)), None if dtype in _BOUND_BY_ARITHMETIC else AIM
        yield row("x // y", dtype, _DIVIDED, [whole, whole], aim)
        if dtype in ("float16", "int32"):
            yield row("x // one", dtype, _DIVIDED, [whole, _Operand((1,))], aim)
    yield row("16: scaled_add", "float32", _SCALED, [_Operand((16,))] * 2, None)
