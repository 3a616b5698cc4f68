"""A product whose `a` goes through an RMSNorm first: in the same kernel if it has few rows, and otherwise before."""

from __future__ import annotations

from dataclasses import replace

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm import gemv
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import contiguous_copy, made_plain
from nbkern.ops.rowwise.norms import launch_norm
from nbkern.plan.view import merge_axes


def multiply_normalized(eps: float, program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    x, weight = problem.a.matrix, made_plain(program, program.named["rms_weight"], "rms_weight")
    if not (x.layout.size and problem.c.layout.size):
        return multiply(program, problem, method)
    (path, dtype), merged = method.on(program.card), problem.merged()
    is_usual = path == "sm90" and dtype.bits == 16 and method.config == GemmConfig()
    if is_usual and gemv.suits(merged, dtype, program.card) and gemv.can_normalize(merged, weight):
        gemv.plan(program, merged, dtype, gemv.Norm(weight, eps))
        return path, None
    source, made = made_plain(program, x, "x"), program.contiguous(x.shape, x.dtype)
    if len(merge_axes([source], len(x.shape) - 1)[0].shape) > 2:
        source = contiguous_copy(program, x, "repack x")
    rows, out = (it if len(it.shape) == 2 else it.with_axis(0) for it in merge_axes([source, made], len(x.shape) - 1))
    launch_norm(program, {"x": rows}, {"weight": weight}, [out], eps, centers=False)
    return multiply(program, replace(problem, a=Operand(made)), method)
