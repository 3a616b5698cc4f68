"""Turns each list's length into its start, and lists its tiles for a `ChosenSchedule`. Lists may lie in any order."""

from nbkern import tile
from nbkern.kernels.gemm.topk.plan import THREADS, TILE_ROWS, WARPS, Deal
from nbkern.tile import int32
from nbkern.tile.experimental import Kernel, as_kernel

Table, Count = tile.Output(int32, 2), tile.Output(int32, 1)


def build(_: Deal) -> Kernel:
    @as_kernel(tile.Block(warps=WARPS, blocks_per_sm=4))
    def deal(cursors: Table, tiles: Table, tile_count: Count, row_count: Count) -> None:
        matrix, group = divmod(tile.block_index() * THREADS + tile.thread_index(), cursors.shape[1])
        length = cursors[matrix, group]
        if length > 0:
            cursors[matrix, group] = start = row_count.atomic_add(0, length)
            at = tile_count.atomic_add(0, (length + TILE_ROWS - 1) // TILE_ROWS)
            for row in range(start, start + length, TILE_ROWS):
                tiles[at, 0], tiles[at, 1], tiles[at, 2], tiles[at, 3] = matrix, group, row, start + length
                at += 1

    return deal
