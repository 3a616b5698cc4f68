"""Two matrices as the `b` of one product, so that a thread holds the same column of both sums."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from nbkern.kernels.gemm.plan import AmpereGemm, Gemm, Load, Side
from nbkern.kernels.gemm.sm90_plan import HopperGemm
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.config import shares_steps
from nbkern.ops.gemm.dispatch import Method, multiply_reals
from nbkern.ops.gemm.operands import Change, Operand
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.dtypes import sum_dtype
from nbkern.plan.view import View


@dataclass(frozen=True)
class Paired(Operand):
    _: KW_ONLY
    second: View

    is_k_major = True
    can_swap = False

    @property
    def matrices(self) -> tuple[View, ...]:
        return self.matrix, self.second

    def map_matrices(self, change: Change) -> Self:
        return replace(self, matrix=change(self.matrix), second=change(self.second))

    def completed(self, load: Load) -> Load:
        return replace(load, kind="paired")

    @staticmethod
    def check(kernel: Gemm) -> None:
        columns = kernel.tiling.columns
        if kernel.b.transform:
            raise ValueError("a dual product's `b` has no prologue")
        if isinstance(kernel, HopperGemm) and (kernel.b_tile.panels > 1 or columns % 64):
            raise ValueError("a dual product's tile must be 128 bytes deep, and a multiple of 64 columns wide")
        if isinstance(kernel, AmpereGemm) and columns < 32 * kernel.warps[1]:
            raise ValueError("a dual product needs 32 columns for each warp")

    def simplified(self, program: ProgramBuilder, problem: Problem, method: Method, can_fuse: bool) -> Problem | None:
        """The second sum is made first, and becomes the epilogue's first operand."""
        config, epilogue = method.config, problem.epilogue
        swaps = problem.is_flat and not config.tile if config.swap is None else config.swap
        if can_fuse and not swaps and not shares_steps(config):
            return None
        assert epilogue is not None
        program.reasons.append(
            "There are two products: only wide, unsplit tiles of 16-bit operands can make both at once."
        )
        sums = program.matrices(problem.c.shape, sum_dtype(method.dtype))
        first, second = (Operand(matrix, self.transform) for matrix in self.matrices)
        multiply_reals(program, Problem(problem.a, second, sums), method)
        return replace(problem, b=first, epilogue=replace(epilogue, operands=(sums, *epilogue.operands)))

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        first, second = (self.matrix_argument(matrix, kernel, side) for matrix in self.matrices)
        return {"first": first, "second": second}
