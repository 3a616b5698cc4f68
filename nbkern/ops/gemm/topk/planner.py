"""From a call of `gemm_topk` to its launches.

A long row is cut into *groups* of adjacent columns. Its k best scores lie in the k groups whose own best are the best.
So the product keeps only each group's best, and a second, far smaller one makes the chosen groups again.
A short last group is always chosen, so that the first product need not look out for an edge.

A short row keeps all its sums, for one search. A threshold that rises as the columns go by would need only one product,
but a slow path for sorted scores.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.functions.marked import Binding
from nbkern.ops.gemm import row_panels
from nbkern.ops.gemm.broadcast import check_numbers
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply, multiply_reals, with_packed_b
from nbkern.ops.gemm.fused import Reduced
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.planner import result_of
from nbkern.ops.gemm.problem import FEW_LINES, Problem
from nbkern.ops.gemm.result_types import product_types, require_floats
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.gemm.topk.chosen import make_groups
from nbkern.ops.gemm.topk.selection import Wanted, select_groups, select_scores
from nbkern.plan.arithmetic import ceil_div, is_integer
from nbkern.plan.dtypes import int32, sum_dtype
from nbkern.plan.fusion import Reduction
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.tiles import BATCH_AXES

MOST_K = 128
_NARROW, _WIDE = 64, 128  # columns of a group, and of both products' tiles
_SHORT_ROW = 512  # columns, whose sums cost less to keep than the further launches do


class TopkKeywords(NamedTuple):
    k: Any
    largest: Any
    softmax: Any
    tf32: Any
    built_in: Binding
    epilogue: Binding | None


def plan_topk(request: Request) -> Program:
    keywords: TopkKeywords = request.settings
    matrices, own = {name: request.named[name] for name in "ab"}, keywords.epilogue
    shapes = shapes_of(matrices["a"], matrices["b"])
    _check(keywords, matrices["b"])
    wanted = Wanted(int(keywords.k), read_flag(keywords.largest, "largest"), read_flag(keywords.softmax, "softmax"))
    dtype, _ = product_types(matrices, None, None)
    require_floats(matrices, dtype)
    check_numbers([keywords.built_in, own], sum_dtype(dtype))
    method, best = Method.of(dtype, request.arch, keywords.tf32, None), replace(shapes, columns=(wanted.k,))
    values, indices = (Layout.contiguous(best.shape(), it) for it in (sum_dtype(dtype), int32))
    program = ProgramBuilder(request, values, [indices])
    score = shapes.attach(program, keywords.built_in)
    score = score.then(shapes.attach(program, own)) if own else score
    if not values.size:
        return program.finish("portable")
    with result_of(program, request, must_be_plain=True) as made:
        problem = Problem.spread(shapes, *(Operand(program.named[name]) for name in matrices))
        outputs = tuple(map(best.spread, (made, *program.further)))
        problem = replace(problem, epilogue=replace(score, outputs=outputs)).with_batch_as_rows()
        with program.over_batches(problem.views, len(problem.batch), BATCH_AXES) as views:
            outcome = _in_panels(program, problem.with_views(views), method, wanted)
    return program.finish(*outcome)


def _check(keywords: TopkKeywords, b: Layout) -> None:
    k, own = keywords.k, keywords.epilogue
    if len(b.shape) < 2:
        raise ValueError(f"b has shape {b.shape}; it must be a matrix, among whose columns the best are found.")
    if not is_integer(k):
        raise TypeError(f"k is {k!r}; it must be an integer.")
    if not 1 <= k <= MOST_K:
        raise ValueError(f"k is {k}; it must be from 1 to {MOST_K}.")
    if k > b.shape[-1]:
        raise ValueError(f"k is {k}, but b has shape {b.shape}, so a row has only {b.shape[-1]} scores.")
    if own and own.signature.results != (None,):
        raise ValueError(
            f"epilogue {own.signature.name} has a reduction or several results; gemm_topk takes one score of each sum."
        )


def _in_panels(program: ProgramBuilder, problem: Problem, method: Method, wanted: Wanted) -> Outcome:
    """The problem's epilogue makes the scores, and its outputs are the values and the indices."""
    _, columns, terms = problem.sizes
    # A row keeps columns / width + k * width numbers, which is least where the two are equal.
    width = _WIDE if columns >= wanted.k * _NARROW * _WIDE else _NARROW
    is_short = columns <= max(_SHORT_ROW, 2 * wanted.k * width) or not terms
    per_group = 1 if method.on(program.card)[0] == "sm90" else 3  # elsewhere two warps each leave a part of its best
    kept = columns if is_short else per_group * (columns // width) + (wanted.k + 1) * width
    height = row_panels.height_of(problem, math.prod(problem.batch) * kept * sum_dtype(method.dtype).itemsize)
    if is_short:
        program.reasons.append("A row is so short that its sums are kept, and searched as they are.")
    else:
        program.reasons.append(f"Each {width} columns keep only their best, and the {wanted.k} best are made again.")
    if terms and (not is_short or height < problem.sizes[0]):
        problem = with_packed_b(program, problem, method)
    outcomes = [
        _from_all(program, panel, method, wanted) if is_short else _from_groups(program, panel, method, wanted, width)
        for panel in row_panels.panels(program, problem, height)
    ]
    return outcomes[0]


def _from_all(program: ProgramBuilder, problem: Problem, method: Method, wanted: Wanted) -> Outcome:
    sums = program.matrices(problem.c.shape, sum_dtype(method.dtype))
    outcome = multiply(program, replace(problem, c=sums, epilogue=None), method)
    select_scores(program, problem, wanted, sums)
    return outcome


def _from_groups(program: ProgramBuilder, problem: Problem, method: Method, wanted: Wanted, width: int) -> Outcome:
    (rows, columns, _), dtype = problem.sizes, sum_dtype(method.dtype)
    whole, groups = columns // width, ceil_div(columns, width)
    bests = program.matrices((*problem.batch, rows, whole), dtype)
    reduced = Reduced(Reduction("largest" if wanted.largest else "smallest", by_row=True), (bests,), width)
    first = replace(problem, c=problem.c.restrided((*problem.batch, rows, whole * width), problem.c.strides))
    config = GemmConfig(tile=(FEW_LINES if rows <= FEW_LINES else 128, width), schedule="tiles", swap=False)
    outcome = multiply_reals(program, first.giving([reduced], problem.epilogue), replace(method, config=config))
    chosen = program.contiguous((*problem.batch, rows, wanted.k + groups - whole), int32)
    select_groups(program, bests, wanted, chosen)
    select_scores(program, problem, wanted, make_groups(program, problem, method, chosen, wanted.k, width), chosen)
    return outcome
