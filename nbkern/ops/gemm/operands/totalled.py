"""A 16-bit `a` with no batch, whose rows the product's own kernel adds up, step by step."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from nbkern.kernels.gemm.plan import Gemm, Load, Side
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.operands import Operand
from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.dtypes import float32
from nbkern.plan.program import Launch
from nbkern.plan.strided import strided
from nbkern.plan.view import View

SHALLOWEST = 32  # terms of a step


@dataclass(frozen=True)
class Totalled(Operand):
    _: KW_ONLY
    parts: View  # with room for any tile's steps
    columns: int  # of the result

    can_swap = False

    @classmethod
    def of(cls, program: ProgramBuilder, matrix: View, columns: int) -> Totalled:
        rows, terms = matrix.shape
        return cls(matrix, parts=program.matrices((ceil_div(terms, SHALLOWEST), rows), float32), columns=columns)

    def written_parts(self, depth: int) -> View:
        """By a kernel whose tiles are so deep."""
        return self.parts.restrided((ceil_div(self.shape[-1], depth), self.parts.shape[1]), self.parts.strides)

    def completed(self, load: Load) -> Load:
        return replace(load, kind="totalled")

    @staticmethod
    def check(kernel: Gemm) -> None:
        if kernel.tiling.depth < SHALLOWEST:
            raise ValueError(f"to add up an operand's rows, a tile must be {SHALLOWEST} deep or more")

    def transform_argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        across = divisor(ceil_div(self.columns, kernel.tiling.columns))
        return {"parts": strided(self.parts), "tiles_across": across, "starts_early": False}


def starting_early(launch: Launch) -> Launch:
    """Any other launch than a totalled product's stays as it is."""
    prologue = launch.arguments.get("prologue") or {}
    if "starts_early" not in prologue:
        return launch
    return replace(launch, arguments={**launch.arguments, "prologue": prologue | {"starts_early": True}})
