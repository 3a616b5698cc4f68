"""Moves a normalization from before a product to after it, where it costs far less.

With w' = gamma * w, norm(h) @ w = (h @ w' - mean * (the column sums of w')) / deviation + beta @ w.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm.dispatch import Method, run_alone
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.layers import functions
from nbkern.ops.repack import as_plain, closer_major
from nbkern.plan.card import Card
from nbkern.plan.dtypes import bfloat16, float32
from nbkern.plan.fusion import Reduction
from nbkern.plan.view import View

FEWEST_ROWS = 16  # for each SM, to pay for a pass over the weights


def can_fold(problem: Problem, operands: dict[str, Any], method: Method, card: Card) -> bool:
    """The difference cancels when the mean is large. In bfloat16, h's own rounding always costs far more than that."""
    folded_in = filter(None, (problem.b.matrix, operands["gamma"], operands.get("beta")))
    is_shared = not any(stride for view in folded_in for stride in view.strides[:-2])
    has_many_rows = math.prod(problem.c.shape[:-1]) >= FEWEST_ROWS * card.sms
    return method.dtype == bfloat16 and is_shared and has_many_rows and min(problem.sizes[1:]) > 1


def folded(program: ProgramBuilder, problem: Problem, operands: dict[str, Any]) -> Problem:
    """`operands` are the prologue's, by name."""
    program.reasons.append("There are many rows, so the gain goes into a copy of b1, and an epilogue normalizes.")
    weights, by_column = _with_gain(program, problem.b.matrix, operands["gamma"], operands.get("beta"))
    shape, bias1 = problem.c.shape, problem.epilogue.operands[0] if problem.epilogue else None
    by_row = [operands[name] for name in ("mean", "variance", "eps")]
    given = [it.restrided(shape, (*it.strides[:-1], 0)) if isinstance(it, View) else it for it in by_row]
    if "beta" in operands:
        function, given = functions.folded_layer_norm, given + [it.broadcast_to(shape) for it in by_column]
    else:
        function = functions.folded_rms_norm
    problem = replace(problem, a=Operand(problem.a.matrix), b=Operand(weights.broadcast_to(problem.b.shape)))
    return problem.giving([problem.c], Fused(version_of(function), (*given, bias1)))


def _with_gain(program: ProgramBuilder, b: View, gamma: View, beta: View | None) -> tuple[View, list[View]]:
    """w', and then its column sums and beta @ w."""
    shape, major = b.shape[-2:], closer_major(b)
    source = as_plain(program, b.restrided(shape, b.strides[-2:]), bfloat16, "b1")
    by_term = tuple(it and it.restrided(shape, (it.strides[-1], 0)) for it in (gamma, beta))
    weights, sums = program.matrices(shape, bfloat16, major), [program.contiguous(shape[1:], float32) for _ in range(2)]
    # What multiplies the mean is the rounded w'.
    reductions = Reduction("sum", by_row=False, rounding=bfloat16), Reduction("sum", by_row=False)
    reduced = (Reduced(kind, (it.broadcast_to(shape),)) for kind, it in zip(reductions, sums, strict=True))
    fold = Fused(version_of(functions.fold_gain), by_term, (weights, *reduced))
    source, fold = (source, fold) if major == "row" else (source.mT, fold.T)
    run_alone(program, source, fold, float32, "put the gain into b1")
    return weights, sums
