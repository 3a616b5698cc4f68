"""Sorts the tokens' picks by expert. Each expert's block reads them all, so none waits and the order is fixed."""

from typing import Any

from nbkern import tile
from nbkern.kernels.experts.plan import Sort
from nbkern.tile import convert, int32, select, when
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel

_IN_FLIGHT = 8  # picks that a thread asks for at a time


def build(plan: Sort) -> Kernel:
    block, threads = tile.Block(warps=plan.WARPS, reducer=tile.Reducer()), WARP * plan.WARPS
    Picks, List = tile.Input(plan.experts, 1), tile.Output(int32, 1)

    def fetch(picks: Any, first: Scalar) -> list[tuple[Scalar, Scalar]]:
        """Some of this thread's picks, and their experts."""
        places = [first + step * threads for step in range(_IN_FLIGHT)]
        return [(pick, select(pick < picks.shape[0], picks[pick], -1)) for pick in places]

    def counted(picks: Any, first: Scalar, earlier: Scalar, own: Scalar) -> tuple[Scalar, Scalar]:
        for _, expert in fetch(picks, first):
            earlier += convert((expert >= 0) & (expert < tile.block_index()), int32)
            own += convert(expert == tile.block_index(), int32)
        return earlier, own

    def listed(picks: Any, first: Scalar, place: Scalar, per_token: Scalar, gather: Any, scatter: Any) -> Scalar:
        for pick, expert in fetch(picks, first):
            with when(expert == tile.block_index()):
                gather[place], scatter[place] = pick // per_token, pick
            place += convert(expert == tile.block_index(), int32)
        return place

    @as_kernel(block)
    def sort_by_expert(picks: Picks, per_token: int32, sizes: List, gather: List, scatter: List) -> None:
        earlier = own = 0
        for first in range(tile.thread_index(), picks.shape[0], _IN_FLIGHT * threads):
            earlier, own = counted(picks, first, earlier, own)
        start, size = block.reducer.sum((earlier, own))
        place = start + block.reducer.cumsum(own) - own
        if tile.thread_index() == 0:
            sizes[tile.block_index()] = size
        for first in range(tile.thread_index(), picks.shape[0], _IN_FLIGHT * threads):
            place = listed(picks, first, place, per_token, gather, scatter)

    return sort_by_expert
