"""Adds up each column's partial sums, always in the same order."""

from nbkern.kernels.arrays.plan import AddTotals
from nbkern.tile import block_index, convert, float32, sync_block, thread_index
from nbkern.tile.experimental import Kernel, PlannedBlock, Scalar, StridedAccess, StridedArray, StridedMatrix

VEC, COLUMNS, MEMBERS, IN_FLIGHT = AddTotals.VEC, AddTotals.COLUMNS, AddTotals.MEMBERS, 8
Sums = tuple[Scalar, ...]


def _zeros() -> Sums:
    return (convert(0, float32),) * VEC


def _added(sums: Sums, parts: StridedMatrix) -> Sums:
    loaded = [parts.load_run(row * MEMBERS, 0, VEC) for row in range(IN_FLIGHT)]
    return tuple(sum(others, total) for total, *others in zip(sums, *loaded, strict=True))


def build(plan: AddTotals) -> Kernel:
    block = PlannedBlock(plan.block)

    def of_members(column: Scalar) -> Scalar:
        first, *others = (block.scratch("sums")[0].read(at * COLUMNS + column, 1)[0] for at in range(MEMBERS))
        return sum(others, first)

    def add_totals(parts: StridedArray, totals: StridedArray) -> None:
        block.enter()
        first, thread, sums = block_index() * COLUMNS, thread_index(), _zeros()
        for row in range(thread * VEC // COLUMNS, parts.rows, MEMBERS * IN_FLIGHT):
            sums = _added(sums, parts[()].with_adjacent_columns().moved(row, first + thread * VEC % COLUMNS))
        block.scratch("sums")[0].store_run(thread * VEC, sums)
        sync_block()
        if thread < COLUMNS:
            totals[()].store(0, first + thread, of_members(thread))

    arrays = (StridedArray.describe(StridedAccess(it, batch_axes=0)) for it in (float32, plan.dtype))
    return Kernel(add_totals, block.plan, dict(zip(("parts", "totals"), arrays, strict=True)))
