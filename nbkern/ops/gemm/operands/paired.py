"""Two matrices as the `b` of one product, so that a thread holds the same column of both sums."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from nbkern.kernels.gemm.plan import AmpereGemm, Gemm, Load, Side
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.ops.gemm.operands import Change, Operand
from nbkern.plan.view import View


@dataclass(frozen=True)
class Paired(Operand):
    _: KW_ONLY
    second: View

    is_k_major = True

    @property
    def matrices(self) -> tuple[View, ...]:
        return self.matrix, self.second

    @property
    def can_swap(self) -> bool:
        return False

    def map_matrices(self, change: Change) -> Self:
        return replace(self, matrix=change(self.matrix), second=change(self.second))

    def completed(self, load: Load) -> Load:
        return replace(load, kind="paired")

    @staticmethod
    def check(kernel: Gemm) -> None:
        columns = kernel.tiling.columns
        if isinstance(kernel, HopperGemm) and (kernel.b_tile.panels > 1 or columns % 64):
            raise ValueError("a dual product's tile must be 128 bytes deep, and a multiple of 64 columns wide")
        if isinstance(kernel, AmpereGemm) and columns < 32 * kernel.warps[1]:
            raise ValueError("a dual product needs 32 columns for each warp")

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        first, second = (self.matrix_argument(matrix, kernel, side) for matrix in self.matrices)
        return {"first": first, "second": second}
