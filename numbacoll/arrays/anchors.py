"""Whether tensors still lie where a program found them. Holding a tensor does not keep its memory."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from ..jit import cpython as py
from ..jit.functions import callback, compiled
from ..jit.intrinsics import address_of, fails, on_stack, unwind
from ..jit.structs import PyObject, Words
from .arena import STACK_WORDS, Arena, begin_with, release
from .buffers import Buffer
from .describe import describe
from .overlap import coincide
from .views import Label, text_of


@callback
def _moved(buffer: Buffer) -> NoReturn:
    raise ValueError(
        f"a tensor of the program ({Label(buffer)}, {text_of(buffer)}) has been moved, resized or given "
        "other data since it was recorded; record the program again"
    )


@compiled
def _compare(arena: Arena, addresses: PyObject) -> None:
    for i in range(py.tuple_size(addresses)):
        then = Buffer(py.as_word(py.tuple_item(addresses, i)))
        now = describe(arena, then.given, then.label, then.nest, only_moves=True)
        if now.element != then.element or not coincide(now, then):
            _moved(then)


@compiled
def _check(addresses: PyObject, args: py.Objects, count: int) -> PyObject:
    arena = on_stack(Arena)
    begin_with(arena, on_stack(Words, STACK_WORDS).address)
    raised = fails(address_of(_compare), arena, addresses)
    release(arena)
    if raised:
        unwind()
    return py.new_reference(py.NONE)


def checker(buffers: Sequence[Buffer]) -> Callable[[], None] | None:
    """What raises if one of their tensors has moved; None if they have none."""
    tensors = {(b.given.address, b.data): b.address for b in buffers if b.is_tensor and b.size}
    return _check.builtin(tuple(tensors.values())) if tensors else None
