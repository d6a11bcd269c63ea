"""The loops that encode and decode the blocks of a wire format."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from ...numerics.dtypes import DType
from ...numerics.elements import inlined


@intrinsic
def _pointer(typing: Any, address: Any, like: Any) -> Any:
    """Give an address as a pointer to elements of a number's type."""
    kind = numba.types.CPointer(like)
    return kind(address, like), lambda context, b, _, args: b.inttoptr(args[0], context.get_value_type(kind))


def kernels_for(bits: int, dtype: DType, block_length: int) -> dict[str, Callable[..., int]]:
    half = block_length // 2
    real, whole, size = dtype.type, np.dtype(f"i{dtype.itemsize}").type, dtype.itemsize
    block_bytes, highest, limits = size + block_length * bits // 8, (1 << bits - 1) - 1, np.finfo(dtype)
    zero, byte, magnitude = real(0), np.int8(0), whole(np.iinfo(whole).max)
    # Past the first, a rounded product could overflow; below the second, a scale has no inverse.
    huge, tiny, shrinking = real(limits.max / 2), real(limits.tiny), real(1 - 4 * limits.eps)

    @inlined
    def largest(values: int) -> Any:
        """Give the largest magnitude. Compared as integers, they vectorise, and a NaN wins."""
        words, top = _pointer(values, whole(0)), whole(0)
        for i in range(block_length):
            top = max(top, whole(words[i] & magnitude))
        return whole(top).view(real)

    @inlined
    def inverse_of(scale: Any) -> Any:
        return real(1) / scale if scale >= tiny else zero

    @inlined
    def rounded(values: Any, i: int, scale: Any, inverse: Any) -> Any:
        level = np.rint(values[i] * inverse)
        values[i] -= level * scale
        return np.int32(level)

    @inlined
    def rounded_with_care(values: Any, i: int, scale: Any, inverse: Any) -> Any:
        value = values[i]
        if np.isfinite(value):
            return rounded(values, i, scale, inverse)
        values[i] = zero
        return np.int32(highest if value > 0 else -highest if value < 0 else -highest - 1)

    def packer(code_of: Any) -> Any:
        def pack(block: int, values: Any, scale: Any) -> None:
            codes, inverse = _pointer(block + size, byte), inverse_of(scale)
            if bits == 8:
                for i in range(block_length):
                    codes[i] = code_of(values, i, scale, inverse)
            else:
                for i in range(half):
                    low, high = code_of(values, i, scale, inverse), code_of(values, i + half, scale, inverse)
                    codes[i] = low & 15 | high << 4

        return inlined(pack)

    pack, pack_with_care = packer(rounded), packer(rounded_with_care)

    def encode(target: int, source: int, length: int, residual: int) -> int:
        for start in range(0, length, block_length):
            block, own = target + start // block_length * block_bytes, residual + start * size
            values, added = _pointer(own, zero), _pointer(source + start * size, zero)
            for i in range(min(length - start, block_length)):
                values[i] += added[i]
            top = largest(own)
            if top < huge:
                scale = top / real(highest)
                _pointer(block, zero)[0] = scale
                pack(block, values, scale)
                continue
            top = zero
            for i in range(block_length):
                top = max(top, abs(values[i])) if np.isfinite(values[i]) else top
            scale = top / real(highest - 1) * shrinking
            _pointer(block, zero)[0] = -scale
            pack_with_care(block, values, scale)
        return 0

    @inlined
    def plain(code: Any, scale: Any) -> Any:
        return real(code) * scale

    @inlined
    def special(code: Any, scale: Any) -> Any:
        if -highest < code < highest:
            return real(code) * -scale
        return real(np.nan if code < -highest else np.inf if code > 0 else -np.inf)

    def unpacker(value_of: Any, adds: bool) -> Any:
        @inlined
        def put(values: Any, i: int, value: Any) -> None:
            values[i] = values[i] + value if adds else value

        def unpack(values: Any, codes: Any, count: int, scale: Any) -> None:
            if bits == 8:
                for i in range(count):
                    put(values, i, value_of(codes[i], scale))
            else:
                for i in range(min(count, half)):
                    put(values, i, value_of(np.int8(np.int8(codes[i] << 4) >> 4), scale))
                for i in range(count - half):
                    put(values, i + half, value_of(np.int8(codes[i] >> 4), scale))

        return inlined(unpack)

    def decoder(adds: bool) -> Any:
        unpack, unpack_special = unpacker(plain, adds), unpacker(special, adds)

        def decode_blocks(target: int, source: int, length: int, divisor: Any) -> int:
            for start in range(0, length, block_length):
                block, values = (
                    source + start // block_length * block_bytes,
                    _pointer(target + start * size, zero),
                )
                codes, scale = _pointer(block + size, byte), _pointer(block, zero)[0] / divisor
                if _pointer(block, whole(0))[0] < 0:
                    unpack_special(values, codes, min(length - start, block_length), scale)
                elif length - start >= block_length:
                    unpack(values, codes, block_length, scale)
                else:
                    unpack(values, codes, length - start, scale)
            return 0

        return inlined(decode_blocks)

    store, add = decoder(False), decoder(True)

    def decode(target: int, source: int, length: int, divisor: int) -> int:
        return store(target, source, length, real(divisor))

    def accumulate(target: int, source: int, length: int) -> int:
        return add(target, source, length, real(1))

    return {"encode": encode, "decode": decode, "accumulate": accumulate}
