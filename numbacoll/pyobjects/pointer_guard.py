"""What a program's run needs of its tensors: that they lie where they did, and that autograd hears of it."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from ..buffers.buffer import Buffer
from ..buffers.overlap import coincide
from ..buffers.views import Label, text_of
from ..jit.functions import callback, compiled
from ..jit.intrinsics import address_of, fails, on_stack, unwind
from ..jit.structs import PyObject, Words
from . import autograd
from . import capi as py
from .arena import STACK_WORDS, Arena, begin_with, release
from .describe import describe


@callback
def _moved(buffer: Buffer) -> NoReturn:
    raise ValueError(
        f"a tensor of the program ({Label(buffer)}, {text_of(buffer)}) has been moved, resized or given "
        "other data since it was recorded; record the program again"
    )


@compiled
def _prepare(arena: Arena, owner: PyObject) -> None:
    addresses, calls = py.tuple_item(owner, 0), py.tuple_item(owner, 1)
    for i in range(py.tuple_size(addresses)):
        then = Buffer(py.as_word(py.tuple_item(addresses, i)))
        now = describe(arena, then.given, then.label, then.pytree, only_moves=True)
        if now.element != then.element or not coincide(now, then):
            _moved(then)
    for i in range(py.tuple_size(calls)):
        autograd.note_call(arena, py.as_word(py.tuple_item(calls, i)), True)


@compiled
def _check(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    arena = on_stack(Arena)
    begin_with(arena, on_stack(Words, STACK_WORDS).address)
    raised = fails(address_of(_prepare), arena, owner)
    release(arena)
    if raised:
        unwind()
    return py.new_reference(py.NONE)


def checker(buffers: Sequence[Buffer], arenas: Sequence[Arena]) -> Callable[[], None] | None:
    """Give what to call before each run of the calls that have those arenas; None if they have no tensor."""
    tensors = {(b.given.address, b.data): b.address for b in buffers if b.is_tensor and b.size}
    calls = tuple(arena.tensors for arena in arenas if arena.tensors)
    return _check.builtin((tuple(tensors.values()), calls)) if calls else None
