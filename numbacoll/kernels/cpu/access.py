"""Intrinsics that load a formula's operands and store its result, specialised on how each moves."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ...jit.structs import layout_of
from ...numerics import elements
from ...numerics.dtypes import DType, is_bfloat16
from ...numerics.elements import F32, I32, I64
from ...numerics.formulas import Formula
from .frames import CONSTANT, CONTIGUOUS, ECHOED, KernelOperand

WORD = numba.int64
_TARGET = numba.types.UniTuple(WORD, 2)  # the head of a row: the output's pointer and step


def _inputs_scope(builder: ir.IRBuilder) -> Any:
    """Loads are in this scope and stores are not, so the loop vectorises with no overlap test.

    That holds in place too: an element's store depends on its own loads, and on no others.
    """
    module = builder.module
    domain = module.add_metadata([ir.MetaDataString(module, "numbacoll")])
    return module.add_metadata([module.add_metadata([ir.MetaDataString(module, "inputs"), domain])])


class Access:
    """The intrinsics of one kernel. A row is a tuple of each operand's pointer and step."""

    def __init__(self, formula: Formula, modes: str) -> None:
        self.formula, self.modes, self.echoes = formula, modes.replace(ECHOED, CONTIGUOUS), ECHOED in modes
        self.stored = (formula.output, *formula.inputs)
        self.row_type = numba.types.UniTuple(WORD, 2 * len(modes))
        self.values_type = numba.types.Tuple(list(map(elements.value_type, formula.values)))

    def _place(self, b: ir.IRBuilder, row: Any, k: int, i: Any, kind: ir.Type) -> Any:
        start, step = b.extract_value(row, 2 * k), b.extract_value(row, 2 * k + 1)
        if self.modes[k] == CONSTANT:
            return b.inttoptr(start, kind.as_pointer())
        if self.modes[k] == CONTIGUOUS:
            return b.gep(b.inttoptr(start, kind.as_pointer()), [i], inbounds=True)
        return b.inttoptr(b.add(start, b.mul(i, step)), kind.as_pointer())

    def _load(self, b: ir.IRBuilder, row: Any, k: int, i: Any, kind: ir.Type) -> Any:
        loaded = b.load(self._place(b, row, k, i, kind), align=1)
        loaded.set_metadata("alias.scope", _inputs_scope(b))
        return loaded

    def _store(self, b: ir.IRBuilder, row: Any, i: Any, value: Any) -> None:
        targets = [row]
        if self.echoes:
            targets.append(b.insert_value(row, b.add(b.extract_value(row, 0), b.extract_value(row, 1)), 0))
        for target in targets:
            stored = b.store(value, self._place(b, target, 0, i, value.type), align=1)
            stored.set_metadata("noalias", _inputs_scope(b))

    def _value(self, context: Any, b: ir.IRBuilder, row: Any, k: int, i: Any) -> Any:
        dtype: DType | None = self.stored[k]
        if dtype is None:
            return b.add(b.extract_value(row, 2 * k), b.mul(i, b.extract_value(row, 2 * k + 1)))
        stored = self._load(b, row, k, i, elements.stored_type(dtype))
        return elements.decode(context, b, dtype, stored, self.values_type[k - 1])

    def row(self) -> Any:
        @intrinsic
        def row(typing: Any, frame: Any, number: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
                words = []
                for k in range(len(self.modes)):
                    start, step, row_step = (
                        b.load(
                            b.inttoptr(
                                b.add(args[0], I64(k * KernelOperand.BYTES + offset)), I64.as_pointer()
                            )
                        )
                        for offset, _ in layout_of(KernelOperand).fields.values()
                    )
                    words += [b.add(start, b.mul(args[1], row_step)), step]
                return cgutils.pack_array(b, words)

            return self.row_type(WORD, WORD), emit

        return row

    def fetch(self) -> Any:
        @intrinsic
        def fetch(typing: Any, row: Any, i: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
                values = [self._value(context, b, args[0], k, args[1]) for k in range(1, len(self.modes))]
                return context.make_tuple(b, self.values_type, values)

            return self.values_type(self.row_type, WORD), emit

        return fetch

    def put(self) -> Any:
        @intrinsic
        def put(typing: Any, row: Any, i: Any, value: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
                self._store(
                    b, args[0], args[1], elements.encode(context, b, self.formula.output, args[2], value)
                )

            return numba.void(_TARGET, WORD, value), emit

        return put

    # bfloat16 goes two elements to a 32-bit word, where masks and shifts replace every shuffle.

    @property
    def pairs(self) -> bool:
        moving = [(dtype, mode) for dtype, mode in zip(self.stored, self.modes) if mode != CONSTANT]
        return self.modes[0] == CONTIGUOUS and all(m == CONTIGUOUS and is_bfloat16(d) for d, m in moving)

    def fetch_pair(self) -> Any:
        both = numba.types.UniTuple(self.values_type, 2)

        @intrinsic
        def fetch_pair(typing: Any, row: Any, i: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
                operands = []
                for k, wanted in enumerate(self.values_type, 1):
                    if self.modes[k] == CONSTANT:
                        operands.append([self._value(context, b, args[0], k, args[1])] * 2)
                    else:
                        word = self._load(b, args[0], k, args[1], I32)
                        halves = b.shl(word, I32(16)), b.and_(word, I32(0xFFFF0000))
                        operands.append(
                            [context.cast(b, b.bitcast(h, F32), numba.float32, wanted) for h in halves]
                        )
                return context.make_tuple(
                    b, both, [context.make_tuple(b, both.dtype, v) for v in zip(*operands)]
                )

            return both(self.row_type, WORD), emit

        return fetch_pair

    def put_pair(self) -> Any:
        # The NaN of a built-in op on bfloat16 values has no low bits, so rounding leaves it alone.
        is_plain = self.formula.function in ("add", "multiply", "mean") and not self.formula.fold
        tidy = is_plain and all(map(is_bfloat16, self.stored[1:3]))

        def rounded(context: Any, b: Any, value: Any, given: Any) -> Any:
            single = elements.to_single(context, b, value, given)
            return (
                elements.round_away_bits(b, b.bitcast(single, I32), 16)
                if tidy
                else elements.bfloat16_bits(b, single)
            )

        @intrinsic
        def put_pair(typing: Any, row: Any, i: Any, first: Any, second: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
                low, high = (rounded(context, b, value, first) for value in args[2:])
                self._store(b, args[0], args[1], b.or_(b.lshr(low, I32(16)), b.and_(high, I32(0xFFFF0000))))

            return numba.void(_TARGET, WORD, first, first), emit

        return put_pair
