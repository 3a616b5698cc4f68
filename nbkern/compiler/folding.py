"""Passes that rewrite expressions, most into constants, before Numba types them."""

from __future__ import annotations

import operator
from abc import abstractmethod
from typing import Any

from numba.cuda.core import ir as numba_ir
from numba.cuda.core.compiler_machinery import FunctionPass, register_pass
from numba.cuda.core.ir_utils import build_definitions, get_definition, guard

from nbkern.compiler.operators import inverse_power
from nbkern.compiler.shapes import is_record


class Folding(FunctionPass):
    def __init__(self) -> None:  # abstract in Numba's class
        FunctionPass.__init__(self)

    @abstractmethod
    def folded(self, function: Any, expr: Any) -> tuple[str, Any] | None:
        """The name and value of the constant that replaces an expression, if one does."""

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        function._definitions = build_definitions(function.blocks)
        for block in function.blocks.values():
            for statement in block.find_insts(numba_ir.assign_types):
                expr = statement.value
                if constant := self.folded(function, expr):
                    statement.value = numba_ir.Global(*constant, statement.loc)
                    definitions = function._definitions[statement.target.name]
                    definitions[:] = [statement.value if old is expr else old for old in definitions]
        return True


@register_pass(mutates_CFG=False, analysis_only=False)
class FoldRecordFields(Folding):
    """Makes `plan.causal` a constant, so that the branch not taken is never compiled."""

    _name = "nbkern_fold_record_fields"

    def folded(self, function: Any, expr: Any) -> tuple[str, Any] | None:
        owner = guard(get_definition, function, expr.value) if getattr(expr, "op", None) == "getattr" else None
        if not isinstance(owner, numba_ir.global_types + numba_ir.freevar_types):
            return None
        is_field = is_record(owner.value) and expr.attr in owner.value.__dataclass_fields__
        return (f"{owner.name}.{expr.attr}", getattr(owner.value, expr.attr)) if is_field else None


@register_pass(mutates_CFG=False, analysis_only=False)
class FoldSets(Folding):
    """For `x in {1, 2}`, where Numba would build a set at run time."""

    _name = "nbkern_fold_sets"

    def folded(self, function: Any, expr: Any) -> tuple[str, Any] | None:
        if getattr(expr, "op", None) != "build_set":
            return None
        items = [guard(get_definition, function, item) for item in expr.items]
        are_constant = all(isinstance(item, numba_ir.const_types) for item in items)
        return ("set", frozenset(item.value for item in items)) if are_constant else None


@register_pass(mutates_CFG=False, analysis_only=False)
class MarkInversePowers(Folding):
    """A power of integers has one type, whatever the exponent's sign. `2 ** -n` shows which is meant."""

    _name = "nbkern_mark_inverse_powers"

    def folded(self, function: Any, expr: Any) -> None:
        if getattr(expr, "op", None) == "binop" and expr.fn is operator.pow and expr.rhs.is_temp:
            exponent = guard(get_definition, function, expr.rhs)
            if getattr(exponent, "op", None) == "unary" and exponent.fn is operator.neg:
                expr.fn, expr.rhs = inverse_power, exponent.value
