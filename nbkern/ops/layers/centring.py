"""Takes each row's mean off the weights of a product that LayerNorm follows, whose result that does not change.

The tensor cores cut off every term that they add beside a far larger one. Where a large term is the same for a whole
hidden row, LayerNorm takes it off again, and those errors are what is left. With centred weights there is no such term.
"""

from __future__ import annotations

import math
from dataclasses import replace

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import version_of
from nbkern.ops.functions.roles import PerRow
from nbkern.ops.gemm.dispatch import Method, run_alone
from nbkern.ops.gemm.fused import Fused, Reduced
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.layers import functions
from nbkern.ops.layers.folding import FEWEST_ROWS
from nbkern.ops.repack import as_plain, closer_major
from nbkern.plan.dtypes import float32
from nbkern.plan.fusion import Reduction

_LARGEST_MEAN = 2.0**100  # that makes no difference overflow


@functions.epilogue
def _less_mean(weight: float, mean: PerRow) -> float:
    return weight - mean if abs(mean) < _LARGEST_MEAN else weight


def should_centre(program: ProgramBuilder, problem: Problem, method: Method) -> bool:
    b, card = problem.b.matrix, program.card
    if not method.may_slice(card) or any(b.strides[:-2]) or min(b.shape[-2:]) < 2:
        return False
    has_many_rows = math.prod(problem.c.shape[:-1]) >= FEWEST_ROWS * card.sms
    return has_many_rows and program.has_room_for(float32.bytes_of(math.prod(b.shape[-2:])))


def centred(program: ProgramBuilder, problem: Problem) -> Problem:
    b = problem.b.matrix
    shape, major = b.shape[-2:], closer_major(b)
    source = as_plain(program, b.restrided(shape, b.strides[-2:]), float32, "b0")
    moments = tuple(program.contiguous((shape[0], 1), float32).broadcast_to(shape) for _ in range(3))
    weights = program.matrices(shape, float32, major)
    find = Fused(version_of(functions.biased), (None,), (Reduced(Reduction("moments", by_row=True), moments),))
    take_off = Fused(version_of(_less_mean), moments[:1], (weights,))
    for function, purpose in ((find, "find the means of b0's rows"), (take_off, "centre the rows of b0")):
        run_alone(program, *((source, function) if major == "row" else (source.mT, function.T)), float32, purpose)
    return replace(problem, b=Operand(weights.broadcast_to(b.shape)))
