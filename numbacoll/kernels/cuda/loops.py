"""The bodies of the GPU kernels: one thread's share of a grid-stride loop."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ...numerics import scalar
from ...numerics.elements import I8, I64, inlined
from . import packing
from .access import QUAD, WORD, computer, pointer
from .packing import Packing
from .plans import EDGES, FLAT, HEAD, TURNS, VECTOR_BYTES, Variant

Body = Callable[[int, int, Any], None]


def _elementwise(variant: Variant) -> Body:
    function, lanes = scalar.function_of(variant.formula), variant.lanes
    compute, compute_one = computer(variant, function, lanes), computer(variant, function, 1)
    index = np.int64 if variant.wide else np.int32

    @inlined
    def turns(thread: int, threads: int, words: Any) -> None:
        turn, count = index(thread), index(words[TURNS])
        while turn < count:
            compute(words, turn)
            turn = index(turn + threads)

    @inlined
    def turns_and_edges(thread: int, threads: int, words: Any) -> None:
        turns(thread, threads, words)
        if thread < words[EDGES]:
            compute_one(words, thread if thread < words[HEAD] else thread + words[TURNS] * lanes)

    return turns_and_edges if variant.order == FLAT and lanes > 1 else turns


def _finder(variant: Packing) -> Any:
    """Make `find(words, offset)`, which gives the two words of the array that has that packed offset.

    It is a tree of branches, since indexing the parameters would copy them all to the thread's stack.
    """
    pair = numba.types.UniTuple(WORD, 2)

    @intrinsic
    def find(typing: Any, words: Any, offset: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            found, leaves = b.append_basic_block(), []

            def search(low: int, count: int) -> None:
                at = packing.ARRAYS + 2 * (low + count // 2)
                if count == 1:
                    leaves.append((b.block, [b.extract_value(args[0], at + i) for i in (0, 1)]))
                    b.branch(found)
                    return
                halves = b.append_basic_block(), b.append_basic_block()
                b.cbranch(b.icmp_unsigned("<", last, b.extract_value(args[0], at + 1)), *halves)
                for half, block in enumerate(halves):
                    b.position_at_end(block)
                    search(low + half * count // 2, count // 2)

            last = b.or_(b.shl(args[1], I64(32)), I64(2**32 - 1))
            search(0, variant.capacity)
            b.position_at_end(found)
            results = [b.phi(I64), b.phi(I64)]
            for block, values in leaves:
                for result, value in zip(results, values):
                    result.add_incoming(value, block)
            return context.make_tuple(b, pair, results)

        return pair(numba.types.UniTuple(WORD, variant.words), WORD), emit

    return find


def _mover(kind: ir.Type, alignment: int, inward: bool) -> Any:
    @intrinsic
    def move(typing: Any, packed: Any, own: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            target, source = (pointer(b, address, kind) for address in args[:: 1 if inward else -1])
            b.store(b.load(source, align=alignment), target, align=alignment)
            return context.get_dummy_value()

        return numba.void(WORD, WORD), emit

    return move


def _packing(variant: Packing) -> Body:
    find, inward = _finder(variant), variant.inward
    move_vector, move_byte = _mover(QUAD, VECTOR_BYTES, inward), _mover(I8, 1, inward)

    @inlined
    def body(thread: int, threads: int, words: Any) -> None:
        turn = thread
        while turn < words[TURNS]:
            start, extent = find(words, VECTOR_BYTES * turn)
            packed, length = words[packing.PACKED] + VECTOR_BYTES * turn, extent & 0xFFFFFFFF
            offset = VECTOR_BYTES * turn - (extent >> 32)
            if start & (VECTOR_BYTES - 1) == 0 and offset + VECTOR_BYTES <= length:
                move_vector(packed, start + offset)
            else:
                size = words[packing.ITEM_BYTES]
                for i in range(VECTOR_BYTES if inward else min(VECTOR_BYTES, length - offset)):
                    move_byte(packed + i, start + min(offset + i, length - size + (i & (size - 1))))
            turn += threads

    return body


def body_of(variant: Variant | Packing) -> Body:
    return _packing(variant) if isinstance(variant, Packing) else _elementwise(variant)
