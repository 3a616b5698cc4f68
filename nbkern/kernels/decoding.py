"""From codes to weights: one at a time in float32, and in pairs of 16 bits for the tensor cores."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from nbkern.plan.packing import FIRST_TWO, Format, Packing
from nbkern.tile import bfloat16, convert, float16, float32, maximum, select, uint8, uint32
from nbkern.tile.experimental import DType, Scalar, Value, bind, elements, reinterpret

_math = bind("math")

_BOTH = 0x10001  # times a half, gives it in both of a word's
_EXPONENT_BITS = {float16: 5, bfloat16: 8, float32: 8}

Reader = Callable[[Scalar, Scalar], Scalar]  # of a matrix, by row and column
Pairs = Callable[[Scalar, int], Scalar]  # from a word, to the pair that lies so many bits up in its halves


class Scaling(NamedTuple):
    """Of one row and span, in float32."""

    scale: Scalar
    zero: Scalar

    @classmethod
    def read(cls, packing: Packing, entry: Callable[[int], Scalar]) -> Scaling:
        scale = power_of_two(entry(0)) if packing.scale_dtype == uint8 else entry(0)
        return cls(scale, entry(1) if packing.has_zeros else packing.format.middle)


def power_of_two(biased_exponent: Scalar) -> Scalar:
    """The least is subnormal."""
    return reinterpret(maximum(convert(biased_exponent, uint32) << 23, 1 << 22), float32)


def code_at(packing: Packing, words: Reader, entries: Reader, row: Scalar, place: Scalar) -> Scalar:
    """Of a sparse weight, the bits of its value."""
    if not packing.kept:
        word, shift = packing.code_place(place)
        return words(row, word) >> convert(shift, uint32) & (1 << packing.format.bits) - 1
    metadata = convert(entries(*packing.scale_place(row, place // packing.span)), uint32) ^ FIRST_TWO
    first, second = (metadata >> convert(place % packing.span // 4 * 4 + it, uint32) & 3 for it in (0, 2))
    own, count = convert(place % 4, uint32), uint32.bits // packing.kept.bits
    index = place // 4 * 2 + select(own == second, 1, 0)
    bits = (
        words(row, index // count) >> convert(index % count * packing.kept.bits, uint32) & (1 << packing.kept.bits) - 1
    )
    return select((own == first) | (own == second), bits, 0)


def weight_at(packing: Packing, words: Reader, entries: Reader, row: Scalar, place: Scalar) -> Scalar:
    code = code_at(packing, words, entries, row, place)
    if packing.kept:
        return convert(elements.unpack((code,), packing.kept, 1)[0], float32)
    line, along = packing.scale_place(row, place // packing.span)
    return _weight_of(packing.format, code, Scaling.read(packing, lambda entry: entries(line, along + entry)))


def _weight_of(format: Format, code: Scalar, scaling: Scaling) -> Scalar:
    if format.exponent_bits:
        return reinterpret(_widened(format, code, float32, 1), float32) * _rebiasing(format, float32) * scaling.scale
    return (convert(code, float32) - scaling.zero) * scaling.scale


def pairs_of(packing: Packing, scaling: Scaling, dtype: DType) -> Pairs:
    """The codes' values are exact in `dtype`, so only the product with the scale is rounded."""
    unit = _least_unit(packing.format, dtype)
    values = values_of(packing.format, scaling.zero, dtype, unit)
    scaled = _scaled(scaling.scale * unit, packing.scale_dtype, dtype)
    return lambda word, shift: scaled(values(word, shift))


def _least_unit(format: Format, dtype: DType) -> int:
    """Of `values_of`. In bfloat16 no factor is large enough to make whole numbers of subnormal ones."""
    return 1 if format.exponent_bits or dtype == float16 else 1 << format.bits - 2


def values_of(format: Format, zero: Scalar, dtype: DType, unit: int) -> Pairs:
    """The codes less their zero point, over a power of two, exactly."""
    if format.exponent_bits:
        factor = _twice(_rebiasing(format, dtype) / unit, dtype)
        return lambda word, shift: _times(_widened(format, word >> shift, dtype, _BOTH), factor, dtype)

    def values(word: Scalar, shift: int) -> Scalar:
        """A code stays where it is in its byte, and joins the mantissa of the power of two whose last place is 1.

        bfloat16's has no room for a byte's top bit. But with no power, its low byte counts in steps of 2 ** -133.
        """
        place, room = 1 << shift % 8, dtype.bits - 1 - _EXPONENT_BITS[dtype]
        mask = place * ((1 << format.bits) - 1)
        power, step = (1 << room, place) if mask >> room == 0 else (0, place * 2.0**-133)
        bits = word >> shift // 8 * 8 & _BOTH * mask
        if power:  # from a register, since the instruction has room for one constant
            bits |= _twice(convert(power, float32), dtype)
        factor, bias = 1 / (step * unit), (-power / place - zero) * (1 / unit)
        return _math.multiply_add_pairs(bits, _twice(factor, dtype), _twice(bias, dtype), type=dtype)

    return values


def _widened(format: Format, word: Scalar, dtype: DType, copies: int) -> Scalar:
    """With each field in the wider type's place. That keeps a subnormal one so, and leaves the exponent's bias."""
    sign, to_sign = 1 << format.bits - 1, dtype.bits - format.bits
    to_mantissa = to_sign - _EXPONENT_BITS[dtype] + format.exponent_bits
    return word << to_sign & copies * sign << to_sign | word << to_mantissa & copies * (sign - 1) << to_mantissa


def _rebiasing(format: Format, dtype: DType) -> float:
    return 2.0 ** (2 ** (_EXPONENT_BITS[dtype] - 1) - 2 ** (format.exponent_bits - 1))


def _scaled(scale: Scalar, given: DType, dtype: DType) -> Callable[[Scalar], Scalar]:
    if dtype == float16 and given != float16:  # which may lack the scale's range
        return lambda pair: elements.pack(tuple(it * scale for it in elements.unpack((pair,), dtype, 2)), dtype)[0]
    high = _twice(scale, dtype)
    if given in (dtype, uint8):
        return lambda pair: _times(pair, high, dtype)
    low = _twice(scale - elements.unpack((high,), dtype, 1)[0], dtype)  # the bits that bfloat16 drops
    return lambda pair: _math.multiply_add_pairs(pair, high, _times(pair, low, dtype), type=dtype)


def _twice(value: Scalar, dtype: DType) -> Scalar:
    if not isinstance(value, Value):  # ptxas would convert it in every turn of a loop
        half = struct.pack("<e", value) if dtype == float16 else struct.pack("<f", value)[2:]
        return convert(_BOTH * int.from_bytes(half, "little"), uint32)
    return convert(elements.pack((convert(value, float32),) * 2, dtype)[0], uint32)


def _times(x: Scalar, y: Scalar, dtype: DType) -> Scalar:
    return _math.multiply_add_pairs(x, y, convert(_BOTH * 0x8000, uint32), type=dtype)  # adds -0
