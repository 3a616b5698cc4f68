"""Plans the launches of a chosen tiled product: repacking, the product, and adding up partial sums."""

from __future__ import annotations

from typing import Any

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.matmul.choice import Choice
from nbkern.ops.repack import copy, repacked
from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.dtypes import stored_dtype
from nbkern.plan.gemm import Combine, HopperGemm, sum_dtype
from nbkern.plan.program import Pointer, Work
from nbkern.plan.strided import StridedAccess, has_runs
from nbkern.plan.tiles import TmaAccess
from nbkern.plan.view import View


def plan(program: ProgramBuilder, choice: Choice) -> None:
    kernel, division, problem, fit = choice.kernel, choice.division, choice.problem, choice.fit
    tiling, dtype = kernel.tiling, stored_dtype(kernel.dtype)
    program.reasons += choice.reasons
    a, b, c = problem.a, problem.b, problem.c
    a_name, b_name = "ba" if choice.config.swap else "ab"
    if fit.repacks_a:
        a = repacked(program, a, dtype, kernel.a_major, f"repack {a_name} as aligned {dtype}")
    if fit.repacks_b:
        b = repacked(program, b, dtype, kernel.b_major, f"repack {b_name} as aligned {dtype}")
    if fit.repacks_c(kernel):
        c = program.matrices(c.shape, c.dtype)

    sums = sum_dtype(kernel.dtype)
    partial_bytes = division.partial_slots * tiling.cluster * tiling.rows * tiling.columns * sums.itemsize
    shared: dict[str, dict[str, Any]] = {
        "partials": {"pointer": program.buffer(partial_bytes) if partial_bytes else Pointer(c.pointer.buffer)},
        "schedule": division.argument(tiling, c.shape),
    }
    accesses = (kernel.a, kernel.b, kernel.c) if isinstance(kernel, HopperGemm) else (None, None, None)
    arrays = {name: _argument(access, view) for name, access, view in zip("abc", accesses, (a, b, c), strict=True)}
    steps = division.patches * tiling.cluster * division.steps
    multiply_adds = steps * tiling.rows * tiling.columns * tiling.depth
    moved = steps * (tiling.rows + tiling.columns) * tiling.depth * dtype.itemsize + c.layout.size * c.dtype.itemsize
    unit = {"sm90": "tensor", "sm80": "warp", "portable": "scalar"}[choice.path]
    work = Work(bytes_moved=moved, **{f"{unit}_multiply_adds": multiply_adds})
    program.launch(f"gemm.{choice.path}", kernel, choice.blocks, arrays | shared, "multiply", work)

    if partial_bytes:
        combine = Combine(sums, c.dtype, has_runs(c, Combine.RUN))
        per_tile = ceil_div(tiling.rows * tiling.columns, Combine.THREADS * Combine.RUN)
        blocks = division.shared_patches * tiling.cluster * per_tile
        arguments = {name: fields | {"tiling": vars(tiling)} for name, fields in shared.items()}
        arguments |= {"c": _argument(None, c), "blocks_per_tile": divisor(per_tile), "columns": divisor(tiling.columns)}
        program.launch("gemm.combine", combine, blocks, arguments, "add the partial sums", Work(0, 0, partial_bytes))
    if fit.repacks_c(kernel):
        copy(program, c, problem.c, "repack the result")


def _argument(access: TmaAccess | StridedAccess | None, view: View) -> dict[str, Any]:
    return (access or StridedAccess(view.dtype)).argument(view)
