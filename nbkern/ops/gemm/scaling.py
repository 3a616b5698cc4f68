"""How a product, grouped or not, takes its scales.

Scales that stay the same along K join the epilogue. The others multiply each step's product as it is promoted.

Blocks that are a multiple of 32 deep run on the tensor cores, though on sm80 an odd multiple makes the operands float16
first. Other depths, and blocks along K on the portable path, make them float32, and `tf32` then applies. int8 beside
FP8, and FP8 on a card with no such tensor cores, become float16. Compiled for sm_100, the kernel with block scales
spills a few registers.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbkern.kernels.gemm.plan import Promotion
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.flags import read_flag
from nbkern.ops.functions.marked import Binding, version_of
from nbkern.ops.functions.roles import Broadcast, PerColumn
from nbkern.ops.gemm.broadcast import BroadcastShapes, check_numbers
from nbkern.ops.gemm.dispatch import Method, run_alone
from nbkern.ops.gemm.fused import Fused
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.result_types import requested_dtype
from nbkern.ops.gemm.scales import Scales
from nbkern.ops.layers.functions import epilogue, plus
from nbkern.plan.card import Card
from nbkern.plan.dtypes import LARGEST, DType, bfloat16, float16, float32, int8
from nbkern.plan.layout import Layout, broadcast_shapes
from nbkern.plan.packing import Packing, element_of
from nbkern.plan.program import Request
from nbkern.plan.view import View

_SHALLOWEST_STEP = 32  # terms of one 8-bit instruction
_MOST_INT8_TERMS = 2**17 - 1  # whose sum fits int32


class ScaledKeywords(NamedTuple):
    """Those of `scaled_matmul` and `grouped_matmul`."""

    dtype: Any
    tf32: Any
    config: Any
    block_a: Any
    block_b: Any
    fast_accumulate: Any
    built_in: Binding | None  # of the scales and the bias
    epilogue: Binding | None


@epilogue
def apply_scales(total: float, scale_a: Broadcast, scale_b: Broadcast, bias: PerColumn | None = None) -> float:
    """Of a huge or tiny scale, a part comes last, so that nothing leaves float32's range unless the result does."""
    is_huge, is_tiny = abs(scale_a) > 2.0**64, abs(scale_a) < 2.0**-94
    first = 2.0**64 if is_huge else 2.0**-94 if is_tiny else scale_a
    # A product inside a branch would be made again for each element, and not once for its row.
    last = (scale_a if is_huge | is_tiny else 1.0) * (2.0**-64 if is_huge else 2.0**94 if is_tiny else 1.0)
    return plus(total * first * scale_b * last, bias)


@epilogue
def apply_a_then_b(total: float, scale_a: Broadcast, scale_b: Broadcast, bias: PerColumn | None = None) -> float:
    """After block scales, a sum can have any size. What is left of those is at least 1, so it comes last."""
    return plus(total * scale_a * scale_b, bias)


@epilogue
def apply_b_then_a(total: float, scale_a: Broadcast, scale_b: Broadcast, bias: PerColumn | None = None) -> float:
    return plus(total * scale_b * scale_a, bias)


@epilogue
def dequantize(value: float, scale: Broadcast) -> float:
    return value * scale


def scaled_method_and_dtype(
    request: Request, matrices: Mapping[str, Layout], out: Layout | None, functions: Sequence[Binding | None]
) -> tuple[Method, DType]:
    """As `method_and_dtype`. The method's type is `a`'s, until `Scaling.applied` settles it."""
    keywords: ScaledKeywords = request.settings
    for name, layout in matrices.items():
        if isinstance(element_of(layout.dtype), Packing):
            raise TypeError(
                f"{name} is packed with its own scales, so use linear or matmul; only a 2:4 one takes others."
            )
        if element_of(layout.dtype) not in LARGEST:
            kinds = ", ".join(map(str, LARGEST))
            raise TypeError(f"{name} has dtype {layout.dtype}; with scales it must be one of {kinds}: see quantize.")
    stored = requested_dtype(out, keywords.dtype) or bfloat16
    if stored.kind != "float":
        raise TypeError(f"{'out' if out else 'dtype'} is {stored}; a scaled product's result must be a real float.")
    check_numbers(functions, float32)
    return Method.of(matrices["a"].dtype, request.arch, keywords.tf32, keywords.config), stored


def operands_of(program: ProgramBuilder, binding: Binding) -> list[Any]:
    """`scale_a`, `scale_b` and `bias`, each a view, a number or None."""
    return [program.named.get(name, value) for name, value in zip(binding.names, binding.values, strict=True)]


@dataclass(frozen=True)
class Scaling:
    sides: tuple[Scales, Scales]
    bias: View | None
    fast_accumulate: bool

    @classmethod
    def of(
        cls,
        program: ProgramBuilder,
        shapes: BroadcastShapes,
        problem: Problem,
        operands: Sequence[Any],
        keywords: ScaledKeywords,
    ) -> Scaling:
        (scale_a, scale_b, bias), block_a, block_b = operands, keywords.block_a, keywords.block_b
        fast_accumulate = read_flag(keywords.fast_accumulate, "fast_accumulate")
        sides = Scales.of("a", scale_a, block_a, problem.a.matrix), Scales.of("b", scale_b, block_b, problem.b.matrix)
        if isinstance(bias, float):
            raise ValueError(f"bias is {bias}; it must be an array, with a value for each column.")
        return cls(sides, bias and shapes.operand(program, bias, "bias", "PerColumn"), fast_accumulate)

    def applied(
        self, program: ProgramBuilder, problem: Problem, method: Method, own: Fused | None
    ) -> tuple[Problem, Method, Fused | None]:
        """The product to make, how, and its epilogue, which ends with the user's `own`."""
        if 0 in problem.c.shape or 0 in problem.a.shape:
            return problem, replace(method, dtype=float32), self._epilogue(problem, (1.0, 1.0), own)
        path, terms = program.card.highest_path(method.arch), problem.a.shape[-1]
        changing = [side for side in self.sides if side.changes_along_k]
        depth = math.gcd(Promotion.depth, *(side.depth for side in changing))
        inner, outer = list(self.sides), list(self.sides)
        if len(changing) == 1:  # the other side's scales come too late to keep the sum in range
            place = self.sides.index(changing[0])
            inner[place], outer[place] = changing[0].balanced(program)
        dtype = _operand_dtype(problem, program.card, path, depth)
        may_overflow = dtype == int8 and terms > _MOST_INT8_TERMS
        path = path if problem.b.suits_tensor_cores(dtype) else "portable"
        if problem.b.must_swap and (changing or may_overflow) and (path == "portable" or depth < Promotion.depth):
            raise ValueError(
                f"b is sparse. Scales that change along K, or over {_MOST_INT8_TERMS:,} terms of int8, then need "
                f"tensor cores for these types, and blocks that are a multiple of {Promotion.depth} deep."
            )
        if depth < _SHALLOWEST_STEP or (path == "portable" and (changing or may_overflow)):
            program.reasons.append("This path cannot promote such sums, so the operands become float32 first.")
            of_a, of_b = inner
            a = problem.a.map_matrices(lambda matrix: _dequantized(program, matrix, of_a))
            b = problem.b.map_matrices(lambda matrix: _dequantized(program, matrix.mT, of_b).mT)
            problem, dtype = replace(problem, a=a, b=b), float32
        elif changing or may_overflow or (dtype.is_fp8 and not self.fast_accumulate):
            program.reasons.append(f"The sum of each {depth} terms is added into float32.")
            problem = _promoted(program, problem, inner, depth)
        steady = [_steady(program, side, problem.c.shape) for side in outer]
        return problem, replace(method, dtype=dtype), self._epilogue(problem, steady, own)

    def _epilogue(self, problem: Problem, steady: Sequence[View | float], own: Fused | None) -> Fused | None:
        if self.bias is None and problem.promotion and list(steady) == [1.0, 1.0]:
            return own
        a_changes, b_changes = (side.changes_along_k for side in self.sides)
        function = apply_b_then_a if a_changes else apply_a_then_b if b_changes else apply_scales
        fused = Fused(version_of(function), (*steady, self.bias), row_indices=problem.a.row_indices)
        return fused if own is None else fused.then(own)


def _promoted(program: ProgramBuilder, problem: Problem, sides: Sequence[Scales], depth: int) -> Problem:
    spans, grids = [], []
    for side, operand in zip(sides, (problem.a, problem.b), strict=True):
        is_wide = (side.span % Promotion.SPAN == 0 or side.span >= side.lines > 1) and not operand.row_indices
        spans.append((Promotion.SPAN if is_wide else 1) * side.changes_along_k)
        grids.append(side.on_grid(program, spans[-1], depth) if side.changes_along_k else None)
    a, b = replace(problem.a, scales=grids[0]), replace(problem.b, scales=grids[1] and grids[1].mT)
    return replace(problem, a=a, b=b, promotion=Promotion(depth, *spans))


def _operand_dtype(problem: Problem, card: Card, path: str, depth: int) -> DType:
    """Their own where the tensor cores take it. Otherwise float16, which holds every 8-bit value."""
    a, b = problem.a.dtype, problem.b.dtype
    has_fp8 = path != "portable" and card.capability >= (8, 9)
    is_too_shallow = path == "sm80" and depth == _SHALLOWEST_STEP
    return a if (a == b == int8 or (a.is_fp8 and b.is_fp8 and has_fp8)) and not is_too_shallow else float16


def _steady(program: ProgramBuilder, scales: Scales, shape: tuple[int, ...]) -> View | float:
    """As an operand of the epilogue, unless they change along K."""
    if scales.changes_along_k or not isinstance(scales.values, View):
        return 1.0 if isinstance(scales.values, View) else scales.values
    by_line = scales.on_grid(program, 1, scales.terms)
    if scales.name == "scale_a":  # its rows are a's, which a gather picks from
        return by_line.broadcast_to((*by_line.shape[:-1], shape[-1]))
    return by_line.mT.broadcast_to(shape)


def _dequantized(program: ProgramBuilder, values: View, scales: Scales) -> View:
    if not scales.changes_along_k:
        return values
    factors = scales.on_grid(program, 1, 1)
    distinct = broadcast_shapes(*(view.without_broadcast_batch().shape for view in (values, factors)))
    made = program.matrices(distinct, float32)
    source, factors = (view.restrided(distinct, view.strides) for view in (values, factors))
    run_alone(program, source, Fused(version_of(dequantize), (factors,), (made,)), float32, f"apply {scales.name}")
    return made.broadcast_to(values.shape)
