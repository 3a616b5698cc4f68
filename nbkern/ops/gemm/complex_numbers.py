"""A complex product as one real product, with the same four multiplications a term.

With real and imaginary parts side by side in the rows of a and c, each element of b becomes [[re, im], [-im, re]].
"""

from __future__ import annotations

from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import copy, repacked
from nbkern.plan.dtypes import DType
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer
from nbkern.plan.view import View, part_dtype


def as_real(program: ProgramBuilder, problem: Problem, dtype: DType) -> tuple[Problem, View]:
    """The real problem, and the complex array in which its result appears."""
    a, b, c = problem.a.matrix, problem.b.matrix, problem.c
    a_size, b_size, c_size = (x.without_broadcast_batch().layout.size for x in (a, b, c))
    if 2 * (a_size + c_size) < b_size:  # as b.T @ a.T, at worst b is copied once, instead of being doubled
        transposed, made = as_real(program, problem.T, dtype)
        return transposed, made.mT
    program.reasons.append(
        "The complex product is a real one with two sizes doubled, for which an operand is rewritten."
    )
    if a.dtype != dtype or not _has_adjacent_parts(a):
        a = repacked(program, a, dtype, "row", f"repack an operand as rows of {dtype}")
    if not _has_adjacent_parts(c):
        c = program.matrices(c.shape, c.dtype)

    b, real = b.without_broadcast_batch(), part_dtype(dtype)
    *batch, depth, columns = b.shape
    doubled = program.matrices((*batch, 2 * depth, 2 * columns), real)
    *batch_strides, down, across = doubled.strides
    (re, im), layout = b.parts(), Layout(b.shape, (*batch_strides, 2 * down, 2 * across), real, real.itemsize)
    for part, offset in ((re, 0), (im, across), (im, down), (re, down + across)):
        corner = View(Pointer(doubled.pointer.buffer, offset), layout)
        copy(program, part, corner, "rewrite an operand as a real matrix", negates=offset == down)
    return Problem.dense(
        _side_by_side(a), doubled.broadcast_to((*problem.batch, 2 * depth, 2 * columns)), _side_by_side(c)
    ), c


def _has_adjacent_parts(view: View) -> bool:
    return view.shape[-1] == 1 or view.strides[-1] == view.dtype.itemsize


def _side_by_side(view: View) -> View:
    real = view.parts()[0]
    return real.restrided((*view.shape[:-1], 2 * view.shape[-1]), (*view.strides[:-1], real.dtype.itemsize))
