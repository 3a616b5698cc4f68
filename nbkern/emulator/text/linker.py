"""Flattens a kernel: resolves every name, places every variable, and inlines every call."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from nbkern.emulator.faults import UnsupportedPtx
from nbkern.emulator.text.operands import (
    Label,
    Literal,
    Operand,
    Register,
    Special,
    Symbol,
    parse_literal,
    parse_operands,
)
from nbkern.emulator.text.syntax import Function, Scope, Source, Statement, Variable, type_bits
from nbkern.plan.arithmetic import round_up

SHARED_START = 1024  # as on hardware, which keeps the first kilobyte for itself
VARIABLES_ADDRESS = 0x7B00_0000_0000
PARAMETERS_ADDRESS = 0x7C00_0000_0000
CARRY = Register(0, 32)

_STATEMENT = re.compile(r"(?:@(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)")
_MOST_LINES = 2**18  # with every call inlined; the largest kernels have a tenth of that
_MOST_BYTES = {"local": 2**19, "param": 2**15, "global": 2**28}  # the first two as on hardware


@dataclass
class Line:
    """A statement whose names are resolved."""

    opcode: str
    operands: list[Operand]
    guard: Operand
    statement: Statement


class Linked:
    """The module's only entry, as one list of lines and labels."""

    def __init__(self, source: Source) -> None:
        entries = [function for function in source.functions.values() if function.is_entry]
        if len(entries) != 1:
            raise UnsupportedPtx(f"The emulator runs PTX with exactly one .entry, and this has {len(entries)}.")
        self.source, self.entry = source, entries[0]
        self.items: list[Line | Label] = []
        self.register_bits = [CARRY.bits]
        self.variables = bytearray()  # .global and .const
        self.local_bytes = self.parameter_bytes = self._lines = 0
        self.static_shared_end = SHARED_START
        self.dynamic_shared = Symbol("shared", 0)
        self._dynamic_alignment = 16
        self._placed: dict[int, Symbol] = {}
        self._callers: list[Function] = []
        self._module = self._declare(source.scope, None)
        names = _Names(self, self._module)
        for parameter in self.entry.parameters:
            offset = round_up(self.parameter_bytes, parameter.alignment)
            names.known[parameter.name] = Symbol("param", PARAMETERS_ADDRESS + offset)
            self.parameter_bytes = _end_of(parameter, offset, "param")
        self._flatten(self.entry.body, names, None, None)
        self.items.append(Line("exit", [], None, Statement("exit", 0, ())))
        self.dynamic_shared.address = round_up(self.static_shared_end, self._dynamic_alignment)

    def new_register(self, bits: int) -> Register:
        self.register_bits.append(bits)
        return Register(len(self.register_bits) - 1, bits)

    def place(self, variable: Variable) -> Operand:
        if variable.space == "reg":
            return self.new_register(type_bits(variable.type))
        if id(variable) not in self._placed:  # once, however often its function is inlined
            self._placed[id(variable)] = self._allocate(variable)
        return self._placed[id(variable)]

    def _allocate(self, variable: Variable) -> Symbol:
        if variable.space == "shared":
            if variable.count == 0:
                self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
                return self.dynamic_shared
            offset = round_up(self.static_shared_end, variable.alignment)
            self.static_shared_end = offset + variable.size
            return Symbol("shared", offset)
        if variable.space in ("local", "param"):  # a call's parameters live in local memory
            offset = round_up(self.local_bytes, variable.alignment)
            self.local_bytes = _end_of(variable, offset, "local")
            return Symbol("local", offset)
        offset = round_up(len(self.variables), variable.alignment)
        _end_of(variable, offset, "global")
        dtype = np.dtype(f"{'f' if variable.type[0] == 'f' else 'u'}{type_bits(variable.type) // 8}")
        content = b"".join(parse_literal(text).as_array(dtype).tobytes() for text in variable.initializer)
        self.variables += bytes(offset - len(self.variables)) + content.ljust(variable.size, b"\0")
        return Symbol("global", VARIABLES_ADDRESS + offset)

    def _declare(self, scope: Scope, parent: _Names | None) -> _Names:
        names = _Names(self, parent)
        for variable in scope.variables:
            names.declared[variable.name.split("<")[0] + "<" * ("<" in variable.name)] = variable
        for label in (item for item in scope.items if isinstance(item, str)):
            if label in names.known or not parent:
                raise UnsupportedPtx(f"The PTX has the label {label} twice, or outside a function.")
            names.known[label] = Label()
        return names

    def _flatten(self, scope: Scope, parent: _Names, return_to: Label | None, call: Statement | None) -> None:
        names = self._declare(scope, parent)
        self._lines += 1 + len(scope.items) + len(scope.variables)
        if self._lines > _MOST_LINES:
            raise UnsupportedPtx(f"With its calls inlined, the PTX has over {_MOST_LINES:,} lines.")
        for item in scope.items:
            if isinstance(item, Scope):
                self._flatten(item, names, return_to, call)
            elif isinstance(item, str):
                label = names.known[item]
                assert isinstance(label, Label)
                self.items.append(label)
            else:
                statement = Statement(item.text, item.line, call.positions + item.positions) if call else item
                try:
                    self._add(statement, names, return_to)
                except (ValueError, OverflowError) as error:
                    raise UnsupportedPtx(f"PTX line {item.line}, `{item.text[:120]}`: {error}.") from None

    def _add(self, statement: Statement, names: _Names, return_to: Label | None) -> None:
        match = _STATEMENT.fullmatch(statement.text)
        if not match:
            raise ValueError("this is not an instruction")
        guard = parse_operands(match[1], names.look_up)[0] if match[1] else None
        opcode, stem = match[2], match[2].split(".")[0]
        if stem == "call":
            return self._inline(match[3], guard, statement, names)
        operands = parse_operands(match[3], names.look_up)
        if opcode == ".branchtargets" and self.items and isinstance(self.items[-1], Label):
            self.items[-1].table = [label for label in operands if isinstance(label, Label)]
        elif stem == "ret":
            self.items.append(
                Line("bra", [return_to], guard, statement) if return_to else Line("exit", [], guard, statement)
            )
        else:
            self.items.append(Line(opcode, operands, guard, statement))

    def _inline(self, text: str, guard: Operand, statement: Statement, names: _Names) -> None:
        match = re.fullmatch(r"(?:\((.*?)\),)?([\w$%]+)(?:,\((.*?)\))?.*", text.replace(" ", ""))
        function = self.source.functions.get(match[2]) if match else None
        if not match or not function:
            raise ValueError("the emulator calls only functions that the module defines, by name")
        formals = function.results + function.parameters
        if any(caller is function for caller in self._callers) or any(formal.space != "param" for formal in formals):
            raise ValueError("the emulator calls no function that is recursive or has .reg parameters")
        actuals = parse_operands(f"{match[1] or ''},{match[3] or ''}", names.look_up)
        inner, end = _Names(self, self._module), Label()
        inner.known.update({formal.name: actual for formal, actual in zip(formals, actuals, strict=True)})
        if isinstance(guard, Register):
            self.items.append(Line("bra", [end], Register(guard.index, guard.bits, not guard.negated), statement))
        self._callers.append(function)
        self._flatten(function.body, inner, end, statement)
        self._callers.pop()
        self.items.append(end)


def _end_of(variable: Variable, offset: int, space: str) -> int:
    if (end := offset + variable.size) > _MOST_BYTES[space]:
        raise UnsupportedPtx(f"With {variable.name}, the PTX has over {_MOST_BYTES[space]:,} bytes of .{space}.")
    return end


class _Names:
    """One scope's names. A variable is placed when it is first used, as most numbered registers never are."""

    def __init__(self, linked: Linked, parent: _Names | None) -> None:
        self.linked, self.parent = linked, parent
        self.known: dict[str, Operand] = {}
        self.declared: dict[str, Variable] = {}  # "%r<" stands for %r<100>

    def look_up(self, name: str) -> Operand:
        if name not in self.known:
            stem = name.rstrip("0123456789")
            variable = self.declared.get(name) or (self.declared.get(stem + "<") if stem != name else None)
            if variable:
                self.known[name] = self.linked.place(variable)
            elif self.parent:
                return self.parent.look_up(name)
            elif name == "WARP_SZ":
                return Literal(32)
            elif name.startswith("%"):
                return Special(name[1:])
            else:
                raise ValueError(f"{name} is not declared")
        return self.known[name]
