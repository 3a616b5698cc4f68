"""Which kernels a product takes. What the chosen kernel cannot fuse runs before or after it, through scratch.

An epilogue runs in the product's kernel or, for split tiles, in the one that adds their parts. Its reductions are fused
only in unsplit tiles. A prologue is fused with 16-bit operands on the tensor cores, where the cost model expects that
to beat a pass over `a`, or a config names a tile. Dot products fuse neither.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.passes.plan import Apply
from nbkern.kernels.gemm.plan import Side
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.gemm import complex_numbers, dots, doubles, epilogues, gemv, row_panels, tiled
from nbkern.ops.gemm.choice import Way, choose, is_quicker, path_for
from nbkern.ops.gemm.config import CLUSTER_SPLIT_K, GemmConfig
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.problem import FEW_LINES, Problem
from nbkern.ops.gemm.ranking import Choice
from nbkern.ops.gemm.rates import RATES
from nbkern.ops.gemm.slicing import beats_dots, sliced_panels
from nbkern.ops.repack import copy, deliver
from nbkern.plan.arithmetic import ceil_div
from nbkern.plan.card import Card
from nbkern.plan.dtypes import (
    BY_NAME,
    DType,
    float16,
    float32,
    float64,
    function_dtype,
    int8,
    stored_dtype,
    sum_dtype,
    tfloat32,
    uint8,
)
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.view import View

Outcome = tuple[str, GemmConfig | None]  # the path, and the configuration if it is tiled
_WIDEST_FROM_FLOAT32 = 1024  # columns; each tile across reads such an `a` anew, at twice the bytes
_PASS_SHARE = 0.57  # of memory's rate, that a prologue's own pass reaches
_FUSED_MARGIN = 1.12  # a product with a prologue takes so much longer than the cost model says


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

    def may_slice(self, card: Card) -> bool:
        return self.on(card) == ("portable", float32) and card.highest_path(self.arch) == "sm90"

    def for_operands(self, a: DType, b: DType, card: Card) -> tuple[str, DType]:
        """As `on`, but the tensor cores sum 8-bit integers in int32, which serves any result up to that width."""
        if self.dtype.is_integer and self.dtype.bits <= 32 and {a, b} <= {int8, uint8}:
            path, dtype = replace(self, dtype=a).on(card)
            if path != "portable":
                return path, dtype
        return self.on(card)

    @property
    def for_intermediates(self) -> Method:
        """float16 could overflow where the result does not. TF32 has its precision, and float32's range."""
        return replace(self, dtype=float32, tf32=True) if self.dtype == float16 else self


def multiply(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    """The problem's views may have any batch axes, and any of them may be empty."""
    if 0 in problem.batch or (0 in problem.c.shape and not (problem.epilogue and problem.epilogue.reduced)):
        program.reasons.append("The result is empty.")
        return "portable", None
    problem = problem.merged()
    is_repeated = len(problem.batch) > BATCH_AXES  # over some axes, without which the others may merge further
    with program.over_batches(problem.views, len(problem.batch), BATCH_AXES) as views:
        problem = problem.with_views(views)
        if 0 in problem.sizes:
            _sum_no_terms(program, problem, method)
            return "portable", None
        if method.dtype.kind != "complex":
            return multiply_reals(program, problem.merged() if is_repeated else problem, method)
        real, made = complex_numbers.as_real(program, problem, method.dtype, method.arch)
        outcome = multiply_reals(program, real, replace(method, dtype=real.a.dtype))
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
    if height := _panel_height(problem, None, sums):
        row_panels.reduce_in_panels(program, problem, height, sums, lambda it: _sum_no_terms(program, it, method))
        return
    epilogue = replace(epilogue, operands=(*(0.0 for _ in problem.b.matrices[1:]), *epilogue.operands))
    epilogues.apply(program, problem.nowhere(sums), epilogue, sums, "run the epilogue on zeros", reads=False)


def multiply_reals(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    if method.dtype.kind == "uint" and problem.a.dtype == problem.b.dtype == method.dtype == problem.c.dtype:
        method = replace(method, dtype=BY_NAME[method.dtype.name[1:]])  # they wrap alike, so one kernel serves both
        problem = problem.with_views(x.as_type(method.dtype) for x in problem.views)
    (path, dtype), config, epilogue = _path_and_type(problem, method, program.card), method.config, problem.epilogue
    needs_tiles = (
        problem.promotion or dtype.is_fp8 or not problem.batching.plan.is_static or (epilogue and epilogue.normalizes)
    )
    takes_dots = config == GemmConfig() and not needs_tiles and dots.suits(problem, dtype, path)
    can_fuse = path != "portable" and dtype.bits == 16 and not takes_dots
    if can_fuse and path == "sm90" and config == GemmConfig() and gemv.suits(problem, dtype, program.card):
        gemv.plan(program, problem, dtype)
        return path, None
    if simpler := problem.b.simplified(program, problem, method, can_fuse):
        return multiply_reals(program, simpler, method)
    if problem.a.transform and not (can_fuse and _fuses_transform(problem, "a", dtype, path, program.card, config)):
        return multiply_reals(program, replace(problem, a=problem.a.transformed(program, method.dtype, "a")), method)
    if problem.b.transform and not (can_fuse and _fuses_transform(problem, "b", dtype, path, program.card, config)):
        return multiply_reals(
            program, replace(problem, b=problem.b.T.transformed(program, method.dtype, "b").T), method
        )
    if path == "portable" and method.may_slice(program.card) and (not takes_dots or beats_dots(problem)):
        panels = program.in_turn(sliced_panels(program, problem, config))
        if outcomes := [multiply_reals(program, panel, method) for panel in panels]:
            return outcomes[0]
    splits_in_clusters = epilogue and epilogue.reduced and config.schedule == CLUSTER_SPLIT_K
    is_tiled = not (takes_dots or splits_in_clusters)
    choice = choose(problem, dtype, path, program.card, config, program.tuning) if is_tiled else None
    if choice and not program.has_room_for(1) and not (config.schedule or config.splits):  # not even for partial sums
        choice = choose(problem, dtype, path, program.card, replace(config, schedule="tiles"))
    fusing, sums = choice if _fuses(choice, epilogue) else None, function_dtype(_sum_dtype(problem, method))
    if height := _panel_height(problem, fusing, sums):
        problem = with_packed_b(program, problem, method)
        return row_panels.reduce_in_panels(
            program, problem, height, sums, lambda panel: multiply_reals(program, panel, method)
        )
    if epilogue and not fusing:
        return _before_epilogue(program, problem, method)
    if choice is None:
        dots.plan(program, problem, method.dtype)
        return "portable", None
    tiled.plan(program, problem.T if choice.swap else problem, choice)
    return path, choice.config


def with_packed_b(program: ProgramBuilder, problem: Problem, method: Method) -> Problem:
    """For several launches that read one `b`, none of which then repacks it."""
    path, dtype = _path_and_type(problem, method, program.card)
    fitted = problem.b.fit("b", dtype, path)
    return replace(problem, b=problem.b.repacked(program, fitted.load, "b")) if fitted.repacks else problem


def _fuses(choice: Choice | None, epilogue: Fused | None) -> bool:
    """The portable kernel has no registers to spare, so it reduces only where that saves the whole matrix."""
    if not (choice and epilogue and epilogue.reduced):
        return choice is not None
    return not (choice.division.shared_patches or (choice.path == "portable" and epilogue.stored))


def _panel_height(problem: Problem, fusing: Choice | None, dtype: DType) -> int | None:
    """If its epilogue only reduces, and would take too much scratch: for the sums too, if no kernel is `fusing` it."""
    if not problem.epilogue or problem.epilogue.stored:
        return None
    if fusing:
        seen, kernel = problem.T if fusing.swap else problem, fusing.kernel
        assert seen.epilogue is not None
        numbers = epilogues.count_parts(seen.epilogue, seen.c.shape, kernel.tiling, kernel.warps)
    else:
        numbers = epilogues.count_parts(problem.epilogue, problem.c.shape, Apply.TILING, Apply.warps)
        numbers += problem.c.layout.size if problem.sizes[2] else 0
    if numbers * dtype.itemsize <= row_panels.MOST_BYTES:
        return None
    height = row_panels.height_of(problem, ceil_div(numbers, problem.sizes[0]) * dtype.itemsize)
    return height if height < problem.sizes[0] else None


def _sum_dtype(problem: Problem, method: Method) -> DType:
    return float32 if problem.promotion else sum_dtype(method.dtype)


def _path_and_type(problem: Problem, method: Method, card: Card) -> tuple[str, DType]:
    if problem.promotion and method.dtype == float32:  # in slices
        return "sm90", float32
    path, dtype = method.for_operands(problem.a.dtype, problem.b.dtype, card)
    if dtype == float64 and card.highest_path(method.arch) == "sm90" and doubles.suits(problem):
        return "sm90", dtype
    return (path, dtype) if problem.b.suits_tensor_cores(dtype) else replace(method, arch="portable").on(card)


def _fuses_transform(problem: Problem, side: Side, dtype: DType, path: str, card: Card, config: GemmConfig) -> bool:
    operand, (rows, columns, _) = getattr(problem, side), problem.sizes
    across = columns if side == "a" else rows
    if operand.dtype == float32 and across > _WIDEST_FROM_FLOAT32:
        return False
    try:
        choose(problem, dtype, path, card, config)
    except ValueError:  # no kernel that the config allows can hold it
        return False
    if config.tile or (side == "b" and columns > FEW_LINES and operand.rereads == 1):  # weights are never copied for it
        return True
    bare: dict[str, Any] = {side: replace(operand, transform=None)}
    ways = Way(problem, dtype, path), Way(replace(problem, **bare), dtype, path)
    is_extra, size = not bare[side].fit(side, dtype, path).repacks, operand.matrix.layout.size
    moved = (operand.dtype.bytes_of(size) + dtype.bytes_of(size)) // operand.rereads
    moving = (1 << moved.bit_length()) * 0.75 / (RATES.memory_bytes * card.sms)  # by its octave, to be remembered
    if operand.rereads > 1:  # the fused function would run that often on each element, and a pass only once
        return is_quicker(*ways, card, config, RATES.extra_launch * is_extra + moving)
    # A pass costs nothing if the operand must be repacked anyway.
    return is_quicker(*ways, card, config, (RATES.extra_launch + moving / _PASS_SHARE) * is_extra, _FUSED_MARGIN)


def _before_epilogue(program: ProgramBuilder, problem: Problem, method: Method) -> Outcome:
    assert problem.epilogue is not None
    program.reasons.append("The epilogue runs afterwards, on its own: this product's kernel cannot hold it.")
    sums = program.matrices(problem.c.shape, _sum_dtype(problem, method))
    outcome = multiply_reals(program, replace(problem, c=sums, epilogue=None), method)
    epilogues.apply(program, sums, problem.epilogue, function_dtype(sums.dtype), "run the epilogue")
    return outcome
