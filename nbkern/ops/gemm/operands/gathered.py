"""An `a` whose rows are named by indices that lie on the device."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from nbkern.kernels.gemm.plan import Gemm, Load, Side
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.ops.gemm.operands import Fitted, Operand
from nbkern.plan.arithmetic import MAX_COUNT, is_power_of_two
from nbkern.plan.block import WARP, WARPGROUP
from nbkern.plan.dtypes import DType
from nbkern.plan.strided import indexed_argument
from nbkern.plan.tiles import CHUNK
from nbkern.plan.view import View


@dataclass(frozen=True)
class Gathered(Operand):
    """The matrix and its scales have their own number of rows, and the product has one for each index."""

    _: KW_ONLY
    indices: View

    is_k_major = True
    can_swap = False

    @property
    def row_indices(self) -> View:
        return self.indices

    def fit(self, side: Side, dtype: DType, path: str) -> Fitted:
        fitted = super().fit(side, dtype, path)
        # The loader's stride has 32 bits.
        is_too_far_apart = path != "portable" and self._lines(side).strides[-2] > MAX_COUNT
        return fitted._replace(repacks=fitted.repacks or is_too_far_apart)

    def completed(self, load: Load) -> Load:
        return replace(load, kind="gathered", by_threads=True)

    @staticmethod
    def check(kernel: Gemm) -> None:
        if isinstance(kernel, HopperGemm) and (
            kernel.a_tile.bytes < CHUNK * WARP * WARPGROUP or not is_power_of_two(kernel.tiling.depth)
        ):
            raise ValueError("to gather rows, a tile's depth must be a power of two")

    @staticmethod
    def spills(kernel: HopperGemm, side: Side) -> bool:
        """A thread holds the index of each row that it copies."""
        return (kernel.tiling.rows if side == "a" else kernel.tiling.columns) > 128 or kernel.tiling.columns == 224

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        rows = indexed_argument(self._lines(side), self.indices)
        if isinstance(kernel, PortableGemm):
            return rows if side == "a" else {"T": rows}
        return {"source": rows}

    def _lines(self, side: Side) -> View:
        return self.matrix if side == "a" else self.matrix.mT

    def scales_argument(self, side: Side) -> dict[str, Any] | None:
        return indexed_argument(self.scales, self.indices) if self.scales else None
