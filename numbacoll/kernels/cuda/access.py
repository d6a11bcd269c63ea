"""Intrinsics that find, load and store one variant's groups. They also compile for the CPU, for tests."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from ...numerics import elements
from ...numerics.dtypes import DType
from ...numerics.elements import I32, I64
from .plans import DIVISORS, NUMBER, UNIFORM, VECTOR, VECTOR_BYTES, Variant

WORD = numba.int64
_QUAD = ir.VectorType(I32, 4)  # any other 128-bit type makes the compiler split the access


def _pointer(b: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return b.inttoptr(address, kind.as_pointer(1 if elements.on_gpu(b) else 0))


def _unpack(b: ir.IRBuilder, words: Sequence[ir.Value], dtype: DType, lane: int) -> ir.Value:
    """One stored element, out of 32-bit words."""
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


def _paired(items: list[Any], pair: Callable[[Any, Any], Any]) -> Any:
    """Lanes as nested pairs, which plain Python can map over with no loop to unroll."""
    half = len(items) // 2
    return pair(_paired(items[:half], pair), _paired(items[half:], pair)) if half else items[0]


def _unpaired(b: ir.IRBuilder, value: ir.Value, lanes: int) -> list[ir.Value]:
    return (
        [leaf for i in (0, 1) for leaf in _unpaired(b, b.extract_value(value, i), lanes // 2)]
        if lanes > 1
        else [value]
    )


class Access:
    """`lanes` is the variant's for its groups, and 1 for its edges. A place has each operand's address."""

    def __init__(self, variant: Variant, lanes: int) -> None:
        self.variant, self.lanes = variant, lanes
        self.stored = (variant.formula.output, *variant.formula.inputs)
        self.index = I64 if variant.wide else I32
        self.words_type = numba.types.UniTuple(WORD, variant.words)
        self.place_type = numba.types.UniTuple(WORD, len(variant.modes))
        self.values_type = numba.types.Tuple([numba.from_dtype(dtype) for dtype in variant.formula.values])

    def _divide(self, b: ir.IRBuilder, value: ir.Value, multiplier: ir.Value, shift: ir.Value) -> ir.Value:
        bits = self.index.width
        double = ir.IntType(2 * bits)
        high = b.lshr(b.mul(b.zext(value, double), b.zext(multiplier, double)), double(bits))
        return b.lshr(b.add(b.trunc(high, self.index), value), shift)

    def locate(self) -> Any:
        variant = self.variant

        @intrinsic
        def locate(typing: Any, words: Any, number: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
                def word(i: int) -> ir.Value:
                    return b.trunc(b.extract_value(args[0], i), self.index)

                rest, coordinates = b.trunc(args[1], self.index), []
                for at in range(DIVISORS, variant.operand(0), 3):
                    quotient = self._divide(b, rest, word(at + 1), word(at + 2))
                    coordinates.append(b.sub(rest, b.mul(quotient, word(at))))
                    rest = quotient
                coordinates.append(rest)
                coordinates[0] = b.mul(coordinates[0], self.index(self.lanes))
                addresses = []
                for k, mode in enumerate(variant.modes):
                    at, offset = variant.operand(k), self.index(0)
                    for axis, coordinate in enumerate(() if mode in (NUMBER, UNIFORM) else coordinates):
                        offset = b.add(offset, b.mul(coordinate, word(at + 1 + axis)))
                    addresses.append(b.add(b.extract_value(args[0], at), b.sext(offset, I64)))
                return context.make_tuple(b, self.place_type, addresses)

            return self.place_type(self.words_type, WORD), emit

        return locate

    def _vectors(self, b: ir.IRBuilder, address: ir.Value, dtype: DType) -> list[ir.Value]:
        starts = range(0, self.lanes * dtype.itemsize, VECTOR_BYTES)
        return [_pointer(b, b.add(address, I64(start)), _QUAD) for start in starts]

    def _whole(self, k: int) -> bool:
        return self.variant.modes[k] == VECTOR and self.lanes == self.variant.lanes

    def _operand(self, context: Any, b: ir.IRBuilder, words: Any, place: Any, k: int) -> list[ir.Value]:
        """An input's value in each lane."""
        dtype, address = self.stored[k], b.extract_value(place, k)
        second = b.extract_value(words, self.variant.operand(k) + 1)
        if dtype is None:
            return [b.add(address, b.mul(second, I64(lane))) for lane in range(self.lanes)]
        if self._whole(k):
            quads = [b.load(pointer, align=VECTOR_BYTES) for pointer in self._vectors(b, address, dtype)]
            parts = [b.extract_element(quad, I32(i)) for quad in quads for i in range(4)]
            stored = [_unpack(b, parts, dtype, lane) for lane in range(self.lanes)]
        elif self.variant.modes[k] == NUMBER:
            parts = [
                b.trunc(b.lshr(word, I64(shift)), I32) for word in (address, second) for shift in (0, 32)
            ]
            stored = [_unpack(b, parts, dtype, 0)]
        else:
            stored = [b.load(_pointer(b, address, elements.stored_type(dtype)))]
        values = [elements.decode(context, b, dtype, item, self.values_type[k - 1]) for item in stored]
        return values * (self.lanes // len(values))

    def fetch(self) -> Any:
        result = _paired([self.values_type] * self.lanes, lambda half, _: numba.types.UniTuple(half, 2))

        @intrinsic
        def fetch(typing: Any, words: Any, place: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
                def pair(left: Any, right: Any) -> Any:
                    kind = numba.types.UniTuple(left[0], 2)
                    return kind, context.make_tuple(b, kind, [left[1], right[1]])

                inputs = [self._operand(context, b, args[0], args[1], k) for k in range(1, len(self.stored))]
                lanes = [
                    (self.values_type, context.make_tuple(b, self.values_type, lane)) for lane in zip(*inputs)
                ]
                return _paired(lanes, pair)[1]

            return result(self.words_type, self.place_type), emit

        return fetch

    def put(self) -> Any:
        dtype = self.variant.formula.output

        @intrinsic
        def put(typing: Any, place: Any, results: Any) -> Any:
            given = results
            while isinstance(given, numba.types.UniTuple):
                given = given.dtype

            def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
                address = b.extract_value(args[0], 0)
                stored = [
                    elements.encode(context, b, dtype, value, given)
                    for value in _unpaired(b, args[1], self.lanes)
                ]
                if not self._whole(0):
                    b.store(stored[0], _pointer(b, address, stored[0].type))
                    return context.get_dummy_value()
                words = _pack(b, stored, dtype)
                for number, pointer in enumerate(self._vectors(b, address, dtype)):
                    quad = ir.Constant(_QUAD, ir.Undefined)
                    for i in range(4):
                        quad = b.insert_element(quad, words[4 * number + i], I32(i))
                    b.store(quad, pointer, align=VECTOR_BYTES)
                return context.get_dummy_value()

            return numba.void(self.place_type, results), emit

        return put
