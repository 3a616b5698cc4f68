"""Runs numba-cuda's compiler on one function, with the bridge in it, and words its errors."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Sequence
from typing import Any

from numba.cuda import compiler, types, utils
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.compiler_machinery import FunctionPass, register_pass
from numba.cuda.core.errors import NumbaError, UnsupportedBytecodeError
from numba.cuda.core.ir_utils import build_definitions, get_definition, guard
from numba.cuda.core.typed_passes import BaseNativeLowering
from numba.cuda.core.untyped_passes import RewriteSemanticConstants
from numba.cuda.descriptor import cuda_target
from numba.cuda.flags import CUDAFlags

from nbkern.compiler.conventions import TrappingConvention
from nbkern.compiler.lowering import BridgeLowering
from nbkern.compiler.shapes import is_record
from nbkern.compiler.tracing import compilation
from nbkern.compiler.typing_rules import TypingRules
from nbkern.errors import CompileError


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
    def define_pipelines(self) -> list[Any]:
        (manager,) = super().define_pipelines()
        passes = [(LowerWithBridge if p is compiler.CUDANativeLowering else p, text) for p, text in manager.passes]
        passes.insert([p for p, _ in passes].index(RewriteSemanticConstants), (FoldRecordFields, "fold record fields"))
        manager.passes = passes
        manager.finalize()
        return [manager]


def compile_function(function: Callable[..., Any], kinds: Sequence[types.Type], convention: TrappingConvention) -> Any:
    flags = CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.debuginfo = flags.dbg_directives_only = True
    flags.error_model = "numpy"
    flags.nvvm_options = {"opt": 3}
    flags.compute_capability = compilation().capability
    rules, target = TypingRules(cuda_target.typing_context), cuda_target.target_context
    try:
        with utils.numba_target_override():
            compiled = compiler.compile_extra(
                rules, target, function, tuple(kinds), None, flags, {}, pipeline_class=_Compiler, call_conv=convention
            )
    except (NumbaError, UnsupportedBytecodeError) as error:
        raise CompileError(_at_authors_line(error, function)) from None
    compiled.library.finalize()
    return compiled


def _at_authors_line(error: Exception, function: Callable[..., Any]) -> str:
    place, code = getattr(error, "loc", None), function.__code__
    file, line = (place.filename, place.line) if getattr(place, "line", 0) else (code.co_filename, code.co_firstlineno)
    text = re.sub(r"\x1b\[[0-9;]*m|Failed in \w+ mode pipeline \(step: .*\)\n", "", str(error))
    reason = re.split(r'\n\s*(?:During: |File "|There are \d+ candidate|Known signatures)', text)[0].strip()
    return f"{file}:{line} in {function.__name__}: {linecache.getline(file, line).strip()}\n{reason}"
