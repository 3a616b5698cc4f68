"""From a call of `gemm_layernorm_gemm` to its launches.

The first product's epilogue merges centred moments of `h`. The second normalizes in its prologue or, if the gain can go
into a copy of `b1` (`folding`), in its epilogue.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.functions.marked import Binding
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.dispatch import Method, multiply
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.planner import method_and_dtype, result_of
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.layers.centring import centred, should_centre
from nbkern.ops.layers.folding import can_fold, folded
from nbkern.plan.dtypes import float16, float32, sum_dtype
from nbkern.plan.fusion import Reduction
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.view import View

_MATRICES = ("a", "b0", "b1")
_STATISTICS = ("mean", "variance", "rest_of_mean")


class LayerNormKeywords(NamedTuple):
    dtype: Any
    tf32: Any
    config: Any
    return_hidden: Any
    make_hidden: Binding
    normalize: Binding
    add_bias: Binding | None


def plan_layernorm(request: Request) -> Program:
    keywords: LayerNormKeywords = request.settings
    normalize, matrices = keywords.normalize, {name: request.named[name] for name in _MATRICES}
    for name in _MATRICES[1:]:
        if len(matrices[name].shape) < 2:
            raise ValueError(f"{name} has shape {matrices[name].shape}; it must be a matrix, or a batch of them.")
    method, stored = method_and_dtype(request, matrices, request.out, [normalize])
    inner = shapes_of(matrices["a"], matrices["b0"], ("a", "b0"))
    shown = Layout.contiguous(inner.shape(), method.dtype)
    # A vector times a batch is a batch of vectors, which must not be taken for one matrix.
    as_rows = Layout.contiguous((*inner.batch, *(inner.rows or (1,)), *inner.columns), method.dtype)
    outer = replace(shapes_of(as_rows, matrices["b1"], ("a @ b0", "b1")), rows=inner.rows)
    result = Layout.contiguous(outer.shape(), stored)
    program = ProgramBuilder(request, result, [shown] * read_flag(keywords.return_hidden, "return_hidden"))
    a, b0, b1 = (program.named[name] for name in _MATRICES)

    make = inner.attach(program, keywords.make_hidden)
    problem = Problem.spread(inner, Operand(a), Operand(b0))
    if "beta" in normalize.names and not program.further and should_centre(program, problem, method):
        problem = centred(program, problem)
    first = _make_hidden(program, problem, make, inner, method)
    hidden, *moments = (view.broadcast_to((*outer.batch, *as_rows.shape[-2:])) for view in first)
    # Beside 16 bits, a float32 mean's rounding does not show.
    statistics = dict(zip(_STATISTICS[: 2 if method.dtype.bits == 16 else 3], moments, strict=False))
    prologue = replace(outer, columns=inner.columns).attach(program, normalize, statistics)
    with result_of(program, request) as made:
        problem = Problem.spread(replace(outer, rows=as_rows.shape[-2:-1]), Operand(hidden, prologue), Operand(b1))
        epilogue = outer.attach(program, keywords.add_bias) if keywords.add_bias else None
        problem = problem.giving([outer.spread(made)], epilogue)
        operands = dict(zip(normalize.names, prologue.operands, strict=True))
        if can_fold(problem, operands, method, program.card):
            problem = folded(program, problem, operands)
        outcome = multiply(program, problem, method)
    return program.finish(*outcome)


def _make_hidden(
    program: ProgramBuilder, problem: Problem, epilogue: Fused, shapes: BroadcastShapes, method: Method
) -> list[View]:
    """The hidden matrix, and then its rows' statistics."""
    # Its values may be beyond float16's range, though the normalized ones are not.
    kept = float32 if method.dtype == float16 else method.dtype
    outputs = [shapes.spread(view) for view in program.further]
    if not outputs or kept != method.dtype:
        outputs.insert(0, program.matrices(problem.c.shape, kept))
    rows, sums = shapes.shape(True, False), sum_dtype(method.dtype)
    statistics = tuple(shapes.spread(program.contiguous(rows, sums), True, False) for _ in _STATISTICS)
    # They are of the rounded values: a constant row must come out as zeros, not as its magnified rounding error.
    moments = Reduced(Reduction("moments", by_row=True, rounding=kept), statistics)
    multiply(program, problem.giving([*outputs, moments], epilogue), method)
    return [outputs[0], *statistics]
