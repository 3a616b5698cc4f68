"""A complex product as one real product, with the same four multiplications a term.

With real and imaginary parts side by side in the rows of a and c, each element of b becomes [[re, im], [-im, re]].
Hopper's float64 kernel gives that product from the numbers as they lie. For the others, b is rewritten.
"""

from __future__ import annotations

from nbkern.kernels.gemm.plan import Side
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.dots import is_tiny
from nbkern.ops.gemm.operands.complex_numbers import ComplexOperand, side_by_side
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.repack import closer_major, copy, repacked
from nbkern.plan.dtypes import DType, complex128
from nbkern.plan.layout import Layout
from nbkern.plan.program import Pointer
from nbkern.plan.tiles import aligned_major
from nbkern.plan.view import View, part_dtype


def as_real(program: ProgramBuilder, problem: Problem, dtype: DType, arch: str) -> tuple[Problem, View]:
    """The real problem, merged, and the complex array in which its result appears."""
    rows, columns, depth = problem.sizes
    if dtype == complex128 and program.card.highest_path(arch) == "sm90" and not is_tiny(rows * 2 * columns, 2 * depth):
        return _as_read(program, problem)
    real, made = _rewritten(program, problem, dtype)
    return real.merged(), made


def _as_read(program: ProgramBuilder, problem: Problem) -> tuple[Problem, View]:
    if not _has_adjacent_parts(c := problem.c) and _has_adjacent_parts(c.mT):
        transposed, made = _as_read(program, problem.T)
        return transposed, made.mT
    program.reasons.append("The complex product is a real one with two sizes doubled, as the kernel reads it.")

    def operand(matrix: View, side: Side) -> ComplexOperand:
        if matrix.dtype != complex128 or not aligned_major(matrix):
            purpose = f"repack an operand as aligned {complex128}"
            matrix = repacked(program, matrix, complex128, closer_major(matrix), purpose)
        return ComplexOperand.of(matrix, side)

    c = c if _has_adjacent_parts(c) else program.matrices(c.shape, c.dtype)
    return Problem(operand(problem.a.matrix, "a"), operand(problem.b.matrix, "b"), side_by_side(c)), c


def _rewritten(program: ProgramBuilder, problem: Problem, dtype: DType) -> tuple[Problem, View]:
    a, b, c = problem.a.matrix, problem.b.matrix, problem.c
    a_size, b_size, c_size = (x.without_broadcast_batch().layout.size for x in (a, b, c))
    if 2 * (a_size + c_size) < b_size:  # as b.T @ a.T, at worst b is copied once, instead of being doubled
        transposed, made = _rewritten(program, problem.T, dtype)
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
        side_by_side(a), doubled.broadcast_to((*problem.batch, 2 * depth, 2 * columns)), side_by_side(c)
    ), c


def _has_adjacent_parts(view: View) -> bool:
    return view.shape[-1] == 1 or view.strides[-1] == view.dtype.itemsize
