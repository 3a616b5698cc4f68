"""Plans the launches that find the lines which hold NaN and which no score uses, where nothing else tells."""

from __future__ import annotations

from dataclasses import replace

from nbkern.kernels.attention.backward.passes_plan import Screen
from nbkern.ops.attention.backward.row_stats import Scratch
from nbkern.ops.attention.heads import per_head_argument
from nbkern.ops.attention.launches import Arguments, scheduler_argument
from nbkern.ops.attention.problem import Problem
from nbkern.ops.attention.variants import scoring_of
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.dtypes import bool_
from nbkern.plan.program import Work
from nbkern.plan.strided import strided

_LINES = 128  # of a block


def screen_keys(program: ProgramBuilder, problem: Problem, scorer: Arguments) -> Arguments:
    """Gives the argument for the flags."""
    spoilt = program.contiguous((*problem.keys.k.shape[:-1], 1), bool_)
    work = scheduler_argument(problem.with_sides_swapped(), _LINES)
    arguments = {"pairs": _pairs(problem, scorer), "v": strided(problem.keys.v), "spoilt": strided(spoilt)}
    arguments |= {"scheduler": work, "query_scheduler": scheduler_argument(problem, _LINES)}
    purpose, effort = "flag unused keys that hold NaN", Work(bytes_moved=spoilt.layout.size)
    program.launch("attention.backward.screen_keys", _plan(problem), work["units"], arguments, purpose, effort)
    return strided(spoilt)


def screen_queries(
    program: ProgramBuilder, problem: Problem, scratch: Scratch, scorer: Arguments, columns: Arguments
) -> None:
    """`columns` are the arguments for the lse and grad_lse."""
    assert problem.sinks is not None
    kernel = replace(_plan(problem), stats=scratch.plan, sinks=problem.sinks.dtype, rows=scratch.plan.rows)
    arguments = {"pairs": _pairs(problem, scorer), "sinks": per_head_argument(problem.sinks), **columns}
    arguments |= {"kept_share": 1 / problem.gain, **scratch.arguments}
    purpose, effort = "mark keyless queries that hold NaN", Work(bytes_moved=scratch.entries.layout.span[1])
    program.launch("attention.backward.screen_queries", kernel, scratch.tiles, arguments, purpose, effort)


def _plan(problem: Problem) -> Screen:
    scoring = replace(scoring_of(problem, widest_vec=1), has_dropout=False)
    return Screen(problem.q.dtype, scoring, _LINES, 0, 0, 0, False)


def _pairs(problem: Problem, scorer: Arguments) -> Arguments:
    return {"q": strided(problem.q), "k": strided(problem.keys.k), "scorer": scorer}
