"""A strip's claims: its long blocks lie across all warps of a block of threads, or of a cluster."""

from __future__ import annotations

from nbkern.kernels.quantize.cells import from_thread_index
from nbkern.kernels.quantize.plan import LANE_BITS, STRIP
from nbkern.kernels.quantize.scales import Claims
from nbkern.tile import lane_index, maximum, sync_block, thread_index, when
from nbkern.tile.experimental import WARP, PlannedBlock, Value, bind, cluster_rank, from_lane

_cluster = bind("cluster")


def announce(block: PlannedBlock) -> None:
    """First of all, since no block may write to another that has not started."""
    if block.plan.cluster > 1:
        _cluster.arrive()


def over_strip(own: Claims, block: PlannedBlock) -> Claims:
    """Between warps, lane i stands for line i."""
    plan, claims, of_warps = own.plan, own.over_lanes().bits, block.scratch("warps' claims")[0]
    warp, first = thread_index() // WARP, from_thread_index(plan.across.team_bits + plan.down.team_bits) * plan.scales
    with when(thread_index() & sum(1 << bit for bit in plan.member_bits if bit < LANE_BITS) == 0):
        for start in range(0, plan.scales, 4):
            of_warps.store_run(warp * STRIP + first + start, claims[start : start + 4])
    sync_block()
    claim = maximum(*(of_warps.read(it * STRIP + lane_index(), 1)[0] for it in range(plan.threads // WARP)))
    claim = _over_cluster(claim, block) if plan.cluster > 1 else claim
    return Claims(plan, tuple(from_lane(claim, first + line) for line in range(plan.scales)))


def _over_cluster(claim: Value, block: PlannedBlock) -> Value:
    """Warp i tells block i."""
    blocks, of_blocks, warp = block.plan.cluster, block.scratch("blocks' claims")[0], thread_index() // WARP
    _cluster.wait()
    with when(warp < blocks):
        _cluster.store_word(of_blocks.moved(cluster_rank(blocks) * STRIP + lane_index()).address, warp, claim)
    _cluster.meet()
    return maximum(*(of_blocks.read(rank * STRIP + lane_index(), 1)[0] for rank in range(blocks)))
