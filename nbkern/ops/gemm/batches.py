"""How tiles are laid over a product's batch: evenly here, and by sizes on the device in `grouped/groups.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from nbkern.kernels.gemm.plan import Batching, Gemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.config import GemmConfig, shares_steps
from nbkern.plan.arithmetic import divisor
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType
from nbkern.plan.schedule import Division, Tiling
from nbkern.plan.strided import strided
from nbkern.plan.view import View


@dataclass(frozen=True)
class Batch:
    """Each entry has all the rows. What the choice of a kernel depends on belongs to the class, and holds no size."""

    plan: ClassVar[Batching] = Batching()
    latency: ClassVar[float] = 1.0  # of a load, times the usual
    further_tiles: ClassVar[tuple[tuple[int, int], ...]] = ()  # that Hopper offers it
    split_tiles: ClassVar[tuple[tuple[int, int], ...]] = ()  # likewise, with their K split in a cluster

    @property
    def T(self) -> Batch:
        """Once the operands are swapped."""
        return self

    @staticmethod
    def spills(rows: int, columns: int, ping_pong: bool) -> bool:
        """Whether its schedule lacks the registers for such a Hopper tile, which is then not offered."""
        return False

    @staticmethod
    def patches(tiling: Tiling, shape: tuple[int, ...]) -> int:
        return tiling.count(shape)

    @classmethod
    def most_patches(cls, tiling: Tiling, shape: tuple[int, ...]) -> int:
        return cls.patches(tiling, shape)

    @staticmethod
    def mean_terms(terms: int, shape: tuple[int, ...]) -> int:
        """That a tile sums, of so many in all."""
        return terms

    def schedule_argument(self, tiling: Tiling, division: Division, shape: tuple[int, ...]) -> dict[str, Any]:
        return division.argument(tiling, shape)

    def target_argument(self, kernel: Gemm, c: View) -> dict[str, Any]:
        return kernel.c(c.dtype).argument(c) if isinstance(kernel, HopperGemm) else strided(c)

    def stand_in(self, program: ProgramBuilder, c: View) -> View:
        """Scratch for a result that the kernel cannot write."""
        return program.matrices(c.without_broadcast_batch().shape, c.dtype).broadcast_to(c.shape)


@dataclass(frozen=True)
class NestedResults(Batch):
    """The rows and the columns of `c` each run over two axes, and its view has the inner ones' strides.

    Only its own writer can follow that view. So the inner columns are whole chunks, and no axes may be merged.
    """

    inner: tuple[int, ...]  # the lengths of the rows' and of the columns'
    outer_strides: tuple[int, ...]

    plan = Batching("nested", is_static=False, staging_buffers=1)  # which also keeps K whole

    @staticmethod
    def pays(elements: int, path: str, dtype: DType, config: GemmConfig, card: Card) -> bool:
        """Only the 16-bit tensor cores' kernels can. K stays whole, so even the smallest tiles must fill the card."""
        is_free = not (config.swap or shares_steps(config))
        return path != "portable" and dtype.bits == 16 and is_free and elements >= card.sms * 64 * 64

    @staticmethod
    def spills(rows: int, columns: int, ping_pong: bool) -> bool:
        return ping_pong and rows * columns >= 128 * 192

    def target_argument(self, kernel: Gemm, c: View) -> dict[str, Any]:
        axes = zip(("rows", "columns"), self.inner, self.outer_strides, c.strides[-2:], strict=True)
        nestings = {name: {"inner": divisor(count), "gap": outer - count * step} for name, count, outer, step in axes}
        return {"array": strided(c), **nestings}
