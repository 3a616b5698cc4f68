"""From codes to weights: one at a time in float32, and in pairs of 16 bits for the tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nbkern.plan.packing import FIRST_TWO, Format, Packing
from nbkern.tile import bfloat16, convert, float16, float32, maximum, select, uint8, uint32
from nbkern.tile.experimental import DType, Scalar, bind, elements, reinterpret

_math = bind("math")

_BOTH = 0x10001  # times a half, gives it in both of a word's
_EXPONENT_BITS = {float16: 5, bfloat16: 8, float32: 8}

Reader = Callable[[Scalar, Scalar], Scalar]  # of a matrix, by row and column
Pairs = Callable[[Scalar], Scalar]  # from a word, to the pair in the low bits of its halves


class Scaling(NamedTuple):
    """Of one row and span, in float32."""

    scale: Scalar
    zero: Scalar

    @classmethod
    def read(cls, packing: Packing, entry: Callable[[int], Scalar]) -> Scaling:
        scale = power_of_two(entry(0)) if packing.scale_dtype == uint8 else entry(0)
        return cls(scale, entry(1) if packing.has_zeros else convert(packing.format.middle, float32))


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
    format = packing.format
    values = _floats(format, dtype) if format.exponent_bits else _integers(format, scaling.zero, dtype)
    scaled = _scaled(scaling.scale, packing.scale_dtype, dtype)
    return lambda word: scaled(values(word))


def _integers(format: Format, zero: Scalar, dtype: DType) -> Pairs:
    """A code becomes the mantissa of the power of two whose last place is 1."""
    room = dtype.bits - 1 - _EXPONENT_BITS[dtype]
    power, mask = _twice(1 << room, dtype), _BOTH * ((1 << min(format.bits, room)) - 1)
    if format.bits <= room:
        bias = _twice(-(1 << room) - zero, dtype)
        return lambda word: _add(word & mask | power, bias, dtype)
    # bfloat16 has no room for a byte's top bit. The power stands for it, and is taken off where it is clear.
    bias, minus_power = _twice(-zero, dtype), 0xC300 // 0x80
    return lambda word: _add(_add(word & mask | power, bias, dtype), (~word & _BOTH * 0x80) * minus_power, dtype)


def _floats(format: Format, dtype: DType) -> Pairs:
    factor = _twice(_rebiasing(format, dtype), dtype)
    return lambda word: _times(_widened(format, word, dtype, _BOTH), factor, dtype)


def _widened(format: Format, word: Scalar, dtype: DType, copies: int) -> Scalar:
    """With each field in the wider type's place. That keeps a subnormal one so, and leaves the exponent's bias."""
    sign, to_sign = 1 << format.bits - 1, dtype.bits - format.bits
    to_mantissa = to_sign - _EXPONENT_BITS[dtype] + format.exponent_bits
    return word << to_sign & copies * sign << to_sign | word << to_mantissa & copies * (sign - 1) << to_mantissa


def _rebiasing(format: Format, dtype: DType) -> float:
    return 2.0 ** (2 ** (_EXPONENT_BITS[dtype] - 1) - 2 ** (format.exponent_bits - 1))


def _scaled(scale: Scalar, given: DType, dtype: DType) -> Pairs:
    if dtype == float16 and given != float16:  # which may lack the scale's range
        return lambda pair: elements.pack(tuple(it * scale for it in elements.unpack((pair,), dtype, 2)), dtype)[0]
    high = _twice(scale, dtype)
    if given in (dtype, uint8):
        return lambda pair: _times(pair, high, dtype)
    low = _twice(scale - elements.unpack((high,), dtype, 1)[0], dtype)  # the bits that bfloat16 drops
    return lambda pair: _math.multiply_add_pairs(pair, high, _times(pair, low, dtype), type=dtype)


def _twice(value: Scalar, dtype: DType) -> Scalar:
    return convert(elements.pack((convert(value, float32),) * 2, dtype)[0], uint32)


def _add(x: Scalar, y: Scalar, dtype: DType) -> Scalar:
    return _math.multiply_add_pairs(x, _twice(1, dtype), y, type=dtype)


def _times(x: Scalar, y: Scalar, dtype: DType) -> Scalar:
    return _math.multiply_add_pairs(x, y, convert(_BOTH * 0x8000, uint32), type=dtype)  # adds -0
