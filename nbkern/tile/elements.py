"""Elements of any dtype between their bits in memory and a register. The narrower floats are float32 in registers."""

from __future__ import annotations

import operator
from collections.abc import Callable

from nbkern.compiler import Scalar, Value, bind, capability, convert, reinterpret, select
from nbkern.plan import dtypes
from nbkern.plan.block import WARP
from nbkern.plan.dtypes import DType, bfloat16, bool_, float16, float32, float64, uint16, uint32, uint64
from nbkern.tile import fp8

_convert, _math, _memory, _thread = map(bind, ("convert", "math", "memory", "thread"))

MAX_ACCESS = 16  # bytes
Words = tuple[Value, ...]


def register_dtype(dtype: DType) -> DType:
    return float32 if dtype.kind == "float" and dtype.bits < 32 else dtype


def decode(bits: Value, dtype: DType) -> Value:
    if dtype.is_fp8:
        return fp8.widen_pair(convert(bits, uint16), dtype)[0]
    if dtype == float16:
        return _convert.widen_half(bits)
    if dtype == bfloat16:
        return reinterpret(convert(bits, uint32) << 16, float32)
    return bits != 0 if dtype == bool_ else reinterpret(bits, dtype)


def encode(value: Scalar, dtype: DType) -> Value:
    """The bits of a value converted to `dtype`, as NumPy's `astype` would, except that FP8 saturates."""
    if dtype.is_fp8:
        return convert(fp8.narrow_pair(value, convert(0.0, float32), dtype), dtypes.uint8)
    if dtype == float16:
        source = float64 if value.dtype.bits == 64 else float32  # so that it is rounded once
        return _convert.narrow(convert(value, source), type=dtype, source=source)
    if dtype == bfloat16:
        value = convert(value, float32)
        if capability() >= (8, 0):
            return _convert.narrow(value, type=dtype, source=float32)
        bits = reinterpret(value, uint32)
        return convert(select(value == value, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FFF), uint16)
    value = convert(value, dtype)
    return convert(value, dtype.unsigned) if dtype == bool_ else reinterpret(value, dtype.unsigned)


def pack(values: tuple[Scalar, ...], dtype: DType) -> Words:
    values = tuple(value if isinstance(value, Value) else convert(value, register_dtype(dtype)) for value in values)
    if dtype in (float16, bfloat16) and len(values) > 1 and values[0].dtype == float32 and capability() >= (8, 0):
        return tuple(_convert.pack_pair(*values[i : i + 2], type=dtype) for i in range(0, len(values), 2))
    if dtype.is_fp8 and len(values) % 2 == 0:
        return pack(tuple(fp8.narrow_pair(values[i], values[i + 1], dtype) for i in range(0, len(values), 2)), uint16)
    bits = [encode(value, dtype) for value in values]
    if dtype.bits == 64:
        return tuple(convert(half, uint32) for whole in bits for half in (whole, whole >> 32))
    per_word = 4 // dtype.itemsize
    shifted = [convert(item, uint32) << index % per_word * dtype.bits for index, item in enumerate(bits)]
    return tuple(sum(shifted[i + 1 : i + per_word], shifted[i]) for i in range(0, len(bits), per_word))


def unpack(words: Words, dtype: DType, count: int) -> tuple[Value, ...]:
    if dtype.is_fp8 and count % 2 == 0:
        return sum((fp8.widen_pair(pair, dtype) for pair in unpack(words, uint16, count // 2)), ())
    if dtype.bits == 64:
        bits = [convert(words[2 * i + 1], uint64) << 32 | words[2 * i] for i in range(count)]
    else:
        places = (divmod(index * dtype.bits, 32) for index in range(count))
        bits = [convert(words[word] >> shift, dtype.unsigned) for word, shift in places]
    return tuple(decode(item, dtype) for item in bits)


def load(address: Scalar, dtype: DType, count: int = 1, active: Scalar = True) -> tuple[Value, ...]:
    """Neighbouring elements, aligned to their total size or to 16 bytes. Zeros where not `active`."""
    return unpack(load_words(address, count * dtype.itemsize, active), dtype, count)


def load_words(address: Scalar, size: int, active: Scalar) -> Words:
    """The same, still packed. Nothing waits for them until they are unpacked."""
    if size <= 4:
        return (_memory.load_global(address, active, type=f"u{8 * size}"),)
    access = _memory.load_global_2 if size == 8 else _memory.load_global_4
    return sum((access(address + at, active) for at in range(0, size, MAX_ACCESS)), ())


def store(address: Scalar, dtype: DType, values: tuple[Scalar, ...], active: Scalar = True) -> None:
    store_words(address, len(values) * dtype.itemsize, pack(values, dtype), active)


def store_words(address: Scalar, size: int, words: Words, active: Scalar) -> None:
    if size <= 4:
        _memory.store_global(address, words[0], active, type=f"u{8 * size}")
        return
    for at in range(0, size, MAX_ACCESS):
        part = words[at // 4 :][: MAX_ACCESS // 4]
        _memory.store_global_vector(address + at, part, active, count=len(part))


def add_atomically(address: Scalar, values: tuple[Value, ...], active: Scalar) -> None:
    """To one float32 or float64, or on Hopper and later to two or four neighbouring float32."""
    if len(values) == 1:
        _memory.add_to_global(address, values[0], active, type=values[0].dtype)
    else:
        _memory.add_to_global_vector(address, values, active, count=len(values))


def raise_atomically(address: Scalar, value: Value, active: Scalar) -> None:
    """An int32, to at least `value`."""
    _memory.raise_global(address, value, active)


def load_bytewise(address: Scalar, dtype: DType, swapped: bool, active: Scalar) -> Value:
    """An element at any address, in either byte order."""
    parts = [load(address + at, dtypes.uint8, 1, active)[0] for at in _byte_order(dtype, swapped)]
    shifted = [convert(part, dtype.unsigned) << 8 * index for index, part in enumerate(parts)]
    return decode(sum(shifted[1:], shifted[0]), dtype)


def store_bytewise(address: Scalar, dtype: DType, swapped: bool, value: Scalar, active: Scalar) -> None:
    bits = encode(value, dtype)
    for index, at in enumerate(_byte_order(dtype, swapped)):
        store(address + at, dtypes.uint8, (bits >> 8 * index,), active)


def _byte_order(dtype: DType, swapped: bool) -> range:
    return range(dtype.itemsize)[:: -1 if swapped else 1]


def exchange(value: Value, mask: Scalar) -> Value:
    """The value of the lane whose number differs from this one's by the bits of `mask`."""
    words = tuple(_thread.exchange(word, mask) for word in pack((value,), value.dtype))
    return unpack(words, value.dtype, 1)[0]


def from_lane(value: Value, lane: Scalar, group: int = WARP) -> Value:
    """The value of one of the `group` neighbouring lanes that this one is among, counted from the first of them."""
    words = tuple(_thread.from_lane(word, lane, span=(WARP - group) << 8 | 31) for word in pack((value,), value.dtype))
    return unpack(words, value.dtype, 1)[0]


def over_lanes(combine: Callable[[Value, Value], Value], value: Value, group: int = WARP, apart: int = 1) -> Value:
    """Over `group` lanes that are `apart` from each other. All get the same bits, if `combine` commutes."""
    for step in range(group.bit_length() - 1):
        value = combine(value, exchange(value, apart << step))
    return value


def sum_over_lanes(value: Value, group: int = WARP, apart: int = 1) -> Value:
    return over_lanes(operator.add, value, group, apart)


def extreme(which: str, x: Value, y: Value) -> Value:
    """The "min" or the "max", or NaN if either is."""
    if x.dtype == float32 and capability() >= (8, 0):
        return _math.extreme_or_nan(x, y, extreme=which)
    return select((y > x if which == "max" else y < x) | (y != y), y, x)


def round_down(value: Value) -> Value:
    """To int32, or the nearest that it holds. A NaN gives any."""
    return _convert.round_down(value, source=value.dtype)
