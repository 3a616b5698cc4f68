"""The parameters of the GEMM kernels."""

from dataclasses import replace
from typing import Any

from nbkern.kernels.gemm.block_scales import BlockScales
from nbkern.kernels.gemm.epilogue import Epilogue
from nbkern.kernels.gemm.grouped import GroupedSchedule
from nbkern.kernels.gemm.normalizer import Normalizer
from nbkern.kernels.gemm.operands import operand_parameters
from nbkern.kernels.gemm.plan import AmpereGemm, Gemm, PortableGemm
from nbkern.kernels.gemm.prologue import Prologue
from nbkern.kernels.gemm.repair import Repair
from nbkern.kernels.gemm.results import Results, StagedOperands
from nbkern.kernels.gemm.row_writer import RowWriter
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.kernels.indexed import IndexedArray
from nbkern.plan.fusion import EpiloguePlan
from nbkern.tile import float32, tfloat32
from nbkern.tile.experimental import (
    DirectWriter,
    DType,
    FragmentLayout,
    GlobalTiles,
    Partials,
    PlannedBlock,
    PlannedSchedule,
    StridedAccess,
    StridedArray,
    Tiling,
    TmaAccess,
    TmaWriter,
    function_dtype,
)


def strided_parameters(plan: AmpereGemm | PortableGemm) -> dict[str, Any]:
    return _parameters(plan, _results(plan, plan.vectorized))


def hopper_parameters(plan: HopperGemm, layout: FragmentLayout) -> dict[str, Any]:
    block, results = PlannedBlock(plan.block), _results(plan, vectorized=False)
    if plan.stages_results:
        layout, warps = replace(layout, warp_columns=plan.result_columns), block.role("consumer").plan.warps
        stagings = [block.scratch(plan.staging_name(stored)) for stored in plan.stored_dtypes]
        kind = RowWriter if plan.is_grouped else TmaWriter
        results = replace(results, writers=tuple(kind(layout, it, warps, plan.defers_stores) for it in stagings))
        if not plan.is_grouped:
            results = replace(results, targets=tuple(GlobalTiles.describe(TmaAccess(it.plan.tile)) for it in stagings))
    if plan.staged:
        sources = tuple(map(GlobalTiles.describe, plan.staged.values()))
        results = replace(results, staged=StagedOperands(block.pipeline("epilogue"), sources, plan.stages))
    if plan.epilogue and plan.epilogue.normalizes:
        cluster = plan.tiling.cluster_columns
        results = replace(results, normalizer=Normalizer(cluster, block.scratch("totals") if cluster > 1 else None))
    return _parameters(plan, results)


def step_parameters(plan: Gemm, layout: FragmentLayout) -> dict[str, Any]:
    """What `a` passes through on its way to the tensor cores, and what their sums pass through afterwards."""
    scales = None
    if promotion := plan.promotion:
        of_rows = _strided(float32, plan.a.has_indexed_scales) if promotion.row_span else None
        scales = BlockScales(
            promotion, layout, plan.parts, of_rows, _strided(float32) if promotion.column_span else None
        )
    repair = Repair(IndexedArray.describe(StridedAccess(float32)), StridedArray.describe(StridedAccess(float32)))
    prologue = Prologue.describe(plan.a.transform, layout, plan.dtype)
    return {"prologue": prologue, "scales": scales, "repair": repair if plan.dtype == tfloat32 else None}


def direct_results(
    stored: tuple[DType, ...], vectorized: bool, epilogue: EpiloguePlan | None, tiling: Tiling, dtype: DType
) -> Results:
    """For threads that store their results themselves. `dtype` is that of the sums."""
    described = Epilogue.describe(epilogue, tiling, function_dtype(dtype)) if epilogue else None
    return Results((DirectWriter(vectorized),) * len(stored), tuple(map(_strided, stored)), described)


def _results(plan: Gemm, vectorized: bool) -> Results:
    results = direct_results(plan.stored_dtypes, vectorized, plan.epilogue, plan.tiling, plan.sum_dtype)
    return replace(results, targets=tuple(_strided(dtype, plan.is_grouped) for dtype in plan.stored_dtypes))


def _strided(dtype: DType, is_indexed: bool = False) -> StridedArray | IndexedArray:
    return (IndexedArray if is_indexed else StridedArray).describe(StridedAccess(dtype))


def _parameters(plan: Gemm, results: Results) -> dict[str, Any]:
    schedule = (GroupedSchedule if plan.is_grouped else PlannedSchedule)(plan.tiling)
    partials = Partials(plan.tiling, plan.sum_dtype)
    return operand_parameters(plan) | {"results": results, "partials": partials, "schedule": schedule}
