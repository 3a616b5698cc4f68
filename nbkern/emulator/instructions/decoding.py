"""What a decoder works with, and the table of decoders."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np

from nbkern.emulator.faults import UnsupportedPtx
from nbkern.emulator.instructions.specials import SPECIALS
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.spaces import RANK_SHIFT, WINDOWS
from nbkern.emulator.text.linker import Line
from nbkern.emulator.text.operands import Address, Literal, Operand, Register, Special, Symbol

if TYPE_CHECKING:
    from nbkern.emulator.program import Program

Step = Callable[[Crew], None]
Reader = Callable[[Crew], np.ndarray]
Writer = Callable[[Crew, np.ndarray], None]
Decoder = Callable[["Instruction"], Step]

INTEGER_TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
}
# Registers hold the types that NumPy lacks, and pairs, as unsigned integers.
FLOAT_TYPES = {
    name: np.dtype(code)
    for name, code in {
        "f16": "u2",
        "bf16": "u2",
        "f16x2": "u4",
        "bf16x2": "u4",
        "tf32": "u4",
        "f32": "f4",
        "f64": "f8",
    }.items()
}
FP8_PAIRS = dict.fromkeys(("e4m3x2", "e5m2x2"), np.dtype("u2"))  # which only cvt knows
TYPES: dict[str, np.dtype] = INTEGER_TYPES | FLOAT_TYPES | FP8_PAIRS | {"pred": np.dtype(bool)}
SCOPES = ("cta", "cluster", "gpu", "sys")
_SPACES = {
    **dict.fromkeys(("global", "const", "param", "param::entry", "param::func"), "global"),
    **{"shared": "shared", "shared::cta": "shared", "shared::cluster": "cluster", "local": "local"},
}
_LONGEST_NAME = 8  # in parts
_DECODERS: dict[str, list[tuple[Collection[str] | None, Decoder]]] = {}


def bits_of(type: str) -> str:
    """The untyped type of the same width."""
    return f"b{8 * TYPES[type].itemsize}"


def instruction(*names: str, types: Collection[str] | None = None) -> Callable[[Decoder], Decoder]:
    """Registers a decoder for opcodes that start with one of the names and, if given, end in one of the types."""

    def register(decoder: Decoder) -> Decoder:
        for name in names:
            _DECODERS.setdefault(name, []).append((types, decoder))
        return decoder

    return register


def decode(line: Line, program: Program) -> Step:
    parts = line.opcode.split(".")
    try:
        for length in range(min(len(parts), _LONGEST_NAME), 0, -1):
            name = ".".join(parts[:length])
            for types, decoder in _DECODERS.get(name, ()):
                if types is None or parts[-1] in types:
                    it = Instruction(name, parts[length:], line.operands, program)
                    step = decoder(it)
                    if it.modifiers:
                        raise ValueError(f"it does not model .{it.modifiers[0]} here")
                    return _guarded(step, it.reader(line.guard, "pred")) if line.guard else step
        reason = ""
    except IndexError:
        reason = ": an operand is missing"
    except (KeyError, OverflowError):
        reason = ": its types do not suit it or its operands"
    except ValueError as error:
        reason = f": {error}"
    raise UnsupportedPtx(
        f"The emulator does not know the instruction {line.opcode} (PTX line {line.statement.line}){reason}."
    )


def _guarded(step: Step, guard: Reader) -> Step:
    def guarded(crew: Crew) -> None:
        chosen = crew.where(guard(crew))
        if chosen == crew.running:
            step(crew)
        elif chosen:
            crew.activate(chosen)
            step(crew)
            crew.activate(crew.running)

    return guarded


def do_nothing(crew: Crew) -> None:
    """The step of a hint."""


class Instruction:
    """Methods raise ValueError for what they cannot decode."""

    def __init__(self, name: str, modifiers: list[str], operands: list[Operand], program: Program) -> None:
        self.name, self.modifiers, self.operands, self.program = name, modifiers, operands, program

    def option(self, *choices: str) -> str:
        """Takes the first modifier that is one of these, or gives ""."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def required(self, *choices: str) -> str:
        if chosen := self.option(*choices):
            return chosen
        raise ValueError(f"it needs one of .{', .'.join(choices)}")

    def flag(self, name: str) -> bool:
        return bool(self.option(name))

    def ignore(self, *names: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in names]

    def type(self) -> str:
        return self.required(*TYPES)

    def space(self) -> str:
        return _SPACES.get(self.option(*_SPACES), "generic")

    def constant(self, index: int) -> int:
        operand = self.operands[index]
        if not isinstance(operand, Literal):
            raise ValueError(f"operand {index + 1} must be a constant")
        return int(operand.value)

    def vector(self, index: int, length: int | None = None) -> tuple[Operand, ...]:
        operand = self.operands[index]
        elements = operand if isinstance(operand, tuple) else (operand,)
        if length not in (None, len(elements)):
            raise ValueError(f"operand {index + 1} must have {length} elements, not {len(elements)}")
        return elements

    def may_store_to_shared(self, nbytes: int) -> None:
        self.program.narrowest_shared_store = min(self.program.narrowest_shared_store, nbytes)

    def source(self, index: int, type: str) -> Reader:
        return self.reader(self.operands[index], type)

    def target(self, index: int, type: str) -> Writer:
        return self.writer(self.operands[index], type)

    def reader(self, operand: Operand, type: str) -> Reader:
        dtype = TYPES[type]
        if isinstance(operand, Register):
            return _register_reader(operand, dtype)
        if isinstance(operand, Literal):
            value = operand.as_array(dtype)
            return lambda crew: value
        if isinstance(operand, Special):
            if operand.name not in SPECIALS:
                raise ValueError(f"%{operand.name} is neither declared nor a special register that it models")
            special = SPECIALS[operand.name]
            return lambda crew: np.array(special(crew), ndmin=1).astype(dtype)
        if isinstance(operand, Symbol):
            ranks = range(self.program.cluster_size)
            by_rank = [
                np.array([operand.address + (rank << RANK_SHIFT) * (operand.space == "shared")], dtype)
                for rank in ranks
            ]
            return lambda crew: by_rank[crew.block.rank]
        if isinstance(operand, Address):
            base, offset = self.reader(operand.base, type), Literal(operand.offset).as_array(dtype)
            return (lambda crew: base(crew) + offset) if operand.offset else base
        raise ValueError("an operand is not a value")

    def writer(self, operand: Operand, type: str) -> Writer:
        """A register wider than the type is filled by extension."""
        if operand is None:
            return lambda crew, value: None
        dtype = TYPES[type]
        if (
            not isinstance(operand, Register)
            or (operand.bits == 1) != (type == "pred")
            or 1 < operand.bits < 8 * dtype.itemsize
        ):
            raise ValueError(f"its destination is not a register that holds .{type}")
        index = operand.index
        if operand.bits <= 8 * dtype.itemsize:
            return lambda crew, value: crew.write(index, value)
        kind = "i" if dtype.kind == "i" else "u"
        narrow, wide = np.dtype(f"{kind}{dtype.itemsize}"), np.dtype(f"{kind}{operand.bits // 8}")
        return lambda crew, value: crew.write(index, value.view(narrow).astype(wide))

    def address(self, index: int, space: str) -> Reader:
        """Reads an address as int64. Those in shared memory have 32 bits."""
        operand = self.operands[index]
        if not isinstance(operand, Address):
            raise ValueError(f"operand {index + 1} must be an address")
        if space in ("shared", "cluster") or (isinstance(operand.base, Register) and operand.base.bits == 32):
            narrow = self.reader(operand, "u32")
            return lambda crew: narrow(crew).astype(np.int64)
        if space == "generic" and isinstance(operand.base, Symbol):
            operand = Address(operand.base, operand.offset + WINDOWS.get(operand.base.space, 0))
        return self.reader(operand, "s64")

    def shared_address(self, index: int, space: str) -> Reader:
        """For an operand that must be in shared memory, even if its address is generic."""
        address = self.address(index, space)
        return (lambda crew: address(crew) - WINDOWS["shared"]) if space == "generic" else address

    def compute(self, function: Callable[..., np.ndarray], result: str, *sources: str) -> Step:
        """The step of `d = function(a, ...)`, given the operands' types."""
        if len(self.operands) != 1 + len(sources):
            raise ValueError(f"it takes {1 + len(sources)} operands")
        write = self.target(0, result)
        readers = [self.source(index, type) for index, type in enumerate(sources, 1)]
        if len(readers) == 2:
            first, second = readers
            return lambda crew: write(crew, function(first(crew), second(crew)))
        return lambda crew: write(crew, function(*[read(crew) for read in readers]))


def _register_reader(register: Register, dtype: np.dtype) -> Reader:
    index, bits = register.index, 1 if dtype.kind == "b" else 8 * dtype.itemsize
    if register.bits < bits or (bits == 1) != (register.bits == 1):
        raise ValueError(f"a {register.bits}-bit register cannot hold its {bits}-bit operand")
    if register.negated:
        return lambda crew: ~crew.registers[index].view(dtype)
    if register.bits > bits:
        wide, narrow = np.dtype(f"u{register.bits // 8}"), np.dtype(f"u{dtype.itemsize}")
        return lambda crew: crew.registers[index].view(wide).astype(narrow).view(dtype)

    def read(crew: Crew) -> np.ndarray:
        value = crew.registers[index]
        return value if value.dtype is dtype else value.view(dtype)  # type: ignore[return-value]

    return read
