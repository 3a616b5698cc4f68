"""Plans the scratch that holds what is known of each query, and the launches that write it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from nbkern.kernels.attention.backward.passes_plan import Prepare, Shrink, SinkGradient, SumsPlan, Totals
from nbkern.kernels.attention.backward.plan import MARK_BYTES, Gradient, RowStatsPlan
from nbkern.ops.attention.heads import per_head_argument
from nbkern.ops.attention.launches import Arguments, readable, scheduler_argument
from nbkern.ops.attention.problem import Problem
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.dtypes import bfloat16, float32, sum_dtype
from nbkern.plan.layout import Layout
from nbkern.plan.program import NOWHERE, Work, numbered
from nbkern.plan.strided import has_vectors, strided
from nbkern.plan.tiles import CHUNK
from nbkern.plan.view import View

_MOST_HEADROOM = 8  # more would cost the lse its last bits


@dataclass(frozen=True)
class Scratch:
    """With the launch arguments for `RowStats`, `Marks`, `DqSums` and the `TileScheduler` whose tiles they have."""

    plan: RowStatsPlan
    entries: View
    sums_bytes: int
    stats: Arguments
    marks: Arguments
    dq_sums: Arguments
    scheduler: Arguments
    gain: float

    @classmethod
    def of(cls, program: ProgramBuilder, problem: Problem, kernel: Gradient, adds_dq: bool) -> Scratch:
        plan = kernel.stats
        scheduler = scheduler_argument(problem, plan.rows)
        layout = Layout.contiguous((scheduler["units"], plan.planes, plan.rows), plan.dtype)
        entries_bytes, sums_bytes = layout.span[1], scheduler["units"] * SumsPlan.entry_bytes * adds_dq
        marks_bytes = scheduler["units"] * MARK_BYTES * plan.may_overflow
        pointer = program.buffer(entries_bytes + marks_bytes)  # one buffer takes less host time than two
        pitches = numbered(scheduler["tiles"] * math.prod(problem.q.shape[axis:3]) for axis in (3, 2, 1))
        stats = {"pointer": pointer, "pitches": pitches, "headroom": float(_headroom(problem))}
        dq_sums = {
            "pointer": program.buffer(sums_bytes) if adds_dq else NOWHERE,
            "pitches": pitches,
            "columns": kernel.dim,
        }
        marks = {"pointer": replace(pointer, offset=entries_bytes) if plan.may_overflow else NOWHERE}
        return cls(plan, View(pointer, layout), sums_bytes, stats, marks, dq_sums, scheduler, gain_of(problem))

    @property
    def tiles(self) -> int:
        return self.entries.shape[0]

    @property
    def arguments(self) -> Arguments:
        return {"stats": self.stats, "marks": self.marks, "dq_sums": self.dq_sums, "scheduler": self.scheduler}


def gain_of(problem: Problem) -> float:
    """What every sum lacks: the headroom that was taken from the weights, and dropout's gain."""
    return 2.0 ** _headroom(problem) * problem.gain


def _headroom(problem: Problem) -> int:
    """In bits. The sums lack the scale, so in the types with float32's range they could overflow where dk fits."""
    if problem.q.dtype not in (bfloat16, float32):
        return 0
    return min(max(1 - math.frexp(problem.scale)[1], 0), _MOST_HEADROOM)


def columns_argument(program: ProgramBuilder, problem: Problem, grad_lse: View | None) -> Arguments:
    """The lse and its gradient."""

    def column(view: View, name: str) -> Arguments:
        return strided(readable(program, view.with_axis(-1), name, by_elements=True))

    assert problem.lse is not None
    lse = column(problem.lse, "lse")
    return {"lse": lse, "grad_lse": column(grad_lse, "grad_lse") if grad_lse else lse | {"columns": 0}}


def prepare(
    program: ProgramBuilder,
    problem: Problem,
    scratch: Scratch,
    grad_out: View,
    columns: Arguments,
    totals: Totals | None,
    operands: Arguments,
) -> None:
    """The `operands` are for the totals."""
    out = readable(program, problem.out, "out", by_elements=True)
    arguments = {
        "grad_out": strided(grad_out),
        "out": strided(out),
        **columns,
        "totals": operands,
        "kept_share": 1 / problem.gain,
        **scratch.arguments,
    }
    vec = (
        CHUNK // 2 if out.dtype.bits == 16 and has_vectors(grad_out, CHUNK // 2) and has_vectors(out, CHUNK // 2) else 1
    )
    kernel = Prepare(out.dtype, vec, scratch.plan, scratch.sums_bytes > 0, totals, problem.dropout is not None)
    effort = Work(bytes_moved=2 * out.layout.size * out.dtype.itemsize + scratch.sums_bytes)
    program.launch("attention.backward.prepare", kernel, scratch.tiles, arguments, "sum grad_out * out", effort)


def totals_argument(problem: Problem, scorer: Arguments, lse_is_own: bool) -> Arguments:
    """Unless the caller says so, an lse counts as these keys' own only if it differs from that in its last bit."""
    tolerance = math.inf if lse_is_own else float(np.finfo(sum_dtype(problem.q.dtype).name).eps)
    arrays = {"q": strided(problem.q), "k": strided(problem.keys.k), "sinks": per_head_argument(problem.sinks)}
    return arrays | {"scorer": scorer, "tolerance": tolerance}


def sum_for_sinks(program: ProgramBuilder, problem: Problem, scratch: Scratch, gradient: View) -> None:
    """The gradient is (batch, batch, heads)."""
    assert problem.sinks is not None
    kernel, target = SinkGradient(scratch.plan, problem.sinks.dtype, gradient.dtype), gradient.with_axis(-1)
    arguments: Arguments = {"sinks": per_head_argument(problem.sinks), "gradient": strided(target.with_axis(-1))}
    arguments |= {"gain": scratch.gain, **scratch.arguments}
    purpose, effort = "sum the sinks' gradient", Work(bytes_moved=scratch.entries.layout.span[1])
    program.launch("attention.backward.sinks", kernel, gradient.layout.size, arguments, purpose, effort)


def shrink(program: ProgramBuilder, scratch: Scratch) -> None:
    kernel, blocks = Shrink(scratch.plan, scratch.sums_bytes > 0), min(scratch.tiles, 2 * program.card.sms)
    purpose = "shrink the weights if float16 overflowed"
    program.launch("attention.backward.shrink", kernel, blocks, scratch.arguments, purpose, Work())
