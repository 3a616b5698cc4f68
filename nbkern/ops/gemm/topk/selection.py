"""Plans the search for each row's best: among its groups, or among its scores."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from nbkern.kernels.gemm.topk.plan import SMALL_TEAM, THREADS, Select
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import version_of
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.layers.functions import biased
from nbkern.plan.arithmetic import MAX_COUNT, MAX_LENGTH, ceil_div, divisors
from nbkern.plan.block import WARP
from nbkern.plan.fusion import FunctionPlan
from nbkern.plan.program import Work
from nbkern.plan.strided import strided
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.view import View

_INSTRUCTIONS = 25  # for each sum; a round takes as many in each thread, twice over
_LEAST_TO_LIST = 20  # of k. Fewer rounds are quicker than a shortlist


class Wanted(NamedTuple):
    k: int
    largest: bool
    softmax: bool


def select_groups(program: ProgramBuilder, bests: View, wanted: Wanted, chosen: View) -> None:
    """From each group's best score, it fills the first k columns of `chosen` with the groups that hold a row's best."""
    indices = chosen.restrided((*chosen.shape[:-1], wanted.k), chosen.strides)
    as_they_are = Fused(version_of(biased), (None,), (_no_rows(indices), indices))
    _launch(program, as_they_are, wanted._replace(softmax=False), bests, None, bests.shape[-1], "choose the groups")


def select_scores(
    program: ProgramBuilder, problem: Problem, wanted: Wanted, sums: View, groups: View | None = None
) -> None:
    """`sums` are all the problem's, or those of each row's `groups`, side by side."""
    assert problem.epilogue is not None
    _launch(program, problem.epilogue, wanted, sums, groups, problem.sizes[1], "select the best")


def _launch(
    program: ProgramBuilder, score: Fused, wanted: Wanted, sums: View, groups: View | None, columns: int, purpose: str
) -> None:
    (values, indices), (*outer, length), dtype = score.stored, sums.shape, sums.dtype
    rows = math.prod(outer)
    if rows > MAX_COUNT:
        raise ValueError(f"The matrices have {rows:,} rows in all, and {MAX_COUNT:,} is the most; split the call.")
    lists = wanted.k >= _LEAST_TO_LIST
    team = _team(rows, length, lists, program.card.sms)
    operands = tuple(it and replace(it, vec=1) for it in score.as_epilogue().operands)
    plan = Select(dtype, FunctionPlan(score.user, operands), team)
    scores = {
        "function": score.argument(),
        "order": {"flip": 0 if wanted.largest else 2**dtype.bits - 1},
        "sums": strided(sums),
        "groups": strided(groups or _no_rows(indices)),
        "group_bits": (length // groups.shape[-1] - 1 if groups else MAX_LENGTH).bit_length(),
        "columns": columns,
    }
    arguments = {"scores": scores, "values": strided(values), "indices": strided(indices), "softmax": wanted.softmax}
    arguments |= {"lists": lists, "rows": rows, "shape": divisors(outer, BATCH_AXES)}
    instructions = rows * (length + 2 * wanted.k * team) * (_INSTRUCTIONS + plan.function.cost)
    work = Work(scalar_multiply_adds=instructions, bytes_moved=sums.layout.size * dtype.itemsize)
    program.launch("gemm.topk.select", plan, ceil_div(rows, THREADS // team), arguments, purpose, work)


def _team(rows: int, length: int, lists: bool, sms: int) -> int:
    """A smaller one takes fewer instructions for a row, and a larger one waits less where rows are few.

    Only a block has a shortlist.
    """
    if length > (2048 if rows >= 4 * sms else 64 if lists else 512):
        return THREADS
    return SMALL_TEAM if length <= 256 and rows >= 16 * sms else WARP


def _no_rows(matrices: View) -> View:
    """A kernel reads zeros from them, and writes nothing."""
    return matrices.restrided((*matrices.shape[:-2], 0, matrices.shape[-1]), matrices.strides)
