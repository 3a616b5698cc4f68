"""FP8 to and from float32, in pairs of 16 bits with the first in the low byte. Before sm_89 it is done on the bits."""

from __future__ import annotations

from nbkern.compiler import Value, bind, capability, convert, minimum, reinterpret, select
from nbkern.plan.dtypes import LARGEST, DType, float8_e4m3fn, float8_e5m2, float16, float32, float64, uint16, uint32

_convert = bind("convert")
_MANTISSA_BITS = {float8_e4m3fn: 3, float8_e5m2: 2}
_BIAS = {float8_e4m3fn: 7, float8_e5m2: 15}
_NAN = 0x7F


def widen_pair(pair: Value, dtype: DType) -> tuple[Value, Value]:
    """Exactly."""
    if dtype == float8_e5m2:  # the high byte of a float16
        return _convert.widen_half(pair << 8), _convert.widen_half(pair & 0xFF00)
    if capability() < (8, 9):
        return _widen_e4m3(pair), _widen_e4m3(pair >> 8)
    halves = _convert.widen_fp8_pair(pair, type=dtype)
    return _convert.widen_half(convert(halves, uint16)), _convert.widen_half(convert(halves >> 16, uint16))


def widen_word(word: Value, dtype: DType, wide: DType) -> tuple[Value, ...]:
    """Four, exactly, as two words of float16 or bfloat16 (sm_80)."""
    pairs = convert(word, uint16), convert(word >> 16, uint16)
    if wide == float16 and capability() >= (8, 9):
        return tuple(_convert.widen_fp8_pair(pair, type=dtype) for pair in pairs)
    return tuple(_convert.pack_pair(*widen_pair(pair, dtype), type=wide) for pair in pairs)


def _widen_e4m3(bits: Value) -> Value:
    """Its fields, put in a float16's, make a number that is 256 times too small, even where it is subnormal."""
    half = select(bits & 0x7F == _NAN, 0x7FFF, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
    return _convert.widen_half(half) * 256.0


def narrow_pair(first: Value, second: Value, dtype: DType) -> Value:
    """To the nearest that is finite, ties to even. A NaN stays one."""
    first, second = _single(first), _single(second)
    if capability() >= (8, 9):
        return _convert.pack_fp8_pair(first, second, type=dtype)
    return convert(_narrow(first, dtype) | _narrow(second, dtype) << 8, uint16)


def _narrow(value: Value, dtype: DType) -> Value:
    dropped, bias = 23 - _MANTISSA_BITS[dtype], _BIAS[dtype]
    magnitude = minimum(abs(value), LARGEST[dtype])
    bits = reinterpret(magnitude, uint32)
    normal = bits - (127 - bias << 23) + (1 << dropped - 1) - 1 + (bits >> dropped & 1) >> dropped
    # The last place of this sum is worth the smallest subnormal, so the addition does the rounding.
    subnormal = reinterpret(magnitude + 2.0 ** (1 - bias + dropped), uint32) & 0xFF
    code = select(magnitude < 2.0 ** (1 - bias), subnormal, normal) | reinterpret(value, uint32) >> 24 & 0x80
    return select(value == value, code, _NAN)


def _single(value: Value) -> Value:
    """A float64 is cut off, and its last bit set if any was lost. Rounding that is as rounding the float64."""
    if value.dtype != float64:
        return convert(value, float32)
    nearest = convert(value, float32)
    back = convert(nearest, float64)
    bits = reinterpret(nearest, uint32) - convert(abs(back) > abs(value), uint32)
    return reinterpret(bits | convert(back != value, uint32), float32)
