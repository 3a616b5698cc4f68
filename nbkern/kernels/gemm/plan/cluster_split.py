"""The plan of a Hopper GEMM in which the blocks of a cluster split one tile's K."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.block import BlockPlan, ScratchPlan
from nbkern.plan.tiles import Major, Slab


@dataclass(frozen=True)
class ClusterSplitGemm(HopperGemm):
    """Each block takes one task, and then lays its sums in the ring's memory for the others to read."""

    blocks: int = field(kw_only=True)
    vector_major: Major | None = field(kw_only=True)  # along which all results have vectors; None for any strides

    VEC = 4

    def __post_init__(self) -> None:
        if self.ping_pong or self.tiling.cluster > 1:
            raise ValueError("a cluster that splits K has one tile, so it has no ping-pong and shares no loads")
        if self.batching.kind not in ("even", "grouped") or self.result_columns != self.tiling.columns:
            raise ValueError("a cluster splits K only for one sum, in a plain batch or in groups of dense weights")
        if self.epilogue and (self.epilogue.reductions or self.epilogue.normalizes):
            raise ValueError("a cluster that splits K cannot hold an epilogue's reduction")
        super().__post_init__()

    @property
    def cluster_splits(self) -> int:
        return self.blocks

    @property
    def takes_one_tile(self) -> bool:
        return True

    @property
    def can_split(self) -> bool:
        return False

    @property
    def stages_results(self) -> bool:
        return False

    @property
    def lines(self) -> tuple[int, int]:
        """Of the sums in shared memory, how many there are and their length. They lie as the results do."""
        rows, columns = self.tiling.rows, self.tiling.columns
        return (columns, rows) if self.vector_major == "column" else (rows, columns)

    @property
    def pitch(self) -> int:
        """Of those lines, padded so that a fragment's stores fall in different banks."""
        return self.lines[1] + (4 if self.vector_major == "column" else 8)

    @property
    def sums(self) -> Slab:
        return Slab(self.lines[0] * self.pitch, self.sum_dtype)

    @property
    def fewest_stages(self) -> int:
        return ceil_div(self.sums.bytes, self.block.pipelines[0].stage_bytes)

    @property
    def block(self) -> BlockPlan:
        return replace(super().block, cluster=self.blocks)

    def _scratch(self, warps: int) -> tuple[ScratchPlan, ...]:
        return ()
