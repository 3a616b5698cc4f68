"""Moves between registers, and between address spaces."""

import numpy as np

from nbkern.emulator.instructions.decoding import TYPES, Instruction, Step, instruction
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.spaces import RANK_SHIFT, WINDOWS
from nbkern.emulator.text.operands import Register


@instruction("mov")
def move(it: Instruction) -> Step:
    type = it.type()
    target, source = it.operands
    if isinstance(source, tuple):
        return _pack(it, type)
    if isinstance(target, tuple):
        return _unpack(it, type)
    write, read = it.target(0, type), it.source(1, type)
    if (
        isinstance(target, Register)
        and isinstance(source, Register)
        and target.bits == source.bits
        and not source.negated
    ):
        new, old = target.index, source.index
        return lambda crew: crew.rename(new, crew.registers[old])
    return lambda crew: write(crew, read(crew))


def _pack(it: Instruction, type: str) -> Step:
    parts, write = it.vector(1), it.target(0, type)
    whole, bits = np.dtype(f"u{TYPES[type].itemsize}"), 8 * TYPES[type].itemsize // len(parts)
    low, *others = (it.reader(part, f"b{bits}") for part in parts)

    def step(crew: Crew) -> None:
        value = low(crew).astype(whole)
        for place, read in enumerate(others, 1):
            value = value | read(crew).astype(whole) << place * bits
        write(crew, value)

    return step


def _unpack(it: Instruction, type: str) -> Step:
    parts, total = it.vector(0), 8 * TYPES[type].itemsize
    read, bits = it.source(1, f"b{total}"), total // len(parts)
    writers, dtype = [it.writer(part, f"b{bits}") for part in parts], TYPES[f"b{bits}"]

    def step(crew: Crew) -> None:
        value = read(crew)
        for place, write in enumerate(writers):
            write(crew, (value >> place * bits).astype(dtype))

    return step


def _window(space: str) -> int:
    """Parameters and constants have global addresses here, and global addresses are generic ones."""
    return WINDOWS.get("shared" if space == "cluster" else space, 0)


@instruction("cvta")
def convert_address(it: Instruction) -> Step:
    to_space, window, type = it.flag("to"), _window(it.space()), it.required("u64")
    shift = np.array([-window if to_space else window]).astype(np.uint64)
    return it.compute(lambda address: address + shift, type, type)


@instruction("isspacep")
def is_in_space(it: Instruction) -> Step:
    windows = [window >> 32 for window in WINDOWS.values()]
    window = _window(it.space()) >> 32
    return it.compute(
        lambda address: address >> 32 == window if window else ~np.isin(address >> 32, windows), "pred", "u64"
    )


@instruction("mapa")
def map_to_block(it: Instruction) -> Step:
    it.space()
    type = it.required("u32", "u64")
    dtype = TYPES[type]
    keep = ~dtype.type(2**32 - 2**RANK_SHIFT)
    return it.compute(lambda address, rank: address & keep | (rank << RANK_SHIFT).astype(dtype), type, type, "u32")


@instruction("createpolicy.fractional")
def create_cache_policy(it: Instruction) -> Step:
    it.ignore("b64", *(f"L2::evict_{name}" for name in ("first", "last", "normal", "unchanged")))
    write = it.target(0, "b64")
    return lambda crew: write(crew, np.zeros(1, np.uint64))
