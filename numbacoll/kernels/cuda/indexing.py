"""`ElementGroup`: the LLVM code that finds a thread's elements in every operand, as `plans` lays them out."""

import functools

from llvmlite import ir

from ...numerics.elements import I32, I64
from .plans import (
    EDGES,
    FLAT,
    GATHERED,
    HEAD,
    NUMBER,
    ROWS,
    SPREAD,
    STRIDED,
    TILE,
    UNIFORM,
    VECTOR,
    WARP,
    Variant,
)

_TRUE = ir.Constant(ir.IntType(1), 1)


class ElementGroup:
    """The elements of one turn; or, with fewer `lanes` than the variant's, one edge element.

    `exist` says which lanes are within the job. The others get the first element's addresses, so that they
    can be loaded without a branch.
    """

    def __init__(
        self, b: ir.IRBuilder, variant: Variant, lanes: int, words: ir.Value, number: ir.Value
    ) -> None:
        self._b, self._index = b, I64 if variant.wide else I32
        self.variant, self.lanes, self.words = variant, lanes, words
        index, number = self._index, b.trunc(number, self._index)
        if variant.order == SPREAD:
            warp = b.mul(b.and_(number, index(-WARP)), index(lanes))
            first = b.add(warp, b.and_(number, index(WARP - 1)))
            numbers = [b.add(first, index(WARP * lane)) for lane in range(lanes)]
        elif variant.order == FLAT and lanes == variant.lanes:
            first = b.add(b.mul(number, index(lanes)), self._word(HEAD))
            numbers = [b.add(first, index(lane)) for lane in range(lanes)]
        else:
            numbers = [number]
        self._first = numbers[0]
        self._coordinates, self.exist = zip(*map(self._located, numbers))

    def _word(self, at: int) -> ir.Value:
        return self._b.trunc(self._b.extract_value(self.words, at), self._index)

    def _divide(self, value: ir.Value, at: int) -> tuple[ir.Value, ir.Value]:
        """Give the quotient and the remainder by the length whose three words begin there."""
        b, bits = self._b, self._index.width
        double = ir.IntType(2 * bits)
        high = b.lshr(b.mul(b.zext(value, double), b.zext(self._word(at + 1), double)), double(bits))
        quotient = b.lshr(b.add(b.trunc(high, self._index), value), self._word(at + 2))
        return quotient, b.sub(value, b.mul(quotient, self._word(at)))

    def _located(self, rest: ir.Value) -> tuple[list[ir.Value], ir.Value]:
        """Give a number's coordinates, innermost first, and whether it stands for an element."""
        b, variant, coordinates, in_tile = self._b, self.variant, [], []
        exists = b.icmp_unsigned("<", rest, self._word(EDGES)) if variant.order == SPREAD else _TRUE
        for axis in range(2 * variant.tiled):
            bits = self._word(TILE + axis)
            in_tile.append(b.sub(rest, b.shl(b.lshr(rest, bits), bits)))
            rest = b.lshr(rest, bits)
        for at in range(variant.divisors, variant.operand(0), 3):
            rest, coordinate = self._divide(rest, at)
            coordinates.append(coordinate)
        coordinates.append(rest)
        for axis, within in enumerate(in_tile):
            coordinates[axis] = b.add(b.shl(coordinates[axis], self._word(TILE + axis)), within)
            exists = b.and_(exists, b.icmp_unsigned("<", coordinates[axis], self._word(TILE + 2 + axis)))
        if variant.order == ROWS:
            coordinates[0] = b.mul(coordinates[0], self._index(self.lanes))
        return [b.select(exists, coordinate, self._index(0)) for coordinate in coordinates], exists

    def mode(self, k: int) -> str:
        mode = self.variant.modes[k]
        return STRIDED if mode == VECTOR and self.lanes < self.variant.lanes else mode

    def _address(self, k: int, coordinates: list[ir.Value]) -> ir.Value:
        b, at = self._b, self.variant.operand(k)
        terms = [b.mul(coordinate, self._word(at + 1 + axis)) for axis, coordinate in enumerate(coordinates)]
        return b.add(b.extract_value(self.words, at), b.sext(functools.reduce(b.add, terms), I64))

    def addresses(self, k: int) -> list[ir.Value]:
        """Give an operand's address in each lane; or just the first, if it is a vector or does not move."""
        b, mode = self._b, self.mode(k)
        if mode == GATHERED:
            return [self._address(k, coordinates) for coordinates in self._coordinates]
        if mode in (NUMBER, UNIFORM):
            return [b.extract_value(self.words, self.variant.operand(k))]
        first = self._address(k, [self._first] if self.variant.order == FLAT else self._coordinates[0])
        stride = b.extract_value(self.words, self.variant.operand(k) + 1)
        return [
            b.add(first, b.mul(stride, I64(lane))) for lane in range(self.lanes if mode == STRIDED else 1)
        ]
