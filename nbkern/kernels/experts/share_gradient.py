"""A share's gradient is the dot product of its token's gradient and its pick's result. A warp takes a pick."""

from typing import Any

from nbkern import tile
from nbkern.kernels.experts.plan import ShareGradient
from nbkern.tile import convert, int32
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel, register_dtype

_IN_FLIGHT = 4  # vectors of each that a thread asks for at a time


def build(plan: ShareGradient) -> Kernel:
    real, warps = register_dtype(plan.by_pick), plan.WARPS
    Grad, Rows = (tile.Input(dtype, vec=plan.vec) for dtype in (plan.grad, plan.by_pick))
    Picks, Results = tile.Input(plan.experts), tile.Output(plan.result)

    def added(total: Scalar, grad: Any, token: Scalar, by_pick: Any, pick: Scalar, first: Scalar) -> Scalar:
        for at in (first + step * WARP for step in range(_IN_FLIGHT)):
            total += (grad.vectors[token, at].to(real) * by_pick.vectors[pick, at]).sum()
        return total

    @as_kernel(tile.Block(warps=warps, blocks_per_sm=6))
    def share_gradient(grad: Grad, by_pick: Rows, picks: Picks, count: int32, out: Results) -> None:
        pick = tile.block_index() * warps + tile.warp_index()
        token, slot = divmod(pick, picks.shape[1])
        total = convert(0, real)
        if 0 <= picks[token, slot] < count:  # else its row was never written
            for first in range(tile.lane_index(), grad.vectors.shape[1], _IN_FLIGHT * WARP):
                total = added(total, grad, token, by_pick, pick, first)
        total = tile.warp_sum(total)
        if tile.lane_index() == 0:
            out[token, slot] = total

    return share_gradient
