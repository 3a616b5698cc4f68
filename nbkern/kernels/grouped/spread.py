"""Copies the rows that a list names, perhaps times their picks' shares, and writes zeros for -1. A warp takes a row."""

from typing import Any

from nbkern import tile
from nbkern.kernels.grouped.plan import Spread
from nbkern.tile import convert, float32, int32
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel, register_dtype

_IN_FLIGHT = 4  # vectors that a thread asks for at a time


def build(plan: Spread) -> Kernel:
    real, warps = register_dtype(plan.result), plan.WARPS
    Rows, Results = tile.Input(plan.source, vec=plan.vec), tile.Output(plan.result, vec=plan.vec)
    List, Shares = tile.Input(int32, 1), tile.Input(plan.shares or float32)

    def share_of(shares: Any, token: Scalar, pick: Scalar) -> Scalar:
        return convert(shares[token, pick - token * shares.shape[1]], real) if plan.shares else 1.0

    def copy(source: Any, index: Scalar, share: Scalar, out: Any, row: Scalar, first: Scalar) -> None:
        places = [first + step * WARP for step in range(_IN_FLIGHT)]
        for at, vector in zip(places, [source.vectors[index, at].to(real) for at in places], strict=True):
            out.vectors[row, at] = vector * share if plan.shares else vector

    @as_kernel(tile.Block(warps=warps, blocks_per_sm=8))
    def spread_rows(source: Rows, indices: List, picks: List, shares: Shares, out: Results) -> None:
        row = tile.block_index() * warps + tile.warp_index()
        share = share_of(shares, indices[row], picks[row])
        for first in range(tile.lane_index(), out.vectors.shape[1], _IN_FLIGHT * WARP):
            copy(source, indices[row], share, out, row, first)

    return spread_rows
