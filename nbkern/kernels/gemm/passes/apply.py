"""Runs an epilogue on elements that lie in memory, for what the products' own kernels do not fuse."""

from nbkern.kernels.gemm.parameters import direct_results
from nbkern.kernels.gemm.passes.plan import Apply
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.rows import load_rows
from nbkern.tile import Fragment, convert, select
from nbkern.tile.experimental import (
    WARP,
    BlockPlan,
    FragmentLayout,
    Kernel,
    PlannedBlock,
    PlannedSchedule,
    StridedAccess,
    StridedArray,
    Task,
)


def build(plan: Apply) -> Kernel:
    warps, tiling = plan.warps[0], plan.TILING
    block = PlannedBlock(BlockPlan.uniform(WARP * warps, resident_blocks=2))
    layout = FragmentLayout(1, tiling.columns, 1, warps)

    def load(source: StridedArray, task: Task) -> Fragment:
        parts = [source[task.batch].moved(task.row + row, task.column) for row in layout.thread_rows()]
        rows = [(part.pointer, select(part.rows > 0, part.columns, 0)) for part in parts]
        vec, step = (plan.VEC, plan.source_dtype.itemsize) if plan.vectorized else (1, source.column_stride)
        loaded = load_rows(layout, rows, plan.source_dtype, vec, step)
        return Fragment.zeros(layout, plan.dtype).each_with(loaded, lambda _, value: convert(value, plan.dtype))

    def apply(source: StridedArray, results: Results, schedule: PlannedSchedule) -> None:
        block.enter()
        for task in schedule:
            results.write(load(source, task), task)

    source = StridedArray.describe(StridedAccess(plan.source_dtype))
    results = direct_results(plan.epilogue.stored_dtypes, plan.vectorized, plan.epilogue, tiling, plan.dtype)
    return Kernel(apply, block.plan, {"source": source, "results": results, "schedule": PlannedSchedule(tiling)})
