"""A complex128 matrix as the real operand that it stands for, with no copy."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.kernels.gemm.plan.double import ComplexLoad
from nbkern.ops.gemm.operands import Fitted, Operand
from nbkern.plan.dtypes import DType, complex128, float64
from nbkern.plan.tiles import aligned_major
from nbkern.plan.view import View


@dataclass(frozen=True)
class ComplexOperand(Operand):
    """Its matrix has the real one's shape, with half the stride on each doubled axis. Only its loader can read that.

    The other operand is of this kind too. TMA must be able to load the complex matrices as they lie.
    """

    _: KW_ONLY
    line_span: int  # real lines for each complex one. The terms are always doubled

    is_strided = False

    @classmethod
    def of(cls, numbers: View, side: Side) -> ComplexOperand:
        (*batch, rows, columns), (*strides, down, across) = numbers.shape, numbers.strides
        span = 1 if side == "a" else 2
        matrix = numbers.restrided((*batch, rows * span, columns * 2), (*strides, down // span, across // 2))
        return cls(matrix.as_type(float64), line_span=span)

    @property
    def rereads(self) -> int:
        return self.line_span

    def fit(self, side: Side, dtype: DType, path: str) -> Fitted:
        major = aligned_major(self._numbers(side))
        assert major is not None
        return Fitted(type(self), ComplexLoad(float64, major, "complex", spans=self._spans(side)), repacks=False)

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        numbers = self._numbers(side)
        pairs = side_by_side(numbers) if kernel.load(side).major == "row" else side_by_side(numbers.mT).mT
        return {"pairs": self.matrix_argument(pairs, kernel, side)}

    def _spans(self, side: Side) -> tuple[int, int]:
        return (self.line_span, 2) if side == "a" else (2, self.line_span)

    def _numbers(self, side: Side) -> View:
        (*batch, rows, columns), (*strides, down, across) = self.matrix.shape, self.matrix.strides
        height, width = self._spans(side)
        shape = *batch, rows // height, columns // width
        return self.matrix.restrided(shape, (*strides, down * height, across * width)).as_type(complex128)


def side_by_side(numbers: View) -> View:
    """Rows of adjacent complex numbers, as real rows of twice the length."""
    real = numbers.parts()[0]
    return real.restrided((*real.shape[:-1], 2 * real.shape[-1]), (*real.strides[:-1], real.dtype.itemsize))
