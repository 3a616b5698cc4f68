"""What a function's bytecode reads from outside the function."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
_CELL_LOADS = "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"
_VALUE_STEPS = "CONTAINS_OP", "CONVERT_VALUE", "FORMAT_SIMPLE", "FORMAT_VALUE", "FORMAT_WITH_SPEC", "MATCH_CLASS"
VALUE_READERS = frozenset({
    "__eq__", "__ne__", "__repr__", "__str__", "array_equal", "ascii", "contains", "count", "countOf", "eq", "groupby",
    "index", "indexOf", "ne", "pformat", "remove", "repr", "str",
})  # fmt: skip


class Variable(NamedTuple):
    """A global or a closure's variable, and what the code takes from it at once."""

    name: str
    is_global: bool
    keys: tuple[Any, ...]  # of `name["a"]["b"]`
    attributes: tuple[str, ...]  # of `name.a.b`, after any keys


class Import(NamedTuple):
    name: str  # with its leading dots
    members: tuple[str, ...]


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and those of the functions, classes and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def attributes_in(function_code: types.CodeType) -> Iterator[tuple[str, bool]]:
    """The names that it may read of any object, and whether it keeps the value or only takes an attribute of that.

    Texts count too, for `getattr` and `match`.
    """
    for code in codes_in(function_code):
        for step, following in pairwise(_steps(code)):
            if step.opname in (*ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                yield step.argval, following.opname not in ATTRIBUTE_LOADS
            elif step.opname == "LOAD_CONST":
                texts = step.argval if type(step.argval) is tuple else (step.argval,)
                yield from ((text, True) for text in texts if type(text) is str and text.isidentifier())


def reads_by_value(function_code: types.CodeType) -> bool:
    """Whether it may compare or print an object, which reads attributes that no bytecode names."""
    for code in codes_in(function_code):
        if not VALUE_READERS.isdisjoint(code.co_names):
            return True
        for earlier, step in pairwise(_steps(code)):
            is_binary = step.opname in ("COMPARE_OP", "BINARY_OP") and any(
                op in step.argrepr for op in ("==", "!=", "%")
            )
            if step.opname in _VALUE_STEPS or (is_binary and earlier.opname != "LOAD_CONST"):
                return True
    return False


def reads_of(function_code: types.CodeType) -> Iterator[Variable | Import]:
    for code in codes_in(function_code):
        steps = _steps(code)
        for at, step in enumerate(steps):
            is_global = step.opname in _GLOBAL_LOADS
            if is_global or (step.opname in _CELL_LOADS and step.argval in function_code.co_freevars):
                keys = tuple(_keys(steps, at + 1))
                yield Variable(step.argval, is_global, keys, tuple(_attributes(steps, at + 1 + 2 * len(keys))))
            elif step.opname == "IMPORT_NAME":
                yield Import("." * steps[at - 2].argval + step.argval, steps[at - 1].argval or ())


@functools.lru_cache(16)
def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _keys(steps: list[dis.Instruction], at: int) -> Iterator[Any]:
    while steps[at].opname == "LOAD_CONST" and steps[at + 1].opname == "BINARY_SUBSCR":
        yield steps[at].argval
        at += 2


def _attributes(steps: list[dis.Instruction], at: int) -> Iterator[str]:
    while steps[at].opname in ATTRIBUTE_LOADS:
        yield steps[at].argval
        at += 1
