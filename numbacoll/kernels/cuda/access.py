"""Intrinsics that load and store one variant's groups. They also compile for the CPU, for tests."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ...numerics import elements
from ...numerics.dtypes import DType
from ...numerics.elements import I32, I64
from .indexing import ElementGroup
from .plans import NUMBER, VECTOR, VECTOR_BYTES, Variant

WORD = numba.int64
QUAD = ir.VectorType(I32, 4)  # any other 128-bit type makes the compiler split the access


def pointer(b: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return b.inttoptr(address, kind.as_pointer(1 if elements.on_gpu(b) else 0))


def _unpack(b: ir.IRBuilder, words: Sequence[ir.Value], dtype: DType, lane: int) -> ir.Value:
    """Take one stored element out of 32-bit words."""
    kind = elements.stored_type(dtype)
    if dtype.kind == "c":
        value = ir.Constant(kind, ir.Undefined)
        for part in (0, 1):
            value = b.insert_value(value, _unpack(b, words, dtype.type(0).real.dtype, 2 * lane + part), part)
        return value
    index, skip = divmod(lane * dtype.itemsize, 4)
    if dtype.itemsize == 8:
        return b.bitcast(
            b.or_(b.zext(words[index], I64), b.shl(b.zext(words[index + 1], I64), I64(32))), kind
        )
    return (
        b.bitcast(words[index], kind)
        if dtype.itemsize == 4
        else b.trunc(b.lshr(words[index], I32(8 * skip)), kind)
    )


def _pack(b: ir.IRBuilder, stored: Sequence[ir.Value], dtype: DType) -> list[ir.Value]:
    """Stored elements, as 32-bit words."""
    if dtype.kind == "c":
        return _pack(
            b, [b.extract_value(v, part) for v in stored for part in (0, 1)], dtype.type(0).real.dtype
        )
    bits = [b.bitcast(value, ir.IntType(8 * dtype.itemsize)) for value in stored]
    if dtype.itemsize == 8:
        return [b.trunc(half, I32) for value in bits for half in (value, b.lshr(value, I64(32)))]
    words, each = [], 4 // dtype.itemsize
    for start in range(0, len(bits), each):
        word = I32(0)
        for i, value in enumerate(bits[start : start + each]):
            word = b.or_(word, b.shl(b.zext(value, I32), I32(8 * dtype.itemsize * i)))
        words.append(word)
    return words


def _vectors(b: ir.IRBuilder, address: ir.Value, size: int) -> list[ir.Value]:
    return [pointer(b, b.add(address, I64(start)), QUAD) for start in range(0, size, VECTOR_BYTES)]


def _load(b: ir.IRBuilder, group: ElementGroup, k: int, dtype: DType) -> list[ir.Value]:
    """Load an input's stored elements: one for each lane, or one for all."""
    mode, addresses = group.mode(k), group.addresses(k)
    if mode == VECTOR:
        vectors = _vectors(b, addresses[0], group.lanes * dtype.itemsize)
        quads = [b.load(vector, align=VECTOR_BYTES) for vector in vectors]
        parts = [b.extract_element(quad, I32(i)) for quad in quads for i in range(4)]
        return [_unpack(b, parts, dtype, lane) for lane in range(group.lanes)]
    if dtype.type is np.void:
        places = range(start := group.variant.operand(k), start + dtype.itemsize // 8)
        return [cgutils.pack_array(b, [b.extract_value(group.words, place) for place in places])]
    if mode == NUMBER:
        words = [b.extract_value(group.words, group.variant.operand(k) + i) for i in (0, 1)]
        parts = [b.trunc(b.lshr(word, I64(shift)), I32) for word in words for shift in (0, 32)]
        return [_unpack(b, parts, dtype, 0)]
    return [b.load(pointer(b, address, elements.stored_type(dtype))) for address in addresses]


def _store_vectors(b: ir.IRBuilder, address: ir.Value, stored: list[ir.Value], dtype: DType) -> None:
    words = _pack(b, stored, dtype)
    for number, vector in enumerate(_vectors(b, address, 4 * len(words))):
        quad = ir.Constant(QUAD, ir.Undefined)
        for i in range(4):
            quad = b.insert_element(quad, words[4 * number + i], I32(i))
        b.store(quad, vector, align=VECTOR_BYTES)


class _Function:
    """Calls the kernel's scalar function. An exception in a user's one spoils only its own element."""

    def __init__(self, typing: Any, variant: Variant, function: Any) -> None:
        self._variant, self._function = variant, function
        self.kinds = tuple(map(elements.value_type, variant.formula.values))
        found = typing.resolve_function_type(typing.resolve_value_type(function), self.kinds, {})
        self._result = numba.types.unliteral(found.return_type)

    def stored(self, context: Any, b: ir.IRBuilder, words: ir.Value, values: Sequence[ir.Value]) -> ir.Value:
        """Give the result as a stored element."""
        function, kinds = self._function, numba.types.Tuple(self.kinds)
        signature = self._result(kinds)
        compiled = context.compile_subroutine(b, lambda values: function(*values), signature)
        arguments = [context.make_tuple(b, kinds, values)]
        status, value = context.call_internal_no_propagate(b, compiled.fndesc, signature, arguments)
        if not self._variant.is_builtin:
            with cgutils.if_unlikely(b, status.is_error):
                alarm, number = (b.extract_value(words, self._variant.alarm + i) for i in (0, 1))
                b.store(number, pointer(b, alarm, I64))
        return elements.encode(context, b, self._variant.formula.output, value, self._result)


def computer(variant: Variant, function: Any, lanes: int) -> Any:
    """Make `compute(words, number)`, which does one turn; or with one lane, the edge element of that number.

    All loads come before any store, so that they are under way together.
    """
    formula = variant.formula

    @intrinsic
    def compute(typing: Any, words: Any, number: Any) -> Any:
        scalar = _Function(typing, variant, function)

        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            group, inputs = ElementGroup(b, variant, lanes, *args), []
            for k, (dtype, kind) in enumerate(zip(formula.inputs, scalar.kinds), 1):
                if dtype is None:
                    values = group.addresses(k)
                else:
                    values = [elements.decode(context, b, dtype, x, kind) for x in _load(b, group, k, dtype)]
                inputs.append(values * (lanes // len(values)))
            targets, by_lane = group.addresses(0), list(zip(*inputs))
            if group.mode(0) == VECTOR:
                with b.if_then(group.exist[0], likely=True):
                    results = [scalar.stored(context, b, args[0], values) for values in by_lane]
                    _store_vectors(b, targets[0], results, formula.output)
            else:
                for exists, target, lane in zip(group.exist, targets, by_lane):
                    with b.if_then(exists, likely=True):
                        result = scalar.stored(context, b, args[0], lane)
                        b.store(result, pointer(b, target, result.type))
            return context.get_dummy_value()

        return numba.void(numba.types.UniTuple(WORD, variant.words), WORD), emit

    return compute
