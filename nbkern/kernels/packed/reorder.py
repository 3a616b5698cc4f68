"""Brings the terms of a product's `a` to the order of a packed weight's, with zeros where that has padding."""

from nbkern.kernels.packed.plan import THREADS, Reorder
from nbkern.tile import block_index, int32, thread_index
from nbkern.tile.experimental import (
    BATCH_AXES,
    BlockPlan,
    Divisor,
    Kernel,
    PlannedBlock,
    StridedAccess,
    StridedArray,
    unravel,
)


def build(plan: Reorder) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=4))

    def reorder(source: StridedArray, sources: StridedArray, target: StridedArray, tiles: tuple[Divisor, ...]) -> None:
        block.enter()
        place = unravel(block_index(), tiles)
        row, column, batch = place[1], place[0] * THREADS + thread_index(), place[2:]
        term, terms = sources[batch].load(0, column), source[batch]
        target[batch].store(row, column, terms.load(row, term if term >= 0 else terms.columns))

    numbers, indices = (StridedArray.describe(StridedAccess(it)) for it in (plan.dtype, int32))
    parameters = {"source": numbers, "sources": indices, "target": numbers, "tiles": (Divisor(),) * (BATCH_AXES + 1)}
    return Kernel(reorder, block.plan, parameters)
