"""Adds up the partial sums that an earlier kernel left for each column."""

from __future__ import annotations

from nbkern.kernels.arrays.plan import AddTotals
from nbkern.ops.arrays.reductions import launch_reduction
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.dtypes import float32
from nbkern.plan.program import Work
from nbkern.plan.strided import StridedAccess
from nbkern.plan.view import View

_MOST_PARTS = 2560  # that one block adds up. A reduction shares more of them out, for a second launch


def add_totals(program: ProgramBuilder, parts: View, totals: View) -> None:
    """`parts` is (parts, columns), and comes from `program.matrices`."""
    count, columns = parts.shape
    if count > _MOST_PARTS or parts.dtype != float32:
        launch_reduction(program, "sum", parts, (0,), totals, parts.dtype, parts.dtype)
        return
    views = {"parts": parts, "totals": totals.with_axis(0)}
    arguments = {name: StridedAccess(it.dtype, batch_axes=0).argument(it) for name, it in views.items()}
    blocks, work = ceil_div(columns, AddTotals.COLUMNS), Work(bytes_moved=count * columns * parts.dtype.itemsize)
    program.launch("arrays.add_totals", AddTotals(totals.dtype), blocks, arguments, "add up the columns' parts", work)
