"""Fills a `Balance`'s table. One block does it all."""

from nbkern.kernels.attention.balance import Balance
from nbkern.kernels.attention.plan import Weigh
from nbkern.kernels.attention.tasks import TileScheduler
from nbkern.tile import minimum, select, thread_index
from nbkern.tile.experimental import (
    REDUCER_SLAB,
    WARP,
    BlockPlan,
    BlockReducer,
    Kernel,
    PlannedBlock,
    RolePlan,
    Scalar,
    ScratchPlan,
)

_THREADS = 256


def build(plan: Weigh) -> Kernel:
    roles, scratch = (RolePlan("worker", _THREADS // WARP),), (ScratchPlan("reducer", REDUCER_SLAB, 1),)
    block = PlannedBlock(BlockPlan(roles, (), scratch, overlaps_previous=True))
    reducer = BlockReducer(block.scratch("reducer").offset, _THREADS // WARP)

    def work_of(balance: Balance, entry: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """Its tasks, the weight of each, and whether some of them share their keys."""
        load = balance.load_of(minimum(entry, balance.entries - 1))
        return select(entry < balance.entries, load.tiles * balance.groups, 0), load.weight, load.tiles > 1

    def weigh(balance: Balance) -> None:
        block.enter()
        total = 0
        for first in range(0, balance.entries, _THREADS):
            tasks, weight, _ = work_of(balance, first + thread_index())
            total += tasks * weight
        longest_whole = reducer.sum(total) // (2 * balance.gangs)
        wholes = length = 0
        for first in range(0, balance.entries + 1, _THREADS):
            entry = first + thread_index()
            tasks, weight, share_keys = work_of(balance, entry)
            own = (tasks, 0) if share_keys & (weight <= longest_whole) else (0, tasks * weight)
            before = wholes + reducer.cumsum(own[0]) - own[0], length + reducer.cumsum(own[1]) - own[1]
            balance.record(entry, before, entry <= balance.entries)
            sums = reducer.sum(own)
            wholes, length = wholes + sums[0], length + sums[1]

    return Kernel(weigh, block.plan, {"balance": Balance(TileScheduler(), plan.keys)})
