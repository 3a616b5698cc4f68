"""The parameters of the GEMM kernels."""

from dataclasses import replace
from typing import Any

from nbkern.kernels.gemm.batches import batch_of
from nbkern.kernels.gemm.batches.even import EvenBatch
from nbkern.kernels.gemm.cluster_split import split_parameters
from nbkern.kernels.gemm.mma.block_scales import BlockScales
from nbkern.kernels.gemm.mma.staged_scales import StagedScales
from nbkern.kernels.gemm.operands import loader_of
from nbkern.kernels.gemm.plan import SIDES, Gemm
from nbkern.kernels.gemm.plan.any_cluster import AnyClusterGemm
from nbkern.kernels.gemm.plan.cluster_split import ClusterSplitGemm
from nbkern.kernels.gemm.plan.double import DoubleGemm
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.plan.sm80 import AmpereGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.kernels.gemm.repair import Repair, WarpRepair
from nbkern.kernels.gemm.results import Results, StagedOperands
from nbkern.kernels.gemm.results.distances import DistanceEncoder
from nbkern.kernels.gemm.results.epilogue import Epilogue
from nbkern.kernels.gemm.results.normalizer import Normalizer
from nbkern.kernels.gemm.results.streamed import Prefetcher
from nbkern.kernels.gemm.rewrite import Rewrite
from nbkern.plan.fusion import Distances, EpiloguePlan
from nbkern.tile.experimental import (
    AnyClusterSchedule,
    DirectWriter,
    DType,
    FragmentLayout,
    GlobalTiles,
    Partials,
    PlannedBlock,
    Tiling,
    function_dtype,
)


def strided_parameters(plan: AmpereGemm | PortableGemm) -> dict[str, Any]:
    return _parameters(plan, _results(plan, plan.vectorized))


def hopper_parameters(plan: HopperGemm, layout: FragmentLayout) -> dict[str, Any]:
    block, results = PlannedBlock(plan.block), _results(plan, isinstance(plan, DoubleGemm) and plan.vectorized)
    if isinstance(plan, ClusterSplitGemm):
        return _parameters(plan, results) | split_parameters(plan, results)
    if plan.stages_results:
        layout, warps = replace(layout, warp_columns=plan.result_columns), block.role("consumer").plan.warps
        stagings = [block.scratch(plan.staging_name(stored)) for stored in plan.stored_dtypes]
        batch = batch_of(plan)
        writers = tuple(batch.staging_writer(layout, it, warps, plan.defers_stores) for it in stagings)
        results = replace(results, writers=writers, targets=tuple(batch.staged_target(it.plan.tile) for it in stagings))
    if plan.epilogue and plan.epilogue.streamed is not None:
        results = replace(results, streamed=Prefetcher(results.targets[0], plan.tiling))  # whose pieces are alike
    if plan.staged:
        sources = tuple(map(GlobalTiles.describe, plan.staged.values()))
        results = replace(results, staged=StagedOperands(block.pipeline("epilogue"), sources, plan.stages))
    if plan.epilogue and isinstance(plan.epilogue.normalizes, Distances):
        results = replace(results, normalizer=DistanceEncoder.describe(plan.epilogue.normalizes))
    elif plan.epilogue and plan.epilogue.normalizes:
        cluster = plan.tiling.cluster_columns
        results = replace(results, normalizer=Normalizer(cluster, block.scratch("totals") if cluster > 1 else None))
    return _parameters(plan, results)


def step_parameters(plan: Gemm, layout: FragmentLayout) -> dict[str, Any]:
    """What the operands pass through on their way to the tensor cores, and what their sums pass through afterwards."""
    scales: Any = None
    if promotion := plan.promotion:
        of_rows = loader_of(plan.a).scales() if promotion.row_span else None
        of_columns = loader_of(plan.b).scales() if promotion.column_span else None
        scales = BlockScales(promotion, layout, plan.parts, of_rows, of_columns)
        if isinstance(plan, HopperGemm) and plan.promotes_late:
            scales = StagedScales(plan, layout, of_rows, of_columns)
    transforms = {
        "prologue": loader_of(plan.a).prologue(plan, layout),
        "rewrite": Rewrite.describe(plan),
    }
    sources = (loader_of(plan.load(side)).repair_source(plan, side) for side in SIDES)
    repair = WarpRepair if plan.products > 1 else Repair
    return transforms | {"scales": scales, "repair": repair(*sources) if plan.repairs else None}


def direct_results(
    stored: tuple[DType, ...], vectorized: bool, epilogue: EpiloguePlan | None, tiling: Tiling, dtype: DType
) -> Results:
    """For threads that store their results themselves. `dtype` is that of the sums."""
    described = Epilogue.describe(epilogue, tiling, function_dtype(dtype)) if epilogue else None
    return Results((DirectWriter(vectorized),) * len(stored), tuple(map(EvenBatch().target, stored)), described)


def _results(plan: Gemm, vectorized: bool) -> Results:
    results = direct_results(plan.stored_dtypes, vectorized, plan.epilogue, plan.tiling, plan.sum_dtype)
    batch, dtypes = batch_of(plan), plan.stored_dtypes
    writers = (batch.direct_writer(vectorized),) * len(dtypes)
    return replace(results, writers=writers, targets=tuple(map(batch.target, dtypes)))


def _parameters(plan: Gemm, results: Results) -> dict[str, Any]:
    operands = {side: loader_of(plan.load(side)).tiles(plan, side) for side in SIDES}
    schedule_for = AnyClusterSchedule if isinstance(plan, AnyClusterGemm) else batch_of(plan).schedule
    partials, schedule = Partials(plan.tiling, plan.sum_dtype), schedule_for(plan.tiling)
    return operands | {"results": results, "partials": partials, "schedule": schedule}
