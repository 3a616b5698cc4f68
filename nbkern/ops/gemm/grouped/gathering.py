"""The gradient of a gathered operand: each row gets the sum of the terms whose index names it."""

from __future__ import annotations

from typing import Any, cast

from nbkern.kernels.grouped.plan import AddRows
from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays.mapping import clear, convert
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.grouped.planner import readable_counts
from nbkern.ops.repack import made_plain
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.strided import has_vectors
from nbkern.plan.tiles import CHUNK
from nbkern.runtime.dtypes import as_dtype


def add_rows(terms: Any, indices: Any, rows: int, dtype: Any, stream: Any = None) -> Any:
    """`terms` is a matrix of float32 or float64, and they are added in that type. A bad index adds nothing."""
    return run(_ADD_ROWS, (terms, indices), None, (dtype,), stream, None, {"rows": rows})


def _plan(request: Request) -> Program:
    (layout, _), rows = request.inputs, cast(int, dict(request.scalars)["rows"])
    shape, real = (rows, layout.shape[1]), layout.dtype
    program = ProgramBuilder(request, Layout.contiguous(shape, as_dtype(request.settings[0], "dtype")))
    if not program.result.layout.size:
        return program.finish("portable")
    sums = program.result if program.result.dtype == real else program.contiguous(shape, real)
    clear(program, sums, "clear the sums")
    if layout.size:
        terms = made_plain(program, program.named["terms"], "terms")
        indices, vec = readable_counts(program, program.named["indices"], "indices"), CHUNK // real.itemsize
        plan = AddRows(real, indices.dtype, vec if has_vectors(terms, vec) else 1)
        span = ceil_div(rows, program.card.sms * plan.RESIDENT_BLOCKS)
        arguments = {"terms": terms, "indices": indices, "sums": sums, "span": span}
        work = Work(bytes_moved=3 * layout.size * real.itemsize)
        program.launch("grouped.add_rows", plan, ceil_div(rows, span), arguments, "add the rows", work)
    if sums != program.result:
        convert(program, sums, program.result, "round the sums")
    return program.finish("portable")


_ADD_ROWS = Operation("add_rows", ("terms", "indices"), _plan)
