"""An instruction's operands, with their names looked up."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True)
class Register:
    index: int
    bits: int
    negated: bool = False


@dataclass(frozen=True)
class Literal:
    value: int | float
    encoded: bytes = b""  # of 0f and 0d literals, which give a value's very bits

    def as_array(self, dtype: np.dtype) -> np.ndarray:
        if len(self.encoded) == dtype.itemsize:
            return np.frombuffer(self.encoded, dtype)
        if dtype.kind in "fb":
            return np.array([self.value], dtype)
        if isinstance(self.value, float):
            return np.array([self.value], f"f{dtype.itemsize}").view(dtype)
        return np.array([self.value % 2**64], np.uint64).astype(dtype)


@dataclass
class Symbol:
    space: str
    address: int


@dataclass(frozen=True)
class Special:
    name: str


@dataclass(eq=False)
class Label:
    pc: int = -1
    table: list[Label] = field(default_factory=list)  # of .branchtargets


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, `[map, {coordinates}]`, or a symbol plus an offset."""

    base: Operand
    offset: int = 0
    coordinates: tuple[Operand, ...] = ()


# A tuple is `{a, b}`, `(a, b)` or `a|b`. None is the sink, `_`.
Operand = Register | Literal | Symbol | Special | Label | Address | tuple["Operand", ...] | None

_PARTS = re.compile(r"\[[^\[\]]*\]|\{[^{}]*\}|\([^()]*\)|[^,]+")


def parse_operands(text: str, look_up: Callable[[str], Operand]) -> list[Operand]:
    return [_operand(part, look_up) for part in _PARTS.findall(text.replace(" ", ""))]


def parse_literal(text: str) -> Literal:
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        encoded = bytes.fromhex(text[2:])[::-1]
        if len(encoded) != (4 if prefix == "0f" else 8):
            raise ValueError(f"{text} has the wrong number of digits")
        return Literal(struct.unpack("<f" if prefix == "0f" else "<d", encoded)[0], encoded)
    if "." in text:
        return Literal(float(text))
    digits = text.rstrip("U")
    return Literal(int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0))


def _operand(text: str, look_up: Callable[[str], Operand]) -> Operand:
    if not text:
        raise ValueError("an operand is missing")
    first = text[0]
    if first in "{(":
        return tuple(_operand(part, look_up) for part in text[1:-1].split(",") if part)
    if first == "[":
        place, _, coordinates = text[1:-1].partition(",")
        base, _, offset = place.partition("+")
        inside = tuple(parse_operands(coordinates.strip("{}"), look_up))
        return Address(_operand(base, look_up), int(offset or "0", 0), inside)
    if first.isdigit() or first == "-":
        return parse_literal(text)
    if "|" in text:
        return tuple(_operand(part, look_up) for part in text.split("|"))
    if "+" in text:
        return _operand(f"[{text}]", look_up)
    if first == "!":
        register = look_up(text[1:])
        if not isinstance(register, Register):
            raise ValueError(f"{text[1:]} is not a predicate")
        return replace(register, negated=True)
    return None if text == "_" else look_up(text)
