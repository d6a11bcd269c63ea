"""Copies or hashes many of the host's arrays in one call, which saves a microsecond for each."""

import functools
from collections.abc import Callable
from typing import Any

from ..buffers import copies
from ..buffers.buffer import Buffer, signature_of
from ..collectives.engine import Engine
from ..jit.functions import compiled, inline, text
from ..jit.intrinsics import address_of, fails, fold_product, mix, on_stack, unwind, zero_bytes
from ..jit.structs import PyObject, Words
from ..pyobjects import capi as py
from ..pyobjects.arena import STACK_WORDS, adopt, begin_with, release
from ..pyobjects.describe import describe
from ..pyobjects.work import StepList, add_step
from ..system import gil
from ..transport import steps
from ..transport.steps import Step

_LABEL = text("the array")
_BLOCK = 16 << 10
_BLOCK_WORDS = _BLOCK // 8
_KEY = 0x2D358DCCAA6C78A5


@compiled
def _run(engine: Engine, step: Step) -> None:
    size = step.source.size
    copies.copy(step.target, 0, step.source, 0, size, size >= copies.NON_TEMPORAL_BYTES)


@compiled
def _copy(work: StepList, sources: PyObject, targets: PyObject, unlike: PyObject) -> None:
    for i in range(py.list_size(sources)):
        source = describe(work.arena, py.list_item(sources, i), _LABEL, only_moves=True)
        target = describe(work.arena, py.list_item(targets, i), _LABEL, only_moves=True)
        if signature_of(source) == signature_of(target):
            add_step(work, steps.COPY, address_of(_run), source, target)
        else:
            py.append(unlike, adopt(work.arena, py.new_int(i)))
    # Taking the GIL back is an atomic update, which orders the streamed stores.
    gil.without_gil(address_of(steps.run), 0, work.first.address)


@inline
def _in_an_arena(body: int, args: py.Objects, count: int) -> None:
    work = on_stack(StepList)
    begin_with(work.arena, on_stack(Words, STACK_WORDS).address)
    raised = fails(body, work, args[0], args[1], args[count - 1])
    release(work.arena)
    if raised:
        unwind()


@compiled
def _copy_alike(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    """Copy each source to its target.

    It takes a list of each, and one for the indices of the pairs that are not alike.
    """
    _in_an_arena(address_of(_copy), args, count)
    return py.new_reference(py.NONE)


@inline
def _hash_lines(start: int, size: int, seed: int) -> int:
    """Hash whole lines of 64 bytes, in four chains that do not wait for each other."""
    a, b, c, d = seed, seed + _KEY, seed - _KEY, ~seed
    for line in range(start, start + size, 64):
        words = Words(line)
        a += fold_product(words[0] ^ _KEY, words[1] ^ a)
        b += fold_product(words[2] ^ _KEY, words[3] ^ b)
        c += fold_product(words[4] ^ _KEY, words[5] ^ c)
        d += fold_product(words[6] ^ _KEY, words[7] ^ d)
    return mix(mix(mix(a, b), c), d)


@compiled
def _hash(buffer: Buffer, seed: int) -> int:
    """Hash a buffer's dtype, shape and elements, to the same value for any strides."""
    result, stage = mix(seed, signature_of(buffer)), on_stack(Words, _BLOCK_WORDS).address
    for offset in range(0, buffer.size, _BLOCK):
        size = min(_BLOCK, buffer.size - offset)
        start, padded = 0 if size & 63 else copies.address_in(buffer, offset), (size + 63) & -64
        if not start:
            copies.read(buffer, offset, stage, size)
            zero_bytes(stage + size, padded - size)
        result = _hash_lines(start if start else stage, padded, result)
    return result


@compiled
def _hash_all(work: StepList, arrays: PyObject, others: PyObject, result: PyObject) -> None:
    total = 0
    for i in range(py.list_size(arrays)):
        total = _hash(describe(work.arena, py.list_item(arrays, i), _LABEL, only_moves=True), total)
    for i in range(py.list_size(others)):
        describe(work.arena, py.list_item(others, i), _LABEL, only_moves=True)
    py.append(result, adopt(work.arena, py.new_int(total)))


@compiled
def _hash_arrays(owner: PyObject, args: py.Objects, count: int) -> PyObject:
    _in_an_arena(address_of(_hash_all), args, count)
    return py.new_reference(py.NONE)


@functools.cache
def _builtin(function: compiled[..., PyObject]) -> Callable[..., None]:
    return function.builtin(None)


def copy_alike(sources: list[Any], targets: list[Any]) -> list[int]:
    """Copy each source to its target, and list the indices of the pairs that differ in shape or dtype."""
    _builtin(_copy_alike)(sources, targets, unlike := list[int]())
    return unlike


def digest(arrays: list[Any], others: list[Any]) -> int:
    """Hash some arrays, and raise if they or the `others` are of a kind that cannot be moved."""
    _builtin(_hash_arrays)(arrays, others, result := list[int]())
    return result[0]
