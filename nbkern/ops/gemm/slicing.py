"""Decides whether a float32 product goes to Hopper's tensor cores in slices, and keeps the slices' scratch bounded."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from nbkern.kernels.gemm.plan import Promotion
from nbkern.kernels.gemm.slices_plan import STEP
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.choice import Way, is_quicker
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.operands.sliced import Sliced
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.dtypes import bfloat16, float32

MOST_BYTES = 1 << 30  # of slices at a time
_MOST_PANELS = 1024
_PANEL_LINES = 128  # a panel's rows and columns are whole tiles
_FEWEST_TERMS = 64  # with fewer, the tensor cores' truncation could lose as much as a plain float32 sum does
_MARGIN = 1.15  # by which the slices must be expected to win, since their rates in the cost model are not fitted


def sliced_panels(program: ProgramBuilder, problem: Problem, config: GemmConfig) -> list[Problem]:
    """Parts of the result, to be made in turn. There are none if the portable kernel should make it."""
    if problem.sizes[2] < _FEWEST_TERMS:
        return []
    room = program.room_for(MOST_BYTES)
    lengths = _panel_shape(problem, room)
    if lengths is None:
        return []
    first = _first_panel(problem, lengths)
    ways = Way(_sliced(first), bfloat16, "sm90"), Way(first, float32, "portable")
    if not is_quicker(*ways, program.card, config, margin=_MARGIN):
        return []
    program.reasons.append("Each float32 is cut into three bfloat16 slices that add up to it, for the tensor cores.")
    if first is problem:
        return [ways[0].problem]
    spans = (
        [range(start, min(start + length, whole)) for start in range(0, whole, length)]
        for whole, length in zip(problem.c.shape, lengths, strict=True)
    )
    panels = [_sliced(problem.part(it)) for it in itertools.product(*spans)]
    program.reasons.append(f"The result is made in {len(panels)} panels, so that the slices keep to {room:,} bytes.")
    return panels


def _sliced(problem: Problem) -> Problem:
    return replace(problem, a=Sliced.of(problem.a), b=Sliced.of(problem.b), promotion=Promotion(STEP))


def _first_panel(problem: Problem, lengths: list[int]) -> Problem:
    return problem if tuple(lengths) == problem.c.shape else problem.part([range(length) for length in lengths])


def _panel_shape(problem: Problem, room: int) -> list[int] | None:
    """The larger operand is halved until both fit, first along its batch. None if they never do."""
    shape, lengths = problem.c.shape, list(problem.c.shape)
    can_cut = problem.batching.plan.is_static and not (problem.epilogue and problem.epilogue.reduced)
    while True:
        panel = _first_panel(problem, lengths)
        of_a, of_b = Sliced.of(panel.a).slices_bytes("a"), Sliced.of(panel.b).slices_bytes("b")
        if of_a + of_b <= room:
            return lengths
        larger, lines = (panel.a, -2) if of_a > of_b else (panel.b, -1)
        batch = larger.matrix.without_broadcast_batch().shape[:-2]
        axis = next((axis for axis, length in enumerate(batch) if length > 1), lines)
        half = round_up(ceil_div(lengths[axis], 2), _PANEL_LINES if axis == lines else 1)
        if not can_cut or half >= lengths[axis] or 2 * math.prod(map(ceil_div, shape, lengths)) > _MOST_PANELS:
            return None
        lengths[axis] = half
