"""Plans the steps that join the parts of a sum which was cut into panels."""

from __future__ import annotations

from nbkern.kernels.repack.plan import THREADS
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.program import Program, Request, Work


def plan_add(request: Request) -> Program:
    """Adds the input to `out`. Both are contiguous, and of one shape and type."""
    (layout,) = request.inputs
    program = ProgramBuilder(request, layout)
    dtype = program.result.parts()[0].dtype
    count = layout.span[1] // dtype.itemsize
    if count:
        arguments = {"part": program.inputs[0].pointer, "total": program.result.pointer, "count": count}
        work = Work(bytes_moved=3 * layout.span[1])
        program.launch(
            "repack.accumulate", dtype, ceil_div(count, THREADS), arguments, "add a panel to the total", work
        )
    return program.finish("portable")


def plan_finish(request: Request) -> Program:
    """Converts the input to `out`."""
    assert request.out is not None
    program = ProgramBuilder(request, request.out)
    if request.out.size:
        copy(program, program.inputs[0], program.result, "store the total as the result")
    return program.finish("portable")
