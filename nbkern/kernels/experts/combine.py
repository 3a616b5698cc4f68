"""Adds up each token's results, times their shares, in the order of its picks. A thread makes one vector."""

from typing import Any

from nbkern import tile
from nbkern.kernels.experts.plan import Combine
from nbkern.tile import Vector, convert, float32, int32, select
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel, register_dtype

_IN_FLIGHT = 4  # picks that a thread asks for at a time


def build(plan: Combine) -> Kernel:
    real, threads = register_dtype(plan.by_pick), plan.THREADS
    Rows, Results = tile.Input(plan.by_pick, vec=plan.vec), tile.Output(plan.result, vec=plan.vec)
    Picks, Shares, Factors = tile.Input(plan.experts), tile.Input(plan.shares), tile.Input(float32, 1)

    def nothing() -> Vector:
        return Vector((convert(0, real),) * plan.vec)

    def added(
        total: Vector, arrays: tuple[Any, ...], count: Scalar, token: Scalar, first: Scalar, at: Scalar
    ) -> Vector:
        """The row of a pick that names no expert was never written, so it is not read."""
        by_pick, picks, shares, factors = arrays
        for slot in (first + step for step in range(_IN_FLIGHT)):
            is_used = (slot < picks.shape[1]) & (picks[token, slot] >= 0) & (picks[token, slot] < count)
            row = select(is_used, token * picks.shape[1] + slot, -1)
            share = select(is_used, convert(shares[token, slot], real), 0.0)
            total += by_pick.vectors[row, at] * (share * select(factors.shape[0] > 0, factors[row], 1.0))
        return total

    @as_kernel(tile.Block(warps=threads // WARP, blocks_per_sm=8))
    def combine(by_pick: Rows, picks: Picks, shares: Shares, factors: Factors, count: int32, out: Results) -> None:
        token, at = divmod(tile.block_index() * threads + tile.thread_index(), out.vectors.shape[1])
        if token < out.shape[0]:
            total = nothing()
            for first in range(0, picks.shape[1], _IN_FLIGHT):
                total = added(total, (by_pick, picks, shares, factors), count, token, first, at)
            out.vectors[token, at] = total

    return combine
