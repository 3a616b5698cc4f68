"""Reads a marked function's operands and results from its annotations."""

from __future__ import annotations

import dis
import inspect
import itertools
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbkern.ops.functions.roles import PerElement, Use, role_of
from nbkern.plan.fusion import Reduction

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Operand:
    name: str
    role: str
    default: Any
    title: str  # its name in errors


@dataclass(frozen=True, eq=False)
class Signature:
    name: str
    use: Use
    operands: tuple[Operand, ...]
    results: tuple[Reduction | None, ...]  # None for one that is stored element by element
    returns_tuple: bool
    names: tuple[str, ...]  # of the operands

    @classmethod
    def of(cls, function: Any, use: Use) -> Signature:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"@nbkern.{use.keyword} marks a Python function, not {function!r}.")
        name = function.__name__
        parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        if len(parameters) < len(use.given) or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            first = f"({', '.join(use.given)}) and then " * bool(use.given)
            raise TypeError(f"{name} must take {first}its operands, with no * or ** among them.")
        try:
            hints = typing.get_type_hints(function, include_extras=True)
        except (NameError, AttributeError) as error:
            raise TypeError(f"{name}'s annotations cannot be read: {error}.") from None
        operands = []
        for parameter in parameters[len(use.given) :]:
            role = role_of(hints.get(parameter.name) if use.roles else PerElement)
            if role is None or (use.roles and role.name not in use.roles):
                roles = ", ".join(f"nbkern.{role}" for role in use.roles)
                raise TypeError(f"{name}'s operand {parameter.name} needs a role: annotate it with one of {roles}.")
            title = parameter.name if use.is_built_in else f"{use.keyword} operand {parameter.name}"
            operands.append(Operand(parameter.name, role.name, parameter.default, title))
        results, returns_tuple = _results(function, hints.get("return"))
        if use.has_one_result and (returns_tuple or results != (None,)):
            raise TypeError(f"{name} returns a tuple or a reduction; a {use.keyword} has one result for each element.")
        return cls(name, use, tuple(operands), results, returns_tuple, tuple(it.name for it in operands))

    def by_title(self, positional: tuple[Any, ...], given: Mapping[str, Any]) -> dict[str, Any]:
        """Every operand, given or default. `torch.compile` traces this, and 2.11 cannot compare views of keys."""
        names, found = self.names, {}
        unknown = [name for name in given if name not in names]
        if positional or unknown:
            fault = "takes its operands by keyword" if positional else f"has no operand {min(unknown)}"
            raise TypeError(f"{self.name} {fault}: call {self.name}({', '.join(f'{name}=...' for name in names)}).")
        for operand in self.operands:
            found[operand.title] = value = given.get(operand.name, operand.default)
            if value is REQUIRED or (value is None and operand.default is not None):
                raise TypeError(
                    f"{self.name}'s operand {operand.name} ({operand.role}) is missing: "
                    f"pass {self.use.keyword}={self.name}({operand.name}=...)."
                )
        return found


def _results(function: types.FunctionType, annotation: Any) -> tuple[tuple[Reduction | None, ...], bool]:
    if annotation is None or annotation is tuple:
        count = _longest_returned_tuple(function)
        return (None,) * max(count, 1), count > 0
    returns_tuple = typing.get_origin(annotation) is tuple
    members = typing.get_args(annotation) if returns_tuple else (annotation,)
    roles = [role_of(member) for member in members]
    if (
        not members
        or ... in members
        or any(role and not role.reduction and role.name != "PerElement" for role in roles)
    ):
        raise TypeError(
            f"{function.__name__}'s results must each be annotated nbkern.PerElement, RowSum, RowMax, ColumnSum or "
            "ColumnMax."
        )
    return tuple(role.reduction if role else None for role in roles), returns_tuple


def _longest_returned_tuple(function: types.FunctionType) -> int:
    """Of those that a `return` spells out. Any other needs an annotation, which the compiler's error asks for."""
    steps = itertools.pairwise(dis.get_instructions(function))
    return max((a.arg or 0 for a, b in steps if (a.opname, b.opname) == ("BUILD_TUPLE", "RETURN_VALUE")), default=0)
