"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from nbkern.emulator.instructions.decoding import INTEGER_TYPES, TYPES, Instruction, Reader, Step, instruction
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.text.linker import CARRY

Binary = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Towards zero. Division by zero is unspecified; it gives all ones, as on hardware."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, ~b, np.fmod(a, b))


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize < 8:
        wide = np.dtype(f"{a.dtype.kind}8")
        return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = a.view(np.uint64), b.view(np.uint64), 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)
    return (high - (a < 0) * y - (b < 0) * x).view(a.dtype)


_BINARY: dict[str, Binary] = {"min": np.minimum, "max": np.maximum, "div": _divide, "rem": _remainder}


@instruction(*_BINARY, types=INTEGER_TYPES)
def binary(it: Instruction) -> Step:
    type = it.type()
    return it.compute(_BINARY[it.name], type, type, type)


@instruction("abs", "neg", types=INTEGER_TYPES)
def unary(it: Instruction) -> Step:
    type = it.type()
    return it.compute(np.abs if it.name == "abs" else np.negative, type, type)


@instruction("sad", types=INTEGER_TYPES)
def sum_of_difference(it: Instruction) -> Step:
    type = it.type()
    return it.compute(lambda a, b, c: c + (np.maximum(a, b) - np.minimum(a, b)), type, type, type, type)


@instruction("add", "sub", "addc", "subc", types=INTEGER_TYPES)
def add(it: Instruction) -> Step:
    type, subtracts = it.type(), it.name.startswith("sub")
    function = np.subtract if subtracts else np.add
    if "cc" in it.modifiers or it.name.endswith("c"):
        return _with_carry(it, type, it.source(1, type), it.source(2, type), subtracts)
    if type == "s32" and it.flag("sat"):
        return it.compute(
            lambda a, b: function(a, b, dtype=np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32), type, type, type
        )
    return it.compute(function, type, type, type)


@instruction("mul", "mad", "madc", types=INTEGER_TYPES)
def multiply(it: Instruction) -> Step:
    part, type = it.required("lo", "hi", "wide"), it.type()
    result = f"{type[0]}{2 * int(type[1:])}" if part == "wide" else type
    if result not in TYPES:
        raise ValueError("there is no such wide product")
    wide = TYPES[result]
    products: dict[str, Binary] = {
        "lo": np.multiply,
        "hi": _high_product,
        "wide": lambda a, b: np.multiply(a, b, dtype=wide),
    }
    product = products[part]
    if it.name == "mul":
        return it.compute(product, result, type, type)
    if "cc" in it.modifiers or it.name == "madc":
        a, b = it.source(1, type), it.source(2, type)
        return _with_carry(it, type, lambda crew: product(a(crew), b(crew)), it.source(3, type), False)
    return it.compute(lambda a, b, c: product(a, b) + c, result, type, type, result)


@instruction("mul24.lo", "mad24.lo", types=("s32", "u32"))
def multiply_24_bits(it: Instruction) -> Step:
    type = it.type()
    if it.name == "mul24.lo":
        return it.compute(lambda a, b: (a << 8 >> 8) * (b << 8 >> 8), type, type, type)
    return it.compute(lambda a, b, c: (a << 8 >> 8) * (b << 8 >> 8) + c, type, type, type, type)


@instruction("dp4a", "dp2a.lo", "dp2a.hi", types=("s32", "u32"))
def dot_product(it: Instruction) -> Step:
    """Of four bytes with four bytes, or of two half-words with two of them."""
    a_type, b_type = it.type(), it.type()
    count, first = (4, 0) if it.name == "dp4a" else (2, 2 * (it.name == "dp2a.hi"))

    def part(word: np.ndarray, index: int, bits: int) -> np.ndarray:
        return (word << 32 - bits * (index + 1) >> 32 - bits).view(np.uint32)

    def evaluate(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return sum((part(a, i, 32 // count) * part(b, first + i, 8) for i in range(count)), c)

    return it.compute(evaluate, "u32", a_type, b_type, "u32")


def _with_carry(it: Instruction, type: str, first: Reader, second: Reader, subtracts: bool) -> Step:
    carries_in, carries_out = it.name.endswith("c"), it.flag("cc")
    unsigned, write, read_carry = TYPES[f"u{type[1:]}"], it.target(0, type), it.reader(CARRY, "u32")

    def step(crew: Crew) -> None:
        a, b = first(crew).view(unsigned), second(crew).view(unsigned)
        carry = (read_carry(crew) & carries_in).astype(unsigned)
        partial = a - b if subtracts else a + b
        total = partial - carry if subtracts else partial + carry
        write(crew, total)
        if carries_out:
            out = (a < b) | (partial < carry) if subtracts else (partial < a) | (total < partial)
            crew.write(CARRY.index, out.astype(np.uint32))

    return step
