"""A float32 operand that a pass cuts into slices, if it is the kernel's `b`. A repair reads the matrix itself."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from nbkern.kernels.gemm.plan import Gemm, Load, Side
from nbkern.kernels.gemm.plan.slices import SLICES, STEP, Slice
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.operands import Fitted, Operand
from nbkern.ops.repack import as_plain
from nbkern.plan.arithmetic import ceil_div, divisors, round_up
from nbkern.plan.dtypes import DType, bfloat16, float32
from nbkern.plan.program import Work
from nbkern.plan.strided import has_vectors, strided
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.view import View


@dataclass(frozen=True)
class Sliced(Operand):
    _: KW_ONLY
    slices: View | None = None  # once they are made; as a `b`, whichever way it is turned

    def fit(self, side: Side, dtype: DType, path: str) -> Fitted:
        if side == "a":
            return super().fit(side, dtype, path)
        return Fitted(Sliced, Load(bfloat16, "column", "sliced", slices=SLICES), repacks=self.slices is None)

    def repacked(self, program: ProgramBuilder, load: Load, name: str) -> Self:
        if load.slices == 1:
            return super().repacked(program, load, name)
        lines = as_plain(program, self.matrix, float32, name).mT
        made = program.matrices(slices_shape(lines), bfloat16)
        tiles = (*made.shape[:-2], ceil_div(made.shape[-2], Slice.LINES), ceil_div(lines.shape[-1], STEP))
        arguments = {"source": strided(lines), "target": strided(made), "tiles": divisors(tiles, BATCH_AXES + 1)}
        work = Work(bytes_moved=bfloat16.bytes_of(made.layout.size) + float32.bytes_of(made.layout.size // SLICES))
        plan, purpose = Slice(has_vectors(lines, Slice.VEC)), f"cut {name} into {SLICES} slices of {bfloat16}"
        program.launch("gemm.passes.slices", plan, math.prod(tiles), arguments, purpose, work)
        return replace(self, matrix=lines.mT, slices=made.broadcast_to((*lines.shape[:-2], *made.shape[-2:])).mT)

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        if side == "a":
            return super().argument(kernel, side)
        assert self.slices is not None
        return {"tiles": self.matrix_argument(self.slices, kernel, side)}


def slices_shape(lines: View) -> tuple[int, ...]:
    """For matrices with K along their rows."""
    *outer, terms = lines.without_broadcast_batch().shape
    return *outer, SLICES * round_up(terms, STEP)
