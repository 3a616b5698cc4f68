"""ld and st."""

import numpy as np

from nbkern.emulator.instructions.decoding import SCOPES, TYPES, Instruction, Reader, Step, instruction
from nbkern.emulator.machine import transfers
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.text.operands import Address, Symbol

CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"),
    *("L1::no_allocate", "L2::cache_hint", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::evict_{name}" for level in ("L1", "L2") for name in ("normal", "unchanged", "first", "last")),
)


def vector_length(it: Instruction) -> int:
    return int(it.option("v2", "v4", "v8")[1:] or 1)


def rows_of(crew: Crew, readers: list[Reader], dtype: np.dtype) -> np.ndarray:
    """The active threads' values, a row for each thread."""
    return np.ascontiguousarray(columns_of(crew, readers, dtype).T)


def columns_of(crew: Crew, readers: list[Reader], dtype: np.dtype) -> np.ndarray:
    """The active threads' values, a column for each thread."""
    values = np.empty((len(readers), crew.width), dtype)
    for row, read in enumerate(readers):
        values[row] = read(crew)
    return values if crew.active.count == crew.width else values.take(crew.active.index, axis=1)


def _access(it: Instruction, index: int) -> tuple[str, str, Reader]:
    """The space, the memory order and the address."""
    it.ignore("weak", "mmio", *SCOPES, *CACHE_HINTS)
    space, operand = it.space(), it.operands[index]
    if (
        isinstance(operand, Address)
        and isinstance(operand.base, Symbol)
        and operand.base.space == "local"
        and space == "global"
    ):
        space = "local"  # a called function's parameter
    return space, it.option("volatile", "relaxed", "acquire", "release"), it.address(index, space)


@instruction("ld", "ldu")
def load(it: Instruction) -> Step:
    (space, order, address), count, type = _access(it, 1), vector_length(it), it.type()
    dtype, writers = TYPES[type], [it.writer(operand, type) for operand in it.vector(0, count)]
    can_be_uniform = space == "global" and not order

    def step(crew: Crew) -> None:
        addresses, active = address(crew), crew.active
        if not (can_be_uniform and len(addresses) == 1):
            addresses = active.take(addresses)
        rows = transfers.load(crew, space, addresses, active.index[: len(addresses)], count * dtype.itemsize, order)
        for write, values in zip(writers, active.spread(np.ascontiguousarray(rows.view(dtype).T)), strict=True):
            write(crew, values)
        if order:
            crew.polled(addresses.tobytes() + rows.tobytes())
        else:
            crew.last_loaded[crew.pc] = addresses[0]

    return step


@instruction("st")
def store(it: Instruction) -> Step:
    (space, order, address), count, type = _access(it, 0), vector_length(it), it.type()
    dtype, readers = TYPES[type], [it.reader(operand, type) for operand in it.vector(1, count)]
    if space not in ("global", "local"):
        it.may_store_to_shared(count * dtype.itemsize)

    def step(crew: Crew) -> None:
        rows = rows_of(crew, readers, dtype).view(np.uint8)
        transfers.store(crew, space, crew.active.take(address(crew)), crew.active.index, rows, order)

    return step
