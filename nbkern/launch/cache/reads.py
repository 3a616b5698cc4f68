"""What a function's bytecode reads from outside the function."""

from __future__ import annotations

import dis
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
_CELL_LOADS = "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"


class Variable(NamedTuple):
    """A global or a closure's variable, and what the code takes from it at once."""

    name: str
    is_global: bool
    keys: tuple[Any, ...]  # of `name["a"]["b"]`
    attributes: tuple[str, ...]  # of `name.a.b`


class Import(NamedTuple):
    name: str  # with its leading dots
    members: tuple[str, ...]


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and those of the functions, classes and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def attributes_in(function_code: types.CodeType) -> Iterator[str]:
    """The names that it may read of any object. Texts count too, for `getattr` and `match`."""
    for code in codes_in(function_code):
        for step in dis.get_instructions(code):
            if step.opname in (*ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                yield step.argval
            elif step.opname == "LOAD_CONST":
                texts = step.argval if type(step.argval) is tuple else (step.argval,)
                yield from (text for text in texts if type(text) is str and text.isidentifier())


def reads_of(function_code: types.CodeType) -> Iterator[Variable | Import]:
    for code in codes_in(function_code):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            is_global = step.opname in _GLOBAL_LOADS
            if is_global or (step.opname in _CELL_LOADS and step.argval in function_code.co_freevars):
                yield Variable(step.argval, is_global, tuple(_keys(steps, at + 1)), tuple(_attributes(steps, at + 1)))
            elif step.opname == "IMPORT_NAME":
                yield Import("." * steps[at - 2].argval + step.argval, steps[at - 1].argval or ())


def _keys(steps: list[dis.Instruction], at: int) -> Iterator[Any]:
    while steps[at].opname == "LOAD_CONST" and steps[at + 1].opname == "BINARY_SUBSCR":
        yield steps[at].argval
        at += 2


def _attributes(steps: list[dis.Instruction], at: int) -> Iterator[str]:
    while steps[at].opname in ATTRIBUTE_LOADS:
        yield steps[at].argval
        at += 1
