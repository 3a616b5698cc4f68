"""The parameters of the GEMM kernels."""

from dataclasses import replace
from typing import Any

from nbkern.plan.dtypes import DType
from nbkern.plan.fusion import EpiloguePlan
from nbkern.plan.gemm import AmpereGemm, Gemm, HopperGemm, PortableGemm, sum_dtype
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import TmaAccess
from nbkern.tile.block import Block
from nbkern.tile.epilogue import Epilogue
from nbkern.tile.fragment import FragmentLayout
from nbkern.tile.normalizer import Normalizer
from nbkern.tile.paired import Paired
from nbkern.tile.results import Results, StagedOperands
from nbkern.tile.schedule import Schedule
from nbkern.tile.strided import StridedArray
from nbkern.tile.tma import GlobalTiles
from nbkern.tile.tma_writer import TmaWriter
from nbkern.tile.writer import DirectWriter, Partials


def strided_parameters(plan: AmpereGemm | PortableGemm) -> dict[str, Any]:
    a, b = (_strided(dtype) for dtype in (plan.prologue.source_dtype if plan.prologue else plan.dtype, plan.dtype))
    results = direct_results(plan.stored_dtypes, plan.by_runs, plan.epilogue, plan.tiling, sum_dtype(plan.dtype))
    return _parameters(plan, a, b, results)


def hopper_parameters(plan: HopperGemm, layout: FragmentLayout) -> dict[str, Any]:
    block, dtype = Block(plan.block), sum_dtype(plan.dtype)
    results = direct_results(plan.stored_dtypes, False, plan.epilogue, plan.tiling, dtype)
    if plan.stores_by_tma:
        layout, warps = replace(layout, warp_columns=plan.result_columns), block.role("consumer").plan.warps
        stagings = (block.scratch(plan.staging_name(stored)) for stored in plan.stored_dtypes)
        writers = tuple(TmaWriter(layout, staging, warps, plan.defers_stores) for staging in stagings)
        targets = tuple(GlobalTiles.describe(TmaAccess(writer.staging.plan.tile)) for writer in writers)
        results = replace(results, writers=writers, targets=targets)
    if plan.staged:
        sources = tuple(map(GlobalTiles.describe, plan.staged.values()))
        results = replace(results, staged=StagedOperands(block.pipeline("epilogue"), sources, plan.stages))
    if plan.epilogue and plan.epilogue.normalizes:
        cluster = plan.tiling.cluster_columns
        results = replace(results, normalizer=Normalizer(cluster, block.scratch("totals") if cluster > 1 else None))
    return _parameters(plan, GlobalTiles.describe(plan.a), GlobalTiles.describe(plan.b), results)


def direct_results(
    stored: tuple[DType, ...], by_runs: bool, epilogue: EpiloguePlan | None, tiling: Tiling, dtype: DType
) -> Results:
    """For threads that store their results themselves. `dtype` is that of the sums."""
    described = Epilogue.describe(epilogue, tiling, dtype) if epilogue else None
    return Results((DirectWriter(by_runs),) * len(stored), tuple(map(_strided, stored)), described)


def _strided(dtype: DType) -> StridedArray:
    return StridedArray.describe(StridedAccess(dtype))


def _parameters(plan: Gemm, a: Any, b: Any, results: Results) -> dict[str, Any]:
    b = Paired(b, b, plan.tiling.columns // plan.warps[1]) if plan.is_dual else b
    partials = Partials(plan.tiling, sum_dtype(plan.dtype))
    return {"a": a, "b": b, "results": results, "partials": partials, "schedule": Schedule(plan.tiling)}
