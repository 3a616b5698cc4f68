"""Adds each term to the row that its index names, in order: a block owns some rows, and reads all the indices."""

from nbkern import tile
from nbkern.kernels.grouped.plan import AddRows
from nbkern.tile import int32
from nbkern.tile.experimental import WARP, Kernel, any_lane, as_kernel


def build(plan: AddRows) -> Kernel:
    Terms, Sums = tile.Input(plan.dtype, vec=plan.vec), tile.Output(plan.dtype, vec=plan.vec)
    Indices, threads = tile.Input(plan.indices, 1), plan.THREADS

    @as_kernel(tile.Block(warps=threads // WARP, blocks_per_sm=plan.RESIDENT_BLOCKS))
    def add_rows(terms: Terms, indices: Indices, span: int32, sums: Sums) -> None:
        first = tile.block_index() * span
        end = first + min(span, sums.shape[0] - first)
        for start in range(0, indices.shape[0], WARP):
            if any_lane(first <= indices[start + tile.lane_index()] < end):
                for term in range(start, start + min(WARP, indices.shape[0] - start)):
                    if first <= indices[term] < end:
                        row = int32(indices[term])
                        for at in range(tile.thread_index(), sums.vectors.shape[1], threads):
                            sums.vectors[row, at] = sums.vectors[row, at] + terms.vectors[term, at]

    return add_rows
