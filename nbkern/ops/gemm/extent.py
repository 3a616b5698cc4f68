"""A product's sizes, as far as they decide which kernel is fastest."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from nbkern.ops.gemm.fit import Fit
from nbkern.ops.gemm.operands import Change
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.arithmetic import round_up
from nbkern.plan.tiles import Major
from nbkern.plan.traced import atomic, gcd
from nbkern.plan.view import View

LINE = 128  # bytes of a request to L2


class Extent(NamedTuple):
    """With a `Fit`, it is all that the cost model knows of a problem."""

    shape: tuple[int, ...]  # of the sums
    depth: int
    alignments: tuple[int, ...]  # in bytes, up to LINE: of the lines of `a`, `b` and `c`
    has_adjacent_columns: bool  # in the result
    sizes: tuple[int, int, int, int]  # in bytes: of `a`, `b`, `c`, and all further arrays

    @property
    def is_aligned(self) -> bool:
        """No line of an operand straddles two of L2's."""
        return min(self.alignments[:2]) == LINE

    @classmethod
    def of(cls, problem: Problem, fit: Fit) -> Extent:
        a, b, c = matrices = problem.a.matrix, problem.b.matrix, problem.c
        further = {view.pointer: view for view in problem.views if all(view.pointer != it.pointer for it in matrices)}
        of_operands = _bytes(a) // problem.a.rereads, _bytes(b) // problem.b.rereads
        sizes = *of_operands, _bytes(c), sum(map(_bytes, further.values()))
        majors = *(None if it.repacks else it.load.major for it in (fit.a, fit.b)), fit.result_major
        alignments = tuple(map(_alignment, matrices, majors))
        depth = fit.batching.mean_terms(a.shape[-1], problem.shape)
        return cls(problem.shape, depth, alignments, c.strides[-1] == c.dtype.itemsize, sizes)


def in_class(problem: Problem) -> Problem:
    """One to choose for, not to run: it has the largest sizes that share a choice with this one's.

    Tiles are multiples of 16 wide, or of 32 if wide, and of 64 high. The cost changes smoothly with K.
    In 64 bits, either side may meet a width that is only a multiple of 16.
    """

    def resized(*steps: int) -> Change:
        return lambda view: view.restrided((*view.shape[:-2], *map(_rounded, view.shape[-2:], steps)), view.strides)

    rows, columns = (16, 16) if problem.a.dtype.bits == 64 else (64, 32)
    a, b = problem.a.map_views(resized(rows, 0)), problem.b.map_views(resized(0, columns))
    of_result = resized(rows, columns)
    epilogue = problem.epilogue and problem.epilogue.map_views(of_result)
    return replace(problem, a=a, b=b, c=of_result(problem.c), epilogue=epilogue)


@atomic
def _rounded(size: int, step: int) -> int:
    """A `step` of 0 gives 16 classes in each octave."""
    if size <= 128:
        return size if size <= 16 else round_up(size, 16)
    return round_up(size, step or max(64, 1 << (size - 1).bit_length() - 5))


def _bytes(view: View) -> int:
    return view.dtype.bytes_of(math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride))


def _alignment(matrix: View, major: Major | None) -> int:
    """With no major, that of its repacked copy."""
    return gcd(matrix.strides[-2 if major == "row" else -1], LINE) if major else LINE
