"""Logic, shifts and bit fields."""

import numpy as np

from nbkern.emulator.instructions.decoding import TYPES, Instruction, Step, instruction

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def _bit_length(a: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(np.uint32)


def _low_ones(length: np.ndarray, dtype: np.dtype) -> np.ndarray:
    # NumPy, like PTX, shifts everything out when the count is the width or more.
    return ~(~dtype.type(0) << length.astype(dtype))


@instruction(*_LOGIC)
def logic(it: Instruction) -> Step:
    type = it.type()
    return it.compute(_LOGIC[it.name], type, type, type)


@instruction("not", "cnot")
def complement(it: Instruction) -> Step:
    type = it.type()
    return it.compute(np.invert if it.name == "not" else lambda a: (a == 0).astype(a.dtype), type, type)


@instruction("lop3.b32")
def three_input_logic(it: Instruction) -> Step:
    table = it.constant(4)

    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = a & b & c & 0
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return it.compute(look_up, *["b32"] * 5)


@instruction("shl", "shr")
def shift(it: Instruction) -> Step:
    type = it.type()
    function, dtype = np.left_shift if it.name == "shl" else np.right_shift, TYPES[type]
    if dtype == np.uint32:
        return it.compute(function, type, type, "u32")
    return it.compute(lambda a, count: function(a, np.minimum(count, 64).astype(dtype)), type, type, "u32")


@instruction("shf.l", "shf.r")
def funnel_shift(it: Instruction) -> Step:
    clamps, type, left = it.required("clamp", "wrap") == "clamp", it.required("b32"), it.name == "shf.l"

    def shifted(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        count = np.minimum(count, 32) if clamps else count & 31
        return ((high.astype(np.uint64) << 32 | low) >> (32 - count if left else count)).astype(np.uint32)

    return it.compute(shifted, type, type, type, "u32")


@instruction("popc")
def population_count(it: Instruction) -> Step:
    return it.compute(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", it.required("b32", "b64"))


@instruction("clz")
def count_leading_zeros(it: Instruction) -> Step:
    return it.compute(lambda a: 8 * a.itemsize - _bit_length(a), "u32", it.required("b32", "b64"))


@instruction("bfind")
def find_top_bit(it: Instruction) -> Step:
    as_shift = it.flag("shiftamt")

    def find(a: np.ndarray) -> np.ndarray:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length > 0, 8 * a.itemsize - length, length - 1) if as_shift else length - 1

    return it.compute(find, "u32", it.type())


@instruction("brev")
def reverse_bits(it: Instruction) -> Step:
    type = it.required("b32", "b64")
    return it.compute(lambda a: _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype), type, type)


@instruction("bfe")
def extract_field(it: Instruction) -> Step:
    type = it.type()
    dtype, unsigned = TYPES[type], TYPES[f"u{type[1:]}"]

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 255).astype(dtype), (length & 255).astype(dtype)
        mask = _low_ones(length, unsigned).view(dtype)
        field = a >> start & mask
        if dtype.kind == "u":
            return field
        return np.where((length > 0) & (a >> start + length - 1 & 1 == 1), field | ~mask, field)

    return it.compute(extract, type, type, "u32", "u32")


@instruction("bfi")
def insert_field(it: Instruction) -> Step:
    type = it.required("b32", "b64")

    def insert(field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        mask = _low_ones(length & 255, base.dtype) << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return it.compute(insert, type, type, type, "u32", "u32")


@instruction("bmsk")
def bit_mask(it: Instruction) -> Step:
    limit, type = 31 if it.required("clamp", "wrap") == "wrap" else 2**32 - 1, it.required("b32")
    return it.compute(
        lambda start, length: _low_ones(length & limit, length.dtype) << (start & limit), type, type, type
    )


@instruction("szext")
def extend(it: Instruction) -> Step:
    wraps, type = it.required("clamp", "wrap") == "wrap", it.required("s32", "u32")

    def extended(a: np.ndarray, length: np.ndarray) -> np.ndarray:
        unused = (32 - (length & 31 if wraps else np.minimum(length, 32))).astype(a.dtype)
        return a << unused >> unused

    return it.compute(extended, type, type, "u32")


@instruction("prmt.b32")
def permute_bytes(it: Instruction) -> Step:
    def permute(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
        pool, result = high.astype(np.uint64) << 32 | low, np.zeros(1, np.uint64)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = pool >> 8 * (selector & 7) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
        return result.astype(np.uint32)

    return it.compute(permute, *["b32"] * 4)
