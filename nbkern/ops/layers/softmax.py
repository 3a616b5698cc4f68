"""From a call of `gemm_softmax` to its launches."""

from __future__ import annotations

import math
from dataclasses import replace

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.config import GemmConfig, shares_steps
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply, run_alone
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.planner import method_and_dtype, result_of, start_program
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.shapes import shapes_of
from nbkern.ops.layers import functions
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.block import MAX_CLUSTER
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.fusion import Reduction, WholeSoftmax
from nbkern.plan.program import Program, Request

_ROWS, _WIDEST = 128, 256  # of a tile
_SHORT_SUM = 512  # terms; making it again is quicker than storing it and reading it back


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
        problem = problem.giving([shapes.spread(made)], score)
        outcome = _in_one_kernel(program, problem, method) or _in_two_passes(program, shapes, problem, method)
    return program.finish(*outcome)


def _in_one_kernel(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome | None:
    assert problem.epilogue is not None
    card, (rows, columns, terms) = program.card, problem.sizes
    if method.on(card)[0] != "sm90" or method.config != GemmConfig() or not terms:
        return None
    # A cluster's block takes one tile. With short sums, two narrow ones on an SM hide each other's waits.
    most_blocks, is_short = 1 << min(MAX_CLUSTER, card.sms).bit_length() - 1, terms <= _SHORT_SUM
    shares_an_sm = is_short and _WIDEST < columns <= most_blocks * _WIDEST // 2
    blocks = 1 << (ceil_div(columns, _WIDEST // 2 if shares_an_sm else _WIDEST) - 1).bit_length()
    width = round_up(ceil_div(columns, blocks), 64)
    if blocks > most_blocks or not card.resident_clusters(blocks, 2 if shares_an_sm else 1):
        return None
    waves = math.prod(problem.batch) * ceil_div(rows, _ROWS) * blocks * width / (_WIDEST * card.sms)
    # Two passes are quicker for many waves of short sums, and for too few tiles of long ones, which they can split.
    if blocks > 1 and waves > 2 if is_short else waves * _WIDEST / width < 0.5:
        return None
    program.reasons.append(
        f"A row fits {f'a cluster of {blocks} blocks' if blocks > 1 else 'a block'}, so it is one kernel."
    )
    config = GemmConfig(
        tile=(_ROWS, width),
        stages=2 if shares_an_sm else None,
        cluster=(1, blocks),
        schedule="tiles",
        ping_pong=blocks == 1 and width <= 128,
        swap=False,
    )
    problem = replace(problem, epilogue=replace(problem.epilogue, normalizes=WholeSoftmax()))
    return multiply(program, problem, replace(method, config=config))


def _in_two_passes(program: ProgramBuilder, shapes: BroadcastShapes, problem: Problem, method: Method) -> Outcome:
    """The first finds each row's maximum and sum, and the second writes the result."""
    assert problem.epilogue is not None
    score, sums, (path, dtype) = problem.epilogue, sum_dtype(method.dtype), method.on(program.card)
    totals = tuple(shapes.spread(program.contiguous(shapes.shape(True, False), sums), True, False) for _ in range(2))
    reduced, user = Reduced(Reduction("softmax", by_row=True), totals), version_of(functions.probability)
    is_short = 0 < problem.sizes[2] <= _SHORT_SUM
    if path != "portable" and dtype.bits == 16 and is_short and not shares_steps(method.config):
        program.reasons.append("The sums are short, so the second pass makes them again.")
        second = problem.giving([problem.c], Fused(user, (*score.operands, *totals)))
        # Unsplit, both passes add the same terms in the same order.
        method = replace(method, config=replace(method.config, schedule="tiles"))
        multiply(program, replace(problem, c=problem.nowhere(sums)).giving([reduced], score), method)
        return multiply(program, second, method)
    program.reasons.append(f"The scores are kept as {sums}, for the second pass.")
    scores = program.matrices(problem.c.shape, sums)
    outcome = multiply(program, problem.giving([scores, reduced], score), method)
    run_alone(program, scores, Fused(user, (1.0, 0.0, *totals), (problem.c,)), sums, "normalize the scores")
    return outcome
