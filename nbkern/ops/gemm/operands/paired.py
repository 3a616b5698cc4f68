"""Two matrices as the `b` of one product, so that a thread holds the same column of both sums."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from nbkern.kernels.gemm.plan import Gemm, Load, Side
from nbkern.kernels.gemm.plan.sm80 import AmpereGemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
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

    @property
    def singles(self) -> tuple[Operand, ...]:
        return tuple(Operand(matrix, self.transform) for matrix in self.matrices)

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
        config = method.config
        may_swap = problem.is_flat and problem.batching.plan.is_static and not config.tile
        swaps = may_swap if config.swap is None else config.swap
        if can_fuse and not swaps and not shares_steps(config):
            return None
        program.reasons.append(
            "There are two products: only wide, unsplit tiles of 16-bit operands can make both at once."
        )
        return _in_turn(program, problem, method)

    def argument(self, kernel: Gemm, side: Side) -> dict[str, Any]:
        first, second = (self.matrix_argument(matrix, kernel, side) for matrix in self.matrices)
        return {"first": first, "second": second}


@dataclass(frozen=True)
class Apart(Operand):
    """Two operands as a `Paired` is, of kinds that no kernel can pair."""

    _: KW_ONLY
    operands: tuple[Operand, ...]

    can_swap = False
    is_strided = False

    @property
    def matrices(self) -> tuple[View, ...]:
        return tuple(it.matrix for it in self.operands)

    @property
    def singles(self) -> tuple[Operand, ...]:
        return self.operands

    def map_matrices(self, change: Change) -> Self:
        return replace(
            self, matrix=change(self.matrix), operands=tuple(it.map_matrices(change) for it in self.operands)
        )

    def simplified(self, program: ProgramBuilder, problem: Problem, method: Method, can_fuse: bool) -> Problem:
        program.reasons.append("There are two products: a kernel takes one packed weight.")
        return _in_turn(program, problem, method)


def as_one(first: Operand, *others: Operand) -> Operand:
    if not others:
        return first
    (second,) = others
    if first.is_strided and second.is_strided:
        return Paired(first.matrix, second=second.matrix)
    return Apart(first.matrix, operands=(first, second))


def _in_turn(program: ProgramBuilder, problem: Problem, method: Method) -> Problem:
    """The second sum is made first, and becomes the epilogue's first operand."""
    first, second = problem.b.singles
    epilogue, shape = problem.epilogue, problem.c.without_broadcast_batch().shape  # groups share their rows
    sums = program.matrices(shape, sum_dtype(method.dtype)).broadcast_to(problem.c.shape)
    assert epilogue is not None
    multiply_reals(program, Problem(problem.a, second, sums, batching=problem.batching), method)
    return replace(problem, b=first, epilogue=replace(epilogue, operands=(sums, *epilogue.operands)))
