"""How tiles are laid over a product's batch: evenly here, and by sizes on the device in `grouped/groups.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from nbkern.kernels.gemm.plan import Batching, Gemm
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.schedule import Division, Tiling
from nbkern.plan.strided import strided
from nbkern.plan.view import View


@dataclass(frozen=True)
class Batch:
    """Each entry has all the rows. What the choice of a kernel depends on belongs to the class, and holds no size."""

    plan: ClassVar[Batching] = Batching()
    latency: ClassVar[float] = 1.0  # of a load, times the usual
    further_tiles: ClassVar[tuple[tuple[int, int], ...]] = ()  # that Hopper offers it

    @staticmethod
    def spills(rows: int, columns: int, ping_pong: bool) -> bool:
        """Whether its schedule lacks the registers for such a Hopper tile, which is then not offered."""
        return False

    @staticmethod
    def patches(tiling: Tiling, shape: tuple[int, ...]) -> int:
        return tiling.count(shape)

    def schedule_argument(self, tiling: Tiling, division: Division, shape: tuple[int, ...]) -> dict[str, Any]:
        return division.argument(tiling, shape)

    def target_argument(self, kernel: Gemm, c: View) -> dict[str, Any]:
        return kernel.c(c.dtype).argument(c) if isinstance(kernel, HopperGemm) else strided(c)

    def stand_in(self, program: ProgramBuilder, c: View) -> View:
        """Scratch for a result that the kernel cannot write."""
        return program.matrices(c.without_broadcast_batch().shape, c.dtype).broadcast_to(c.shape)
