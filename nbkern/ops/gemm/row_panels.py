"""Cuts a product that stores no matrix into panels of rows. They take turns in its scratch, which so stays bounded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm import epilogues
from nbkern.ops.gemm.fused import Reduced
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.outer_axes import MOST_REPEATS
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.dtypes import DType
from nbkern.plan.traced import least, most
from nbkern.plan.view import View

Outcome = TypeVar("Outcome")

MOST_BYTES = 2**28  # of a panel's scratch, unless the lowest panel needs more
_LOWEST = 256  # rows: whole tiles, and whole blocks of scales


def height_of(problem: Problem, row_bytes: int) -> int:
    """Of the panels, if each row needs so much scratch. They are about equal, so that the last is not a sliver."""
    rows, tallest = problem.sizes[0], most(MOST_BYTES // most(row_bytes, 1) // _LOWEST, 1) * _LOWEST
    return round_up(ceil_div(rows, most(ceil_div(rows, tallest), 1)), _LOWEST)


def panels(program: ProgramBuilder, problem: Problem, height: int) -> Iterator[Problem]:
    """The scratch that is taken for one is free for the next."""
    rows = problem.sizes[0]
    if rows <= height:
        yield problem
        return
    count = ceil_div(rows, height)
    if count > MOST_REPEATS:
        raise ValueError(
            f"To bound the scratch, {rows:,} rows of {problem.sizes[1]:,} sums would go in {count:,} panels, and "
            f"{MOST_REPEATS:,} is the most; split the rows among several calls."
        )
    program.reasons.append(f"To bound the scratch, the rows go in {count:,} panels of {height:,}.")
    for index in program.in_turn(range(count)):
        said = len(program.reasons)
        yield _rows_of(problem, index * height, least(height, rows - index * height))
        if index:
            del program.reasons[said:]


def reduce_in_panels(
    program: ProgramBuilder, problem: Problem, height: int, dtype: DType, multiply: Callable[[Problem], Outcome]
) -> Outcome:
    """For an epilogue that only reduces, in `dtype`. Each panel's columns are merged into those of the ones before."""
    assert problem.epilogue is not None
    whole, shape, outcomes = problem.epilogue.reduced, (*problem.batch, 2, problem.c.shape[-1]), []
    # By place among the outputs: a row for the panels so far, and one for the present.
    carried = {place: program.matrices(shape, dtype) for place, it in enumerate(whole) if not it.reduction.by_row}
    assert all(whole[place].reduction.fields == 1 for place in carried), "a result must serve as a part"

    def into_row(place: int, row: int, panel: Problem) -> Reduced:
        return replace(whole[place], targets=(carried[place].along(-2, row, 1).broadcast_to(panel.c.shape),))

    for index, panel in enumerate(panels(program, problem, height)):
        assert panel.epilogue is not None
        own = enumerate(panel.epilogue.reduced)
        outputs = [into_row(place, min(index, 1), panel) if place in carried else it for place, it in own]
        outcomes.append(multiply(panel.giving(outputs, panel.epilogue)))
        if index and carried:
            is_last = (index + 1) * height >= problem.sizes[0]
            targets = [whole[place] if is_last else into_row(place, 0, panel) for place in carried]
            epilogues.merge(program, targets, list(carried.values()))
    return outcomes[0]


def _rows_of(problem: Problem, first: int, count: int) -> Problem:
    def cut(view: View) -> View:
        return view.along(-2, first, count)

    a, span = problem.a.map_views(cut), problem.promotion.row_span if problem.promotion else 0
    if problem.a.scales and span > 1:
        a = replace(a, scales=problem.a.scales.along(-2, first // span, ceil_div(count, span)))
    return replace(problem, a=a, c=cut(problem.c), epilogue=problem.epilogue and problem.epilogue.map_views(cut))
