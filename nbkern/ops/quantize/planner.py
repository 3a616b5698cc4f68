"""From a call of `quantize` to its launches."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from nbkern.kernels.quantize.plan import Quantize, Side
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.quantize.choice import choose
from nbkern.ops.quantize.problem import Problem
from nbkern.ops.quantize.shapes import target_dtype
from nbkern.ops.repack import copy
from nbkern.ops.scale_blocks import BlockShape, read_block, scales_shape
from nbkern.plan.arithmetic import ceil_div, divisor, divisors
from nbkern.plan.dtypes import float32, int32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request, Work
from nbkern.plan.strided import StridedAccess
from nbkern.plan.view import View

_PURPOSES = {
    "whole": "measure and round each block",
    "strip": "measure and round each strip of blocks",
    "measure": "measure the blocks",
    "round": "round the values",
}


def plan_quantize(request: Request) -> Program:
    (dtype, given_block), (layout,) = request.settings, request.inputs
    target = target_dtype(layout, dtype)
    block = None if given_block is None else read_block(given_block, "block")
    if block and len(layout.shape) < 2:
        raise ValueError(
            f"x has shape {layout.shape}, and a block needs two axes; pass x.reshape(1, -1), or block=None."
        )
    scales_layout = Layout.contiguous(scales_shape(layout.shape, block) if block else (), float32)
    program = ProgramBuilder(request, Layout.contiguous(layout.shape, target), [scales_layout])
    (x,), values, (scales,) = program.inputs, program.result, program.further
    if layout.size:
        if request.out_overlaps_input:
            values = program.contiguous(values.shape, target)
        _quantize(program, x, values, scales, block)
        if request.out_overlaps_input:
            copy(program, values, program.result, "copy the values to their place")
    elif scales_layout.size:
        program.reasons.append("The blocks are empty, so each gets the scale of a single zero.")
        zero, unused = program.contiguous((1,), x.dtype), program.contiguous((scales_layout.size, 1), target)
        copy(program, None, zero, "write a zero")
        _quantize(program, zero.broadcast_to(unused.shape), unused, scales.restrided(unused.shape, (4, 4)), (1, 1))
    return program.finish("portable")


def _quantize(program: ProgramBuilder, x: View, values: View, scales: View, block: BlockShape | None) -> None:
    problem = Problem.of(x, values, scales, block)
    plan = choose(problem, program.card)
    if plan.across.vec == 1:
        program.reasons.append("The dtype, layouts or block allow no vectors of 8 elements, so they move one by one.")
    results = {"values": problem.values, "scales": problem.scales}
    if plan.stage != "measure":
        program.reasons.append("A team of threads holds a whole block, so x is read once.")
        _launch(program, plan, problem, results)
        return
    program.reasons.append("A block is more than a team of threads can hold, so x is read twice.")
    cleared = program.contiguous(scales.shape, int32)
    copy(program, None, cleared, "clear the blocks' magnitudes")
    claims = {"claims": cleared.restrided(problem.scales.shape, problem.scales.strides)}
    _launch(program, plan, problem, claims)
    _launch(program, replace(plan, stage="round"), problem, results | claims)


def _launch(program: ProgramBuilder, plan: Quantize, problem: Problem, others: dict[str, View]) -> None:
    *batch, rows, columns = problem.x.shape
    down, row_cut = _cut(plan.down, rows, problem.block[0])
    across, column_cut = _cut(plan.across, columns, problem.block[1])
    access = StridedAccess(plan.target, batch_axes=plan.source.batch_axes)
    arguments = {name: access.argument(view) for name, view in {"x": problem.x, **others}.items()}
    tiles = (*batch, down, across)
    arguments["cells"] = {"tiles": divisors(tiles, access.batch_axes + 1), "rows": row_cut, "columns": column_cut}
    work = Work(bytes_moved=problem.x.layout.size * (problem.x.dtype.itemsize + ("values" in others)))
    program.launch("quantize.kernels", plan, math.prod(tiles) * plan.cluster, arguments, _PURPOSES[plan.stage], work)


def _cut(side: Side, length: int, block: int) -> tuple[int, dict[str, Any]]:
    """The tiles along an axis, and the argument for its `Cut`."""
    block *= side.scales
    parts = ceil_div(block, side.cell)
    cells = length // block * parts + ceil_div(length % block, side.cell)
    return ceil_div(cells, side.teams), {"block": block, "parts": divisor(parts)}
