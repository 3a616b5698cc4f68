"""Decides whether a float32 product goes to Hopper's tensor cores in slices, and keeps the slices' scratch bounded."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import cast

from nbkern.kernels.gemm.plan import Promotion, Side
from nbkern.kernels.gemm.slices_plan import STEP
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.choice import Way, is_quicker
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.sliced import Sliced
from nbkern.ops.gemm.operands.unfolded import SlicedUnfolded, Unfolded
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.dtypes import bfloat16, float32
from nbkern.plan.tiles import suits_tma_stores
from nbkern.plan.traced import most

MOST_BYTES = 1 << 30  # of scratch at a time
_MOST_PANELS = 1024
_PANEL_LINES = 128  # a panel's rows and columns are whole tiles
_FEWEST_TERMS = 64  # with fewer, the tensor cores' truncation could lose as much as a plain float32 sum does
_MARGIN = 1.15  # by which the slices must be expected to win, since their rates in the cost model are not fitted
_ONLY_IF_ASKED = 1e30  # a margin by which they win only if the config does not fit the portable kernel


def sliced_panels(program: ProgramBuilder, problem: Problem, config: GemmConfig) -> list[Problem]:
    """Parts of the result, to be made in turn. There are none if the portable kernel should make it."""
    if not (_can_slice(problem.a, "a") and _can_slice(problem.b, "b")):
        return []
    room, margin = program.room_for(MOST_BYTES), _MARGIN
    lengths = _panel_shape(problem, room) if problem.sizes[2] >= _FEWEST_TERMS else None
    if lengths is None:
        if config == GemmConfig():
            return []
        lengths, margin = list(problem.c.shape), _ONLY_IF_ASKED
    first = _first_panel(problem, lengths)
    count = 1 if first is problem else _count(problem, lengths)
    ways = Way(_sliced(first), bfloat16, "sm90"), Way(problem, float32, "portable")
    if not is_quicker(*ways, program.card, config, margin=margin * count):
        return []
    program.reasons.append("Each float32 is cut into three bfloat16 slices that add up to it, for the tensor cores.")
    if first is problem:
        return [ways[0].problem]
    spans = (
        [range(start, min(start + length, whole)) for start in range(0, whole, length)]
        for whole, length in zip(problem.c.shape, lengths, strict=True)
    )
    program.reasons.append(f"The result is made in {count} panels, so that their scratch keeps to {room:,} bytes.")
    return [_sliced(problem.part(it)) for it in itertools.product(*spans)]


def _sliced(problem: Problem) -> Problem:
    a = SlicedUnfolded.of(problem.a) if isinstance(problem.a, Unfolded) else Sliced.of(problem.a)
    return replace(problem, a=a, b=Sliced.of(problem.b), promotion=Promotion(STEP))


def _can_slice(operand: Operand, side: Side) -> bool:
    return side == "a" and operand.can_slice if isinstance(operand, Unfolded) else operand.suits_tensor_cores(float32)


def _first_panel(problem: Problem, lengths: list[int]) -> Problem:
    return problem if tuple(lengths) == problem.c.shape else problem.part([range(length) for length in lengths])


def _count(problem: Problem, lengths: list[int]) -> int:
    """Of the panels."""
    return math.prod(map(ceil_div, problem.c.shape, lengths))


def _panel_shape(problem: Problem, room: int) -> list[int] | None:
    """What takes the most scratch is halved until all fits, first along its batch. None if it never does."""
    lengths = list(problem.c.shape)
    can_cut = problem.batching.plan.is_static and problem.a.is_strided
    can_cut &= not (problem.epilogue and problem.epilogue.reduced)
    # Results that TMA cannot store are made in scratch.
    per_element = sum(c.dtype.itemsize for c in problem.stored) * (not all(map(suits_tma_stores, problem.stored)))
    while True:
        panel = _sliced(_first_panel(problem, lengths))
        of_a, of_b = cast(Sliced, panel.a).scratch_bytes("a"), cast(Sliced, panel.b).scratch_bytes("b")
        of_c = per_element * panel.c.without_broadcast_batch().layout.size
        if of_a + of_b + of_c <= room:
            return lengths
        if of_c > most(of_a, of_b):
            largest, lines = panel.c, -2 if lengths[-2] > lengths[-1] else -1
        else:
            largest, lines = (panel.a.matrix, -2) if of_a > of_b else (panel.b.matrix, -1)
        batch = largest.without_broadcast_batch().shape[:-2]
        axis = next((axis for axis, length in enumerate(batch) if length > 1), lines)
        half = round_up(ceil_div(lengths[axis], 2), _PANEL_LINES if axis == lines else 1)
        if not can_cut or half >= lengths[axis] or 2 * _count(problem, lengths) > _MOST_PANELS:
            return None
        lengths[axis] = half
