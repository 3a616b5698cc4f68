"""A product's sizes, as far as they decide which kernel is fastest."""

from __future__ import annotations

import math
from typing import NamedTuple

from nbkern.ops.gemm.operands import Fitted
from nbkern.ops.gemm.problem import Problem
from nbkern.ops.gemm.variants import Fit
from nbkern.plan.arithmetic import round_up
from nbkern.plan.view import View

LINE = 128  # bytes of a request to L2


class Extent(NamedTuple):
    """With a `Fit`, it is all that the cost model knows of a problem."""

    shape: tuple[int, ...]  # of the sums
    depth: int
    straddling: tuple[float, float]  # of the lines of `a` and of `b`, the share that starts inside a request
    has_adjacent_columns: bool  # in the result
    sizes: tuple[int, int, int, int]  # in bytes: of `a`, `b`, `c`, and all further arrays

    @classmethod
    def of(cls, problem: Problem, fit: Fit) -> Extent:
        a, b, c = matrices = problem.a.matrix, problem.b.matrix, problem.c
        sizes = _bytes(a), _bytes(b), _bytes(c), sum(map(_bytes, set(problem.views).difference(matrices)))
        straddling = _straddling(a, fit.a), _straddling(b, fit.b)
        return cls(problem.shape, a.shape[-1], straddling, c.strides[-1] == c.dtype.itemsize, sizes)


def class_of(rows: int) -> int:
    """The most rows that share a choice with so many. Tiles are multiples of 16 wide, and of 64 high."""
    return rows if rows <= 16 else round_up(rows, 16 if rows <= 128 else 64)


def _bytes(view: View) -> int:
    return view.dtype.bytes_of(math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride))


def _straddling(matrix: View, fitted: Fitted) -> float:
    pitch = matrix.strides[-2 if fitted.load.major == "row" else -1]
    return 0.0 if fitted.repacks else 1 - math.gcd(pitch, LINE) / LINE
