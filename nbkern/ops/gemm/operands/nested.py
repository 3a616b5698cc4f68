"""An operand whose K runs over two axes that do not fold into one."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from nbkern.kernels.gemm.plan import Gemm, Load, Side
from nbkern.ops.gemm.operands import Operand
from nbkern.plan.arithmetic import divisor, round_up
from nbkern.plan.view import View

DEEPEST = 64  # terms of a step, which must not cross the end of the inner axis


@dataclass(frozen=True)
class Nested(Operand):
    """Its matrix has all of K, padded to whole steps, with the inner axis's stride. Only its own loader can read that.

    So it must have 16 bits, need no repacking and leave a batch axis to spare. The other operand is nested alike.
    """

    _: KW_ONLY
    inner: int  # its length
    outer_stride: int
    deepest: int

    is_strided = False

    @classmethod
    def of(cls, parts: View, deepest: int = DEEPEST) -> Nested:
        """An `a` from (*batch, outer axis, rows, inner axis)."""
        (*batch, outer, rows, inner), (*strides, outer_stride, down, across) = parts.shape, parts.strides
        matrix = parts.restrided((*batch, rows, outer * round_up(inner, deepest)), (*strides, down, across))
        return cls(matrix, inner=inner, outer_stride=outer_stride, deepest=deepest)

    def completed(self, load: Load) -> Load:
        return replace(load, kind="nested", deepest=self.deepest)

    @staticmethod
    def check(kernel: Gemm) -> None:
        for deepest in filter(None, (kernel.a.deepest, kernel.b.deepest)):
            if deepest % kernel.tiling.depth:
                raise ValueError(f"where K runs over two axes, a tile's depth must divide {deepest}")

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        lines, pitch = self.matrix if side == "a" else self.matrix.mT, round_up(self.inner, self.deepest)
        (*batch, count, terms), (*strides, down, across) = lines.shape, lines.strides
        parts = lines.restrided(
            (*batch, terms // pitch, count, self.inner), (*strides, self.outer_stride, down, across)
        )
        matrices = self.matrix_argument(parts if side == "a" else parts.mT, kernel, side)
        return {"matrices": matrices, "pitch": divisor(pitch)}
