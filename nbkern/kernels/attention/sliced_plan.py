"""The plans of the sm80 kernels in float32, which they multiply as bfloat16 slices."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.attention.plan import AmpereAttention
from nbkern.kernels.gemm.plan.slices import SLICES
from nbkern.plan.block import BlockPlan, ScratchPlan
from nbkern.plan.dtypes import bfloat16
from nbkern.plan.tiles import CHUNK, Slab, Tile


@dataclass(frozen=True)
class _NarrowPanels(Tile):
    """In wider ones, the pairs of float32 that a fragment takes from adjacent rows would share their banks."""

    @classmethod
    def like(cls, tile: Tile | Slab) -> Tile:
        assert isinstance(tile, Tile)
        return cls(tile.rows, tile.columns, tile.dtype)

    @property
    def swizzle(self) -> int:
        return 2 * CHUNK


def with_slices(block: BlockPlan) -> BlockPlan:
    """Its first pipeline has the products' `a`, and its second their `b`."""
    left, right = block.pipelines
    narrow = tuple((name, _NarrowPanels.like(it)) for name, it in left.tiles)
    slices = tuple(ScratchPlan(f"slices of {name}", replace(it, dtype=bfloat16), SLICES) for name, it in right.tiles)
    pipelines = replace(left, tiles=narrow), replace(right, stages=1)
    return replace(block, pipelines=pipelines, scratch=block.scratch + slices)


@dataclass(frozen=True)
class SlicedAttention(AmpereAttention):
    by_warpgroups: bool

    @property
    def warps(self) -> int:
        return self.rows // 16

    @property
    def block(self) -> BlockPlan:
        return with_slices(super().block)
