"""Which kernels a product takes. What the chosen kernel cannot fuse runs before or after it, through scratch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.sm90_plan import NARROW_TILE
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.gemm import complex_numbers, dots, epilogues, tiled
from nbkern.ops.gemm.choice import choose, path_for
from nbkern.ops.gemm.config import GemmConfig, shares_steps
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import closer_major, copy, deliver, repacked
from nbkern.plan.card import Card
from nbkern.plan.dtypes import BY_NAME, DType, float32, function_dtype, int8, stored_dtype, sum_dtype, tfloat32, uint8
from nbkern.plan.strided import is_plain
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.view import View

Outcome = tuple[str, GemmConfig | None]  # the path, and the configuration if it is tiled
_WIDEST_FROM_FLOAT32 = 1024  # columns; each tile across reads such an `a` anew, at twice the bytes


@dataclass(frozen=True)
class Method:
    """How the user wants a product made."""

    dtype: DType  # that the operands are brought to
    arch: str
    config: GemmConfig
    tf32: bool

    @classmethod
    def of(cls, dtype: DType, arch: str, tf32: Any, config: Any) -> Method:
        if not isinstance(config, GemmConfig | None):
            raise TypeError(f"config is {config!r}; it must be an nbkern.GemmConfig or None.")
        return cls(dtype, arch, config or GemmConfig(), read_flag(tf32, "tf32"))

    def on(self, card: Card) -> tuple[str, DType]:
        """The path, and the type in which it multiplies."""
        dtype = tfloat32 if self.tf32 and self.dtype == float32 else self.dtype
        path = path_for(dtype, card, self.arch)
        return path, stored_dtype(dtype) if path == "portable" else dtype


def multiply(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    """The problem's views may have any batch axes, and any of them may be empty."""
    if 0 in problem.batch or (0 in problem.c.shape and not (problem.epilogue and problem.epilogue.reduced)):
        program.reasons.append("The result is empty.")
        return "portable", None
    problem = problem.merged()
    with program.over_batches(problem.views, len(problem.batch), BATCH_AXES) as views:
        problem = problem.with_views(views)
        if 0 in problem.sizes:
            _sum_no_terms(program, problem, method)
            return "portable", None
        if method.dtype.kind != "complex":
            return multiply_reals(program, problem.merged(), method)
        real, made = complex_numbers.as_real(program, problem, method.dtype)
        outcome = multiply_reals(program, real.merged(), replace(method, dtype=real.a.dtype))
        deliver(program, [made], [problem.c])
        return outcome


def run_alone(program: ProgramBuilder, source: View, epilogue: Fused, dtype: DType, purpose: str) -> None:
    """An epilogue on the elements of `source`, with any batch axes, in arithmetic of `dtype`."""
    problem = Problem(Operand(source), Operand(source), source, epilogue).with_merged_batch()
    with program.over_batches(problem.views, len(problem.batch), BATCH_AXES) as views:
        problem = problem.with_views(views)
        assert problem.epilogue is not None
        epilogues.apply(program, problem.a.matrix, problem.epilogue, dtype, purpose)


def _sum_no_terms(program: ProgramBuilder, problem: Problem, method: Method) -> None:
    if problem.epilogue is None:
        copy(program, None, problem.c, "write zeros, as a sum of no terms is")
        return
    epilogue, sums = problem.epilogue, sum_dtype(method.dtype)
    epilogue = replace(epilogue, operands=(*(0.0 for _ in problem.b.matrices[1:]), *epilogue.operands))
    epilogues.apply(program, problem.nowhere(sums), epilogue, sums, "run the epilogue on zeros", reads=False)


def multiply_reals(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    if method.dtype.kind == "uint" and problem.a.dtype == problem.b.dtype == method.dtype == problem.c.dtype:
        method = replace(method, dtype=BY_NAME[method.dtype.name[1:]])  # they wrap alike, so one kernel serves both
        problem = problem.with_views(View(x.pointer, replace(x.layout, dtype=method.dtype)) for x in problem.views)
    (path, dtype), config, epilogue = _path_and_type(problem, method, program.card), method.config, problem.epilogue
    needs_tiles = (
        problem.promotion or dtype.is_fp8 or not problem.batching.plan.is_static or (epilogue and epilogue.normalizes)
    )
    takes_dots = config == GemmConfig() and not needs_tiles and dots.suits(problem, dtype, path)
    is_flat = config.swap or (problem.sizes[0] <= NARROW_TILE and config.swap is None and not config.tile)
    has_wide_tiles = path != "portable" and dtype.bits == 16 and not takes_dots and not is_flat
    if problem.a.transform and (
        not has_wide_tiles or (problem.a.dtype == float32 and problem.sizes[1] > _WIDEST_FROM_FLOAT32)
    ):
        return multiply_reals(program, _after_prologue(program, problem, method), method)
    if len(problem.b.matrices) > 1 and (shares_steps(config) or not has_wide_tiles):
        return multiply_reals(program, _after_second_product(program, problem, method), method)
    choice = None if takes_dots else choose(problem.without_numbers(), dtype, path, program.card, config)
    if epilogue and (choice is None or (epilogue.reduced and (path == "portable" or choice.division.shared_patches))):
        return _before_epilogue(program, problem, method)
    if choice is None:
        dots.plan(program, problem, method.dtype)
        return "portable", None
    tiled.plan(program, problem.T if choice.swap else problem, choice)
    return path, choice.config


def _path_and_type(problem: Problem, method: Method, card: Card) -> tuple[str, DType]:
    """The tensor cores sum 8-bit integers in int32, which serves any integer result up to that width."""
    if method.dtype.is_integer and method.dtype.bits <= 32 and {problem.a.dtype, problem.b.dtype} <= {int8, uint8}:
        path, dtype = replace(method, dtype=problem.a.dtype).on(card)
        if path != "portable":
            return path, dtype
    return method.on(card)


def _after_prologue(program: ProgramBuilder, problem: Problem, method: Method) -> Problem:
    assert problem.a.transform is not None
    program.reasons.append(
        "The prologue runs first, on its own: this product's kernel cannot hold it, or would be slower."
    )
    a, made = problem.a.matrix, program.matrices(problem.a.shape, method.dtype)
    if a.dtype.kind != "float" or not is_plain(a):
        a = repacked(program, a, method.dtype, closer_major(a), f"repack a as {method.dtype}")
    prologue = replace(problem.a.transform, outputs=(made,))
    epilogues.apply(program, a, prologue, sum_dtype(method.dtype), "run the prologue")
    return replace(problem, a=replace(problem.a, matrix=made, transform=None))


def _after_second_product(program: ProgramBuilder, problem: Problem, method: Method) -> Problem:
    """The second sum becomes the epilogue's first operand."""
    assert problem.epilogue is not None
    program.reasons.append("There are two products: only wide, unsplit tiles of 16-bit operands can make both at once.")
    sums = program.matrices(problem.c.shape, sum_dtype(method.dtype))
    first, second = map(Operand, problem.b.matrices)
    multiply_reals(program, Problem(problem.a, second, sums), method)
    return replace(problem, b=first, epilogue=replace(problem.epilogue, operands=(sums, *problem.epilogue.operands)))


def _before_epilogue(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    assert problem.epilogue is not None
    program.reasons.append("The epilogue runs afterwards, on its own: this product's kernel cannot hold it.")
    sums = program.matrices(problem.c.shape, float32 if problem.promotion else sum_dtype(method.dtype))
    outcome = multiply_reals(program, replace(problem, c=sums, epilogue=None), method)
    epilogues.apply(program, sums, problem.epilogue, function_dtype(sums.dtype), "run the epilogue")
    return outcome
