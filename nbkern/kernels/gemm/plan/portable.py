"""The plan of the GEMM for any GPU."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.gemm.plan import Gemm
from nbkern.plan.arithmetic import is_power_of_two
from nbkern.plan.block import BlockPlan


@dataclass(frozen=True)
class PortableGemm(Gemm):
    vectorized: bool = True  # all three arrays; otherwise any strides will do

    VEC = 4
    SIDE = 16  # a block is a square of threads
    warps = (4, 2)

    def __post_init__(self) -> None:
        tiling, band = self.tiling, self.SIDE * self.VEC
        if tiling.rows % band or tiling.columns % band or not is_power_of_two(tiling.depth) or tiling.depth < self.VEC:
            raise ValueError(
                f"a tile's rows and columns must be multiples of {band}, and its depth a power of two from 4"
            )
        if self.stages != 2:
            raise ValueError("this path always has 2 stages")
        if self.sum_registers > 128 or self.static_shared_bytes > 48 * 1024:
            raise ValueError("the tile needs more than 128 registers of sums a thread, or 48 KB of shared memory")

    @property
    def sum_registers(self) -> int:
        return self.tiling.rows * self.tiling.columns * self.sum_dtype.itemsize // (4 * self.SIDE**2)

    @property
    def static_shared_bytes(self) -> int:
        width = self.tiling.rows + self.tiling.columns + 2 * self.VEC
        return self.stages * self.tiling.depth * width * self.sum_dtype.itemsize

    @property
    def block(self) -> BlockPlan:
        return BlockPlan.uniform(self.SIDE**2, 2 if self.sum_registers <= 32 else 1)
