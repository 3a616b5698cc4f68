"""The operations that follow a sum which tasks have made in parts: adding those, and what waited for the total."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nbkern.launch.entry import Operation, run
from nbkern.ops.arrays import astype
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.functions.marked import Binding, bind, with_operands
from nbkern.ops.functions.roles import EPILOGUE
from nbkern.ops.gemm.broadcast import BroadcastShapes
from nbkern.ops.gemm.dispatch import run_alone
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.partial_sums import plan_add
from nbkern.ops.gemm.planner import outputs_of, start_program
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.topk.selection import Wanted, select_scores
from nbkern.ops.layers.functions import biased
from nbkern.plan.dtypes import DType, int32
from nbkern.plan.layout import Layout
from nbkern.plan.program import Program, Request
from nbkern.plan.tiles import BATCH_AXES


class Sides(NamedTuple):
    """Whether a product has these axes, which a vector operand leaves out."""

    rows: bool
    columns: bool

    def of(self, shape: Sequence[Any]) -> BroadcastShapes:
        batch = len(shape) - self.rows - self.columns
        return BroadcastShapes(
            tuple(shape[:batch]), tuple(shape[batch:][: self.rows]), tuple(shape[batch + self.rows :])
        )


def add_up(parts: Sequence[Any]) -> Any:
    """Of contiguous device arrays, in order. They stay as they are, since Dask may run the task again."""
    total = astype(parts[0], parts[0].dtype)
    for part in parts[1:]:
        run(_ADD, (part,), total)
    return total


def rounded(total: Any, dtype: DType) -> Any:
    return total if total.dtype == dtype.numpy else astype(total, dtype)


def through_epilogue(total: Any, sides: Sides, epilogue: Any, stored: DType) -> Any:
    own, operands = bind(epilogue, EPILOGUE)
    return run(_EPILOGUE, (total,), None, (sides, stored, own), None, None, operands)


def best_of(total: Any, sides: Sides, wanted: Wanted, bias: Any = None, epilogue: Any = None) -> tuple[Any, Any]:
    """`gemm_topk` of sums that are there already."""
    own, operands = bind(epilogue, EPILOGUE)
    values, indices = run(_BEST, (total,), None, (sides, wanted, biased, own), None, None, {"bias": bias, **operands})
    return values, indices


class _EpilogueKeywords(NamedTuple):
    sides: Sides
    stored: DType
    epilogue: Binding


class _BestKeywords(NamedTuple):
    sides: Sides
    wanted: Wanted
    built_in: Binding
    epilogue: Binding | None


def _plan_epilogue(request: Request) -> Program:
    total, (sides, stored, epilogue) = request.inputs[0], request.settings
    shapes = sides.of(total.shape)
    program = start_program(request, shapes, epilogue, stored, total.dtype)
    fused = replace(
        shapes.attach(program, epilogue), outputs=tuple(outputs_of(program, shapes, program.result, epilogue))
    )
    if any(it.layout.size for it in program.results):
        run_alone(program, shapes.spread(program.inputs[0]), fused, total.dtype, "run the epilogue on the total")
    return program.finish("portable")


def _plan_best(request: Request) -> Program:
    total, (sides, wanted, built_in, own) = request.inputs[0], request.settings
    shapes = sides.of(total.shape)
    best = replace(shapes, columns=(wanted.k,))
    program = ProgramBuilder(
        request, Layout.contiguous(best.shape(), total.dtype), [Layout.contiguous(best.shape(), int32)]
    )
    score = shapes.attach(program, built_in)
    score = score.then(shapes.attach(program, own)) if own else score
    if total.size:
        sums, score = shapes.spread(program.inputs[0]), replace(score, outputs=tuple(map(best.spread, program.results)))
        problem = Problem(Operand(sums), Operand(sums), sums, score).with_merged_batch()
        with program.over_batches(problem.views, len(problem.batch), BATCH_AXES) as views:
            problem = problem.with_views(views)
            select_scores(program, problem, wanted, problem.c)
    return program.finish("portable")


_ADD = Operation("add", ("part",), plan_add, updates_out=True)
_EPILOGUE = Operation("epilogue", ("total",), with_operands(_plan_epilogue), _EpilogueKeywords)
_BEST = Operation("gemm_topk", ("total",), with_operands(_plan_best), _BestKeywords)
