"""The plan of a Hopper GEMM that learns its cluster's shape at each launch, so that one kernel serves all shapes.

Lines that do not start at multiples of 128 bytes take twice the requests to L2. Clusters of four or eight share those.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.gemm.plan import Side
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.plan.block import ANY_CLUSTER, BlockPlan
from nbkern.plan.tiles import MulticastAccess


@dataclass(frozen=True)
class AnyClusterGemm(HopperGemm):
    """Its tiling has the cluster of the launch at hand."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.access("a")  # these refuse a tile that the cluster cannot share
        self.access("b", self.tiling.columns // self.result_columns)

    @property
    def compiled(self) -> AnyClusterGemm:
        return self.in_cluster(1, 1)

    def in_cluster(self, rows: int, columns: int) -> AnyClusterGemm:
        return replace(self, tiling=replace(self.tiling, cluster_rows=rows, cluster_columns=columns))

    def access(self, side: Side, parts: int = 1) -> MulticastAccess:
        return MulticastAccess(**vars(super().access(side, parts)))

    @property
    def block(self) -> BlockPlan:
        block = super().block
        operands, *others = block.pipelines
        return replace(block, pipelines=(replace(operands, multicast=True), *others), cluster=ANY_CLUSTER)
