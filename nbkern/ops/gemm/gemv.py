"""Plans a weight's product with a few rows as one launch, in which no two blocks share a sum.

On Hopper it takes up to 16 rows, or 8 beside a weight of 4 bits, if they are contiguous and in whole chunks. A batch of
weights, a prologue, a reduction or a config takes the tiled kernel. So does a weight with few, very long rows.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nbkern.kernels.gemm.gemv.plan import LINE, STEP_BYTES, Gemv
from nbkern.kernels.gemm.plan.packed import PackedLoad
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.epilogues import epilogue_argument
from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.packed import Packed
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.arithmetic import ceil_div, divisor
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType, float32
from nbkern.plan.packing import Packing
from nbkern.plan.program import Work, numbered
from nbkern.plan.strided import has_vectors, is_plain, strided
from nbkern.plan.tiles import CHUNK
from nbkern.plan.traced import least
from nbkern.plan.view import View

_FEWEST_DENSE = 2**22  # elements; a smaller weight is not worth a kernel of its own
_LONGEST_ROW = 2**30  # bytes, since the kernel counts them in 32 bits
_LONG_ROW = 64 * STEP_BYTES
_FEWEST_LONG_ROWS = 12  # for each SM, since no two SMs share a row


class _Weight(NamedTuple):
    """As the kernel reads it, with a row for each output."""

    packing: Packing | None
    codes: View
    scales: tuple[View, ...] = ()


class Norm(NamedTuple):
    weight: View
    eps: float


def suits(problem: Problem, dtype: DType, card: Card) -> bool:
    """For a product that would take Hopper's tensor cores in 16 bits."""
    (rows, columns, _), epilogue = problem.sizes, problem.epilogue
    if (
        not problem.batching.plan.is_static
        or problem.promotion
        or (epilogue and (epilogue.reduced or epilogue.normalizes))
    ):
        return False
    if rows > _most_rows(None) or math.prod(problem.batch) > 1 or not _lies_in_chunks(problem.a, dtype):
        return False
    weights = _weights_of(problem.b, dtype)
    if len(weights) < len(problem.b.matrices) or len({it.packing for it in weights}) > 1:
        return False
    if rows > _most_rows(weights[0].packing):
        return False
    width = _bytes_in_row(weights[0].codes)
    fills_card = width <= _LONG_ROW or columns >= _FEWEST_LONG_ROWS * card.sms
    is_countable = width < _LONGEST_ROW and all(0 <= it.codes.strides[-2] < _LONGEST_ROW for it in weights)
    return fills_card and is_countable and all(map(is_plain, problem.stored))


def can_normalize(problem: Problem, weight: View) -> bool:
    rows, _, terms = problem.sizes
    return (
        rows <= Gemv.NORMALIZED_ROWS
        and rows * terms <= Gemv.NORMALIZED
        and weight.dtype.bits <= 32
        and has_vectors(weight, LINE)
    )


def plan(program: ProgramBuilder, problem: Problem, dtype: DType, norm: Norm | None = None) -> None:
    (vectors, _, terms), rows = problem.sizes, problem.c.shape[-1]
    weights, epilogue = _weights_of(problem.b, dtype), problem.epilogue and problem.epilogue.T
    function = epilogue.as_epilogue(sums=len(weights)).one_by_one() if epilogue else None
    kernel = Gemv(
        dtype,
        weights[0].packing,
        problem.c.dtype,
        function,
        LINE if vectors <= LINE else 2 * LINE,
        norm and norm.weight.dtype,
    )
    tiling, lines, sms = kernel.tiling, ceil_div(rows, LINE), program.card.sms
    blocks = least(lines, sms * ceil_div(rows, sms * kernel.warps * tiling.rows))
    bands, steps = ceil_div(ceil_div(lines, blocks) * LINE, tiling.rows), ceil_div(terms, tiling.depth)
    program.reasons.append("There are few rows, so each block streams whole rows of the weight, and its warps share K.")
    codes, scales = [it.codes for it in weights], [view for it in weights for view in it.scales]
    moved = sum(it.layout.size * it.dtype.itemsize for it in (*codes, *scales, problem.a.matrix, *problem.stored))
    work = Work.on_path("sm80", blocks * bands * kernel.lines * LINE * kernel.columns * steps * tiling.depth, moved)
    with epilogue_argument(program, epilogue, problem.c.mT.shape, tiling, (1, 1), float32) as fused:
        arguments = {
            "weights": {"codes": _in_bytes(codes), "scales": _in_bytes(scales), "rows": rows, "steps": steps},
            "vectors": strided(problem.a.matrix),
            "norm": norm and {"weight": strided(norm.weight.with_axis(0)), "eps": norm.eps, "inverse_width": 1 / terms},
            "results": {"targets": numbered(strided(c.mT) for c in problem.stored), "epilogue": fused},
            "deal": {"lines": lines // blocks, "longer": lines % blocks},
            "shares": divisor(kernel.warps // bands),
        }
        program.launch("gemm.gemv.sm90", kernel, blocks, arguments, "multiply", work)


def kernels_for(fit: Fit) -> list[Gemv]:
    """That the swapped product may take with few rows."""
    weight, x = fit.a, fit.b
    if (
        x.kind is not Operand
        or weight.kind not in (Operand, Packed)
        or not fit.batching.plan.is_static
        or fit.promotion
    ):
        return []
    if (weight.load.major, x.load.major, x.load.dtype.bits) != ("row", "column", 16) or weight.repacks or x.repacks:
        return []
    if weight.load.transform or x.load.transform or (fit.epilogue and fit.epilogue.reductions):
        return []
    packing, epilogue = weight.load.packing if isinstance(weight.load, PackedLoad) else None, fit.epilogue
    counts = range(LINE, _most_rows(packing) + 1, LINE)
    return [Gemv(x.load.dtype, packing, fit.result_dtype, epilogue and epilogue.one_by_one(), it) for it in counts]


def _most_rows(packing: Packing | None) -> int:
    """With more, loading them takes longer than the weight."""
    return LINE if packing and packing.format.bits < 8 else 2 * LINE


def _weights_of(b: Operand, dtype: DType) -> list[_Weight]:
    """Those that the kernel can read."""
    found = []
    for it in b.singles:
        if type(it) is Packed and it.is_in_order and not it.transform:
            found.append(_Weight(it.storage.packing, it.part(it.storage.codes), (it.part(it.storage.scales),)))
        elif type(it) is Operand and it.matrix.layout.size >= _FEWEST_DENSE and _lies_in_chunks(it.T, dtype):
            found.append(_Weight(None, it.matrix.mT))
    return found


def _lies_in_chunks(operand: Operand, dtype: DType) -> bool:
    is_bare = type(operand) is Operand and not (operand.transform or operand.scales)
    return is_bare and operand.dtype == dtype and has_vectors(operand.matrix, CHUNK // dtype.itemsize)


def _bytes_in_row(matrix: View) -> int:
    return matrix.shape[-1] * matrix.dtype.itemsize


def _in_bytes(matrices: list[View]) -> dict[str, Any]:
    return numbered(strided(it) | {"columns": _bytes_in_row(it)} for it in matrices)
