"""Runs numba-cuda's compiler on one function, with the bridge in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numba.cuda import compiler, types, utils
from numba.cuda.core.compiler_machinery import register_pass
from numba.cuda.core.typed_passes import BaseNativeLowering
from numba.cuda.core.untyped_passes import RewriteSemanticConstants
from numba.cuda.descriptor import cuda_target
from numba.cuda.flags import CUDAFlags

from nbkern.compiler.conventions import TrappingConvention
from nbkern.compiler.folding import FoldRecordFields, FoldSets, MarkInversePowers
from nbkern.compiler.lowering import BridgeLowering
from nbkern.compiler.mistakes import reported_at_authors_line
from nbkern.compiler.numpy_names import ReplaceNumpyNames
from nbkern.compiler.plain_rules import PlainRules
from nbkern.compiler.tracing import compilation
from nbkern.compiler.typing_rules import TypingRules
from nbkern.plan.dtypes import DType


@register_pass(mutates_CFG=True, analysis_only=False)
class LowerWithBridge(BaseNativeLowering):
    _name = "nbkern_lowering"
    lowering_class = BridgeLowering


class _Compiler(compiler.CUDACompiler):
    early_passes: tuple[Any, ...] = FoldRecordFields, FoldSets, MarkInversePowers

    def define_pipelines(self) -> list[Any]:
        (manager,) = super().define_pipelines()
        passes = [(LowerWithBridge if p is compiler.CUDANativeLowering else p, text) for p, text in manager.passes]
        at = [p for p, _ in passes].index(RewriteSemanticConstants)
        passes[at:at] = [(early, early._name) for early in self.early_passes]
        manager.passes = passes
        manager.finalize()
        return [manager]


class _PlainCompiler(_Compiler):
    early_passes = FoldRecordFields, FoldSets, ReplaceNumpyNames


def compile_function(
    function: Callable[..., Any],
    kinds: Sequence[types.Type],
    convention: TrappingConvention,
    float_type: DType | None = None,
) -> Any:
    flags = CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.debuginfo = flags.dbg_directives_only = True
    flags.error_model = "numpy"
    flags.nvvm_options = {"opt": 3}
    flags.compute_capability = compilation().capability
    numba, target = cuda_target.typing_context, cuda_target.target_context
    rules = convention.rules = PlainRules(numba, float_type) if float_type else TypingRules(numba)
    pipeline = _PlainCompiler if float_type else _Compiler
    with reported_at_authors_line(function), utils.numba_target_override():
        compiled = compiler.compile_extra(
            rules, target, function, tuple(kinds), None, flags, {}, pipeline_class=pipeline, call_conv=convention
        )
    compiled.library.finalize()
    return compiled
