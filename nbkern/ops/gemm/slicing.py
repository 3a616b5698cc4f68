"""Decides whether and how a float32 product goes to Hopper's tensor cores in slices, and keeps its scratch bounded.

Scratch is 6 bytes for each element of an operand that a pass cuts, and the copies that TMA needs. Beyond the bound, the
result is made in panels, or without the pass. K is not cut, nor is a product with groups or a reduction: those whose
copies do not fit stay portable. A call for whose scratch the GPU has no room is planned again with neither.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from nbkern.kernels.gemm.plan import Promotion, Side
from nbkern.kernels.gemm.plan.slices import STEP
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.choice import Way, is_quicker
from nbkern.ops.gemm.config import GemmConfig
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.sliced import Sliced, slices_shape
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.dtypes import bfloat16, float32
from nbkern.plan.strided import is_plain
from nbkern.plan.tiles import suits_tma_stores
from nbkern.plan.traced import most

MOST_BYTES = 1 << 30  # of scratch at a time
_MOST_PANELS = 1024
_PANEL_LINES = 128  # a panel's rows and columns are whole tiles
_FEWEST_TERMS = 16  # with fewer, the tensor cores' truncation loses more than a plain float32 sum does
_FEWEST_SUMS = 256  # in a matrix, for a tile to beat dot products
_FEWEST_USES = 512  # of each element, for a pass to have a chance
_MARGIN = 0.8  # on the slices' time, since their error is lower than the portable kernel's
_ONLY_IF_ASKED = 1e30  # a margin by which they win only if the config does not fit the portable kernel


def beats_dots(problem: Problem) -> bool:
    rows, columns, terms = problem.sizes
    return rows > 1 and columns > 1 and rows * columns >= _FEWEST_SUMS and terms >= _FEWEST_TERMS


def sliced_panels(program: ProgramBuilder, problem: Problem, config: GemmConfig) -> list[Problem]:
    """Parts of the result, to be made in turn. There are none if the portable kernel should make it."""
    if not problem.b.suits_tensor_cores(float32):
        return []
    sliced, terms = _promoted(problem, config), problem.sizes[2]
    room, margin = most(program.room_for(MOST_BYTES), 0), _MARGIN
    lengths = _panel_shape(sliced, room) if terms >= _FEWEST_TERMS else None
    if lengths is None:
        if config == GemmConfig():
            return []
        lengths, margin = list(problem.c.shape), _ONLY_IF_ASKED
    portable = Way(problem, float32, "portable")
    if not is_quicker(_first(sliced, lengths), portable, program.card, config, margin=margin * _count(sliced, lengths)):
        return []
    if (passed := _with_pass(sliced)) and (its := _panel_shape(passed, room)):
        margin = _count(passed, its) / _count(sliced, lengths)
        if is_quicker(_first(passed, its), _first(sliced, lengths), program.card, config, margin=margin):
            sliced, lengths = passed, its
    program.reasons.append("Each float32 is cut into three bfloat16 slices that add up to it, for the tensor cores.")
    if tuple(lengths) == problem.c.shape:
        return [sliced]
    spans = (
        [range(start, min(start + length, whole)) for start in range(0, whole, length)]
        for whole, length in zip(problem.c.shape, lengths, strict=True)
    )
    count = _count(problem, lengths)
    program.reasons.append(f"The result is made in {count} panels, so that their scratch keeps to {room:,} bytes.")
    return [sliced.part(it) for it in itertools.product(*spans)]


def _promoted(problem: Problem, config: GemmConfig) -> Problem:
    """A short sum errs little in plain float32, so the tensor cores may add up only one instruction's terms."""
    is_short = problem.sizes[2] < STEP and not (config.tile and config.tile[2:] == (STEP,))
    return replace(problem, promotion=Promotion(_FEWEST_TERMS if is_short else STEP))


def _with_pass(problem: Problem) -> Problem | None:
    """With the smaller operand cut beforehand, if many tiles would otherwise each cut it."""
    if not problem.batching.plan.is_static or problem.promotion != Promotion(STEP):
        return None
    of_a, of_b = (it.matrix.without_broadcast_batch().layout.size for it in (problem.a, problem.b))
    side, size = ("a", of_a) if of_a < of_b and problem.can_swap else ("b", of_b)
    operand = getattr(problem, side)
    if type(operand) is not Operand or problem.c.layout.size * problem.sizes[2] < _FEWEST_USES * size:
        return None
    return replace(problem, **{side: Sliced(operand.matrix)})  # type: ignore[arg-type]


def _first(problem: Problem, lengths: list[int]) -> Way:
    """Of the panels."""
    is_whole = tuple(lengths) == problem.c.shape
    return Way(problem if is_whole else problem.part([range(length) for length in lengths]), float32, "sm90")


def _count(problem: Problem, lengths: list[int]) -> int:
    """Of the panels."""
    return math.prod(map(ceil_div, problem.c.shape, lengths))


def _scratch_bytes(operand: Operand, side: Side) -> int:
    """Of its slices, and of a copy that they or TMA need."""
    matrix = operand.matrix.without_broadcast_batch()
    if not isinstance(operand, Sliced):
        return float32.bytes_of(matrix.layout.size) if operand.fit(side, float32, "sm90").repacks else 0
    copied = 0 if matrix.dtype == float32 and is_plain(matrix) else float32.bytes_of(matrix.layout.size)
    return copied + bfloat16.bytes_of(math.prod(slices_shape(matrix if side == "a" else matrix.mT)))


def _panel_shape(problem: Problem, room: int) -> list[int] | None:
    """What takes the most scratch is halved until all fits, first along its batch. None if it never does."""
    lengths = list(problem.c.shape)
    can_cut = problem.batching.plan.is_static and problem.a.is_strided and problem.b.is_strided
    can_cut &= not (problem.epilogue and problem.epilogue.reduced)
    # Results that TMA cannot store are made in scratch.
    per_element = sum(c.dtype.itemsize for c in problem.stored if not (suits_tma_stores(c) or suits_tma_stores(c.mT)))
    while True:
        panel = _first(problem, lengths).problem
        of_a, of_b = _scratch_bytes(panel.a, "a"), _scratch_bytes(panel.b, "b")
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
