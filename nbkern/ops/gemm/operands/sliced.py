"""A float32 operand of the 16-bit tensor cores. A pass cuts it into slices, and a repair reads the matrix itself."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from nbkern.kernels.gemm.plan import K_MAJOR, Gemm, Load, Side
from nbkern.kernels.gemm.slices_plan import SLICES, STEP, Slice
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.operands import Fitted, Operand
from nbkern.ops.repack import as_plain
from nbkern.plan.arithmetic import ceil_div, divisors, round_up
from nbkern.plan.dtypes import DType, bfloat16, float32
from nbkern.plan.program import Work
from nbkern.plan.strided import has_vectors, indexed_argument, is_plain, strided
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.view import View


@dataclass(frozen=True)
class Sliced(Operand):
    _: KW_ONLY
    indices: View | None = None  # of an `a` whose rows are gathered, which the pass does
    slices: View | None = None  # once they are made

    @classmethod
    def of(cls, operand: Operand) -> Sliced:
        return cls(operand.matrix, indices=operand.row_indices)

    @property
    def row_indices(self) -> View | None:
        return self.indices

    @property
    def T(self) -> Self:
        return replace(super().T, slices=self.slices and self.slices.mT)

    def fit(self, side: Side, dtype: DType, path: str) -> Fitted:
        return Fitted(Sliced, Load(bfloat16, K_MAJOR[side], "sliced", slices=SLICES), repacks=self.slices is None)

    @staticmethod
    def check(kernel: Gemm) -> None:
        if kernel.tiling.depth != STEP or kernel.parts > 1:
            raise ValueError(f"on the tensor cores, a tile of float32 is {STEP} deep and has 128 x 128 sums at most")

    def scratch_bytes(self, side: Side) -> int:
        """Of its slices, and of a copy as plain float32 if the pass needs one."""
        matrix = self.matrix.without_broadcast_batch()
        copied = 0 if matrix.dtype == float32 and is_plain(matrix) else float32.bytes_of(matrix.layout.size)
        return copied + bfloat16.bytes_of(math.prod(self._slices_shape(matrix if side == "a" else matrix.mT)))

    def repacked(self, program: ProgramBuilder, load: Load, name: str) -> Self:
        matrix, is_a = as_plain(program, self.matrix, float32, name), load.major == K_MAJOR["a"]
        lines = matrix if is_a else matrix.mT
        made = program.matrices(self._slices_shape(lines), bfloat16)
        tiles = (*made.shape[:-2], ceil_div(made.shape[-2], Slice.LINES), ceil_div(lines.shape[-1], STEP))
        arguments = {
            "source": indexed_argument(lines, self.indices),
            "target": strided(made),
            "tiles": divisors(tiles, BATCH_AXES + 1),
        }
        work = Work(bytes_moved=bfloat16.bytes_of(made.layout.size) + float32.bytes_of(made.layout.size // SLICES))
        plan, purpose = Slice(has_vectors(lines, Slice.VEC)), f"cut {name} into {SLICES} slices of {bfloat16}"
        program.launch("gemm.slices", plan, math.prod(tiles), arguments, purpose, work)
        made = made.broadcast_to((*lines.shape[:-2], *made.shape[-2:]))
        return replace(self, matrix=matrix, slices=made if is_a else made.mT)

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        assert self.slices is not None
        return {"tiles": self.matrix_argument(self.slices, kernel, side)}

    def _slices_shape(self, lines: View) -> tuple[int, ...]:
        *batch, count, terms = lines.without_broadcast_batch().shape
        return *batch, self.indices.shape[0] if self.indices else count, SLICES * round_up(terms, STEP)
