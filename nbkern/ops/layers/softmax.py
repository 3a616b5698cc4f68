"""From a call of `gemm_softmax` to its launches.

It takes the first way that suits: one kernel, where a block or a cluster holds whole rows (`whole_rows`); 16-bit
distances in the result's place, for rows that the pass can hold; two passes of the product, if K is short; or float32
scores in scratch. The first two need sm90 and no config.
"""

from __future__ import annotations

import math
from dataclasses import replace

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm import tiled
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.choice import choose
from nbkern.ops.gemm.config import GemmConfig, shares_steps
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply, run_alone
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.planner import method_and_dtype, result_of, start_program
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.layers import functions
from nbkern.ops.layers.whole_rows import STEP, STRIP, whole_rows
from nbkern.ops.rowwise import softmax as row_pass
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.dtypes import bfloat16, float16, sum_dtype, uint16
from nbkern.plan.fusion import Distances, Reduction, WholeSoftmax
from nbkern.plan.program import Program, Request
from nbkern.plan.tiles import BATCH_AXES, suits_tma_stores
from nbkern.plan.traced import decided

_SHORT_SUM = 512  # terms; making it again is quicker than storing it and reading it back
_LONG_SUM = 896  # terms; the epilogue then matters less than the wider tiles that ping-pong has no registers for
# At the farthest distance, a weight rounds to zero in the result's type.
_DISTANCES = {bfloat16: Distances(steps=736), float16: Distances(steps=3712)}


def plan_softmax(request: Request) -> Program:
    binding, a, b = request.settings.epilogue, request.named["a"], request.named["b"]
    if len(b.shape) < 2:
        raise ValueError(f"b has shape {b.shape}; it must be a matrix, along whose columns the softmax goes.")
    shapes = shapes_of(a, b)
    method, stored = method_and_dtype(request, {"a": a, "b": b}, request.out, [binding])
    program = start_program(request, shapes, None, stored, sum_dtype(method.dtype))
    score = shapes.attach(program, binding)
    if not program.result.layout.size:
        return program.finish("portable")
    with result_of(program, request) as made:
        problem = Problem.spread(shapes, Operand(program.named["a"]), Operand(program.named["b"]))
        problem, outcome = problem.giving([shapes.spread(made)], score), None
        if method.on(program.card)[0] == "sm90" and method.config == GemmConfig() and problem.sizes[2]:
            outcome = _in_one_kernel(program, problem, method) or _through_distances(program, problem, method)
        outcome = (
            outcome
            or _multiplied_twice(program, shapes, problem, method)
            or _through_scores(program, problem, method)
            or _through_totals(program, shapes, problem, method)
        )
    return program.finish(*outcome)


def _normalizing(problem: Problem, how: WholeSoftmax | Distances) -> Problem:
    assert problem.epilogue is not None
    return replace(problem, epilogue=replace(problem.epilogue, normalizes=how)).merged()


def _in_one_kernel(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome | None:
    problem = _normalizing(problem, WholeSoftmax())
    (rows, columns, terms), (_, dtype) = problem.sizes, method.on(program.card)
    sizes = ceil_div(rows, STRIP), round_up(columns, STRIP), ceil_div(terms * dtype.itemsize, STEP)
    config = decided(whole_rows, math.prod(problem.batch), *sizes, program.card)
    if not config:
        return None
    _, blocks = config.cluster or (1, 1)
    holder = f"a cluster of {blocks} blocks" if blocks > 1 else "a block"
    program.reasons.append(f"A row fits {holder}, so it is one kernel.")
    return multiply(program, problem, replace(method, config=config))


def _through_distances(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome | None:
    """The product stores 16 bits for each score in the result's place, where a pass then normalizes them."""
    (path, dtype), distances = method.on(program.card), _DISTANCES.get(problem.c.dtype)
    if not distances or dtype != problem.c.dtype:
        return None
    problem = _normalizing(problem, distances)
    out, (rows, columns, terms) = problem.c, problem.sizes
    is_split_better = terms > _SHORT_SUM and 2 * out.layout.size < STRIP**2 * program.card.sms  # SMs would idle
    plan = row_pass.plan_for(uint16, distances, out)
    if not plan or len(problem.batch) > BATCH_AXES or is_split_better:
        return None
    program.reasons.append("Each score is kept in 16 bits, as its distance below the largest in its row of a tile.")
    stored = out.as_type(uint16) if suits_tma_stores(out) else program.matrices(out.shape, uint16)
    problem = problem.giving([stored], problem.epilogue)
    config = GemmConfig(schedule="tiles", ping_pong=False if terms > _LONG_SUM else None, swap=False)
    choice = choose(problem, dtype, path, program.card, config, program.tuning)
    width = choice.kernel.tiling.columns
    tops = program.matrices((*problem.batch, ceil_div(columns, width), rows), sum_dtype(dtype))
    assert problem.epilogue is not None
    tiled.plan(program, replace(problem, epilogue=replace(problem.epilogue, tops=tops)), choice)
    row_pass.launch(program, plan, stored, out, row_pass.Tops(tops.mT, width))
    return path, choice.config


def _multiplied_twice(
    program: ProgramBuilder, shapes: BroadcastShapes, problem: Problem, method: Method
) -> Outcome | None:
    """The first product finds each row's maximum and sum, and the second writes the result."""
    assert problem.epilogue is not None
    score, sums, (path, dtype) = problem.epilogue, sum_dtype(method.dtype), method.on(program.card)
    if path == "portable" or dtype.bits != 16 or not 0 < problem.sizes[2] <= _SHORT_SUM or shares_steps(method.config):
        return None
    program.reasons.append("The sums are short, so the second pass makes them again.")
    totals = _totals(program, shapes, method)
    second = problem.giving([problem.c], Fused(version_of(functions.probability), (*score.operands, *totals.targets)))
    # Unsplit, both passes add the same terms in the same order.
    method = replace(method, config=replace(method.config, schedule="tiles"))
    multiply(program, replace(problem, c=problem.nowhere(sums)).giving([totals], score), method)
    return multiply(program, second, method)


def _through_scores(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome | None:
    sums = sum_dtype(method.dtype)
    if not (plan := row_pass.plan_for(sums, None, problem.c)):
        return None
    program.reasons.append(f"The scores are kept as {sums}, for a pass that holds each row in registers.")
    scores = program.matrices(problem.c.shape, sums)
    outcome = multiply(program, problem.giving([scores], problem.epilogue), method)
    row_pass.launch(program, plan, scores, problem.c)
    return outcome


def _through_totals(program: ProgramBuilder, shapes: BroadcastShapes, problem: Problem, method: Method) -> Outcome:
    """For rows of any length, in any layout."""
    sums, totals = sum_dtype(method.dtype), _totals(program, shapes, method)
    program.reasons.append(f"The scores are kept as {sums}, with each row's maximum and sum, for the second pass.")
    scores = program.matrices(problem.c.shape, sums)
    outcome = multiply(program, problem.giving([scores, totals], problem.epilogue), method)
    finish = Fused(version_of(functions.probability), (1.0, 0.0, *totals.targets), (problem.c,))
    run_alone(program, scores, finish, sums, "normalize the scores")
    return outcome


def _totals(program: ProgramBuilder, shapes: BroadcastShapes, method: Method) -> Reduced:
    vectors = (program.contiguous(shapes.shape(True, False), sum_dtype(method.dtype)) for _ in range(2))
    return Reduced(Reduction("softmax", by_row=True), tuple(shapes.spread(it, True, False) for it in vectors))
