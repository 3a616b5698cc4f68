"""Puts each row on the list of each group of columns that it chose. A list's order is any, and changes no result.

A row's slots after the first k get the last group. With empty lists and cursors at 0, it only counts.
"""

from nbkern import tile
from nbkern.kernels.gemm.topk.plan import THREADS, WARPS, Enlist
from nbkern.tile import int32
from nbkern.tile.experimental import Kernel, as_kernel

Chosen, Cursors, Lists = tile.Output(int32, 3), tile.Output(int32, 2), tile.Output(int32, 1)


def build(_: Enlist) -> Kernel:
    @as_kernel(tile.Block(warps=WARPS, blocks_per_sm=4))
    def enlist(chosen: Chosen, k: int32, cursors: Cursors, gather: Lists, scatter: Lists) -> None:
        choice = tile.block_index() * THREADS + tile.thread_index()
        number, slot = divmod(choice, chosen.shape[2])
        matrix, row = divmod(number, chosen.shape[1])
        if matrix < chosen.shape[0]:
            if slot >= k:
                chosen[matrix, row, slot] = cursors.shape[1] - 1
            place = cursors.atomic_add((matrix, chosen[matrix, row, slot]), 1)
            gather[place], scatter[place] = row, choice

    return enlist
