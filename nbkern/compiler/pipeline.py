"""Runs numba-cuda's compiler on one function, with the bridge in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numba.cuda import compiler, types, utils
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.compiler_machinery import FunctionPass, register_pass
from numba.cuda.core.ir_utils import build_definitions, get_definition, guard
from numba.cuda.core.typed_passes import BaseNativeLowering
from numba.cuda.core.untyped_passes import RewriteSemanticConstants
from numba.cuda.descriptor import cuda_target
from numba.cuda.flags import CUDAFlags

from nbkern.compiler.conventions import TrappingConvention
from nbkern.compiler.lowering import BridgeLowering
from nbkern.compiler.mistakes import reported_at_authors_line
from nbkern.compiler.numpy_names import ReplaceNumpyNames
from nbkern.compiler.shapes import is_record
from nbkern.compiler.tracing import compilation
from nbkern.compiler.typing_rules import TypingRules


@register_pass(mutates_CFG=False, analysis_only=False)
class FoldRecordFields(FunctionPass):
    """Makes `plan.causal` a constant before typing, so that the branch not taken is never compiled."""

    _name = "nbkern_fold_record_fields"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        function._definitions = build_definitions(function.blocks)
        for block in function.blocks.values():
            for statement in block.find_insts(numba_ir.assign_types):
                expr = statement.value
                if getattr(expr, "op", None) != "getattr":
                    continue
                owner = guard(get_definition, function, expr.value)
                is_constant = isinstance(owner, numba_ir.global_types + numba_ir.freevar_types)
                if is_constant and is_record(owner.value) and expr.attr in owner.value.__dataclass_fields__:
                    name = f"{owner.name}.{expr.attr}"
                    statement.value = numba_ir.Global(name, getattr(owner.value, expr.attr), expr.loc)
                    definitions = function._definitions[statement.target.name]
                    definitions[:] = [statement.value if old is expr else old for old in definitions]
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class LowerWithBridge(BaseNativeLowering):
    _name = "nbkern_lowering"
    lowering_class = BridgeLowering


class _Compiler(compiler.CUDACompiler):
    early_passes: tuple[Any, ...] = (FoldRecordFields,)

    def define_pipelines(self) -> list[Any]:
        (manager,) = super().define_pipelines()
        passes = [(LowerWithBridge if p is compiler.CUDANativeLowering else p, text) for p, text in manager.passes]
        at = [p for p, _ in passes].index(RewriteSemanticConstants)
        passes[at:at] = [(early, early._name) for early in self.early_passes]
        manager.passes = passes
        manager.finalize()
        return [manager]


class _PlainCompiler(_Compiler):
    early_passes = FoldRecordFields, ReplaceNumpyNames


def compile_function(
    function: Callable[..., Any],
    kinds: Sequence[types.Type],
    convention: TrappingConvention,
    is_plain: bool = False,
    is_single: bool = False,
) -> Any:
    flags = CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.debuginfo = flags.dbg_directives_only = True
    flags.error_model = "numpy"
    flags.nvvm_options = {"opt": 3}
    flags.compute_capability = compilation().capability
    rules, target = TypingRules(cuda_target.typing_context, is_plain, is_single), cuda_target.target_context
    pipeline = _PlainCompiler if is_plain else _Compiler
    with reported_at_authors_line(function), utils.numba_target_override():
        compiled = compiler.compile_extra(
            rules, target, function, tuple(kinds), None, flags, {}, pipeline_class=pipeline, call_conv=convention
        )
    compiled.library.finalize()
    return compiled
