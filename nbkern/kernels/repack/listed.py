"""Copies a list of unrelated matrices between any two layouts and dtypes. A block takes a tile of one of them."""

from nbkern.kernels.listed import ListedMatrices, ListedTiles
from nbkern.kernels.repack.plan import THREADS, ListedRepack
from nbkern.tile import block_index, thread_index
from nbkern.tile.experimental import BlockPlan, Kernel, Place, PlannedBlock


def _copy_tile(sources: ListedMatrices, targets: ListedMatrices, place: Place) -> None:
    across = ListedRepack.COLUMNS
    corner = place.row + thread_index() // across, place.column + thread_index() % across
    reader, writer = (it[place.batch].moved(*corner) for it in (sources, targets))
    rows = range(0, ListedRepack.ROWS, THREADS // across)
    for row, value in zip(rows, [reader.load(row, 0) for row in rows], strict=True):
        writer.store(row, 0, value)


def build(plan: ListedRepack) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=4))

    def repack_listed(sources: ListedMatrices, targets: ListedMatrices, tiles: ListedTiles) -> None:
        block.enter()
        _copy_tile(sources, targets, tiles.place(block_index()))

    arrays = {"sources": ListedMatrices.describe(plan.source), "targets": ListedMatrices.describe(plan.target)}
    return Kernel(repack_listed, block.plan, {**arrays, "tiles": ListedTiles.describe(plan.ROWS, plan.COLUMNS)})
