"""The plan of the Hopper GEMM for float32, which it loads as it lies and cuts into slices."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.gemm.plan.cluster_split import ClusterSplitGemm
from nbkern.kernels.gemm.plan.slices import PAIRS, SLICES, STEP
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.plan.arithmetic import round_up
from nbkern.plan.block import WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import bfloat16

_OTHER_REGISTERS = 64  # beside the sums and a step's product: for the slices of `a`, addresses and counters
_WIDE = 96  # columns; three warps cannot cut more in time


@dataclass(frozen=True)
class SlicingGemm(HopperGemm):
    """Consumers cut `a` in their registers. Unless `b` comes in slices, the producer's further warps cut it."""

    def __post_init__(self) -> None:
        if self.tiling.rows > 128 or self.tiling.columns > 128 or self.ping_pong:
            raise ValueError("on the tensor cores, a tile of float32 is 128 x 128 at most, and has no ping-pong")
        if self.b.slices > 1 and self.tiling.depth != STEP:
            raise ValueError(f"where a pass cuts float32 into slices, a tile is {STEP} deep")
        super().__post_init__()
        if self._needed_registers > self._consumer_registers:
            raise ValueError("its sums, a step's product and the slices need more registers than a thread has")

    @property
    def products(self) -> int:
        return len(PAIRS)

    @property
    def cutters(self) -> range:
        """The producer's warps that cut `b`: the rest of the loader's warpgroup, or a whole further one."""
        loading = self.copying_warps or (WARPGROUP if self.tiling.columns > _WIDE and self.b.slices == 1 else 1)
        return range(loading, loading if self.b.slices > 1 else round_up(loading + 1, WARPGROUP))

    @property
    def defers_stores(self) -> bool:
        return super().defers_stores and self._needed_registers + self._held_registers <= self._consumer_registers

    @property
    def block(self) -> BlockPlan:
        block = replace(super().block, resident_blocks=self._resident_blocks)
        if not self.cutters:
            return block
        operands, *others = block.pipelines
        warps, stages = operands.consumer_warps, 2 if self.tiling.columns >= self.tiling.rows else 3
        ring = PipelinePlan("slices", stages, (), warps, storing_warps=len(self.cutters))
        slices = (ScratchPlan(f"slice {at}", replace(self.b_tile, dtype=bfloat16), stages) for at in range(SLICES))
        pipelines = replace(operands, consumer_warps=warps + len(self.cutters)), *others, ring
        return replace(block, pipelines=pipelines, scratch=(*block.scratch, *slices))

    @property
    def _resident_blocks(self) -> int:
        """One warpgroup alone leaves the tensor cores idle while it cuts."""
        return 2 if self.warpgroups == 1 and self.tiling.columns <= 64 and not self.copying_warps else 1

    @property
    def _working_registers(self) -> int:
        return self.sum_registers + _OTHER_REGISTERS

    @property
    def _needed_registers(self) -> int:
        return self.sum_registers + self._working_registers

    @property
    def _consumer_registers(self) -> int:
        roles = self._roles(self.warps[0])
        return roles[0].registers or BlockPlan(roles, resident_blocks=self._resident_blocks).entry_registers

    def _roles(self, warps: int) -> tuple[RolePlan, ...]:
        consumer, producer = RolePlan("consumer", warps), RolePlan("producer", round_up(self.cutters.stop, WARPGROUP))
        if warps == WARPGROUP:
            return consumer, producer
        wish, each = max(self.a.registers, self.b.registers), BlockPlan((consumer, producer)).entry_registers
        spared = (each - wish) * producer.warps // warps // 8 * 8
        return replace(consumer, registers=each + spared), replace(producer, registers=wish)


@dataclass(frozen=True)
class SlicingClusterSplitGemm(ClusterSplitGemm, SlicingGemm):
    pass
