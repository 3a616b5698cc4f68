"""RMSNorm and LayerNorm. A team of threads holds a row in registers, so it is read once."""

import math
from dataclasses import dataclass, replace
from typing import Any

from nbkern import fast, tile
from nbkern.kernels.rowwise.plan import Norm
from nbkern.kernels.rowwise.teams import Teams
from nbkern.tile import Vector, select
from nbkern.tile.experimental import Kernel, Scalar, as_kernel, register_dtype

_PREFETCHED = 16  # elements by each instruction


@dataclass(frozen=True)
class Share:
    """A thread's elements of `x + residual`, from one stretch of its row."""

    plan: Norm
    row: tuple[Scalar, ...]
    columns: tuple[Scalar, ...]  # of its vectors
    vectors: tuple[Vector, ...]

    def total(self) -> Scalar:
        return Vector(tuple(vector.sum() for vector in self.vectors)).sum()

    def centered(self, mean: Scalar, row_vectors: Scalar) -> "Share":
        """If the plan says so. Zeros stay beyond the edge."""
        if not self.plan.centers:
            return self
        pairs = zip(self.columns, self.vectors, strict=True)
        return replace(self, vectors=tuple(vector - select(column < row_vectors, mean, 0) for column, vector in pairs))

    def moments(self) -> Vector:
        """The sum of the squares and, where it centers, that of the elements."""
        parts = [Vector(((it * it).sum(), *[it.sum()] * self.plan.centers)) for it in self.vectors]
        return sum(parts[1:], parts[0])

    def store(self, out: Any) -> None:
        for column, vector in zip(self.columns, self.vectors, strict=True):
            out.vectors[self.row, column] = vector

    def normalized(self, error: Scalar, scale: Scalar, weight: Any, bias: Any) -> "Share":
        plan, results = self.plan, []
        for column, vector in zip(self.columns, self.vectors, strict=True):
            result = (vector - error if plan.centers else vector) * scale
            if plan.weight:
                result *= weight.vectors[column].to(register_dtype(plan.dtype))
            results.append(result + bias.vectors[column].to(register_dtype(plan.dtype)) if plan.bias else result)
        return Share(plan, self.row, self.columns, tuple(results))


def build(plan: Norm) -> Kernel:
    teams, real = Teams.of(plan.team), register_dtype(plan.dtype)
    centers, has_residual = plan.centers, plan.has_residual
    threads, stretch, is_long = plan.team.block_threads, plan.team.stretch, plan.team.is_outgrown

    def prefetch(x: Any, residual: Any, ahead: Scalar) -> None:
        """An SM holds few wide rows, and would leave memory idle while it sums them."""
        if plan.prefetches:
            row = teams.row(tile.block_index() + ahead, x)
            for array in (x, residual) if has_residual else (x,):
                for start in range(0, stretch * plan.vec, threads * _PREFETCHED):
                    array.prefetch(row, start + tile.thread_index() * _PREFETCHED)

    def load(x: Any, residual: Any, row: tuple[Scalar, ...], start: Scalar) -> Share:
        columns = teams.columns(start)
        arrays = (x, residual) if has_residual else (x,)
        loaded = [[array.vectors[row, column] for array in arrays] for column in columns]
        return Share(plan, row, columns, tuple(sum(terms[1:], terms[0]) for terms in loaded))

    def error_and_scale(moments: Vector, width: Scalar, eps: Scalar) -> tuple[Scalar, Scalar]:
        """The deviations' own mean is the error of the rounded mean, which matters where that is large beside them."""
        sums = teams.sum(moments.values)
        variance, error = sums[0] * fast.reciprocal(width), sums[1] / width if centers else 0
        if centers:
            variance = select(variance < math.inf, tile.maximum(variance - error * error, 0), variance)
        return error, fast.rsqrt(variance + eps)

    Rows, Results = (kind(plan.dtype, plan.axes + 1, vec=plan.vec) for kind in (tile.Input, tile.Output))
    Weight, Bias = (tile.Input(dtype or plan.dtype, 1, vec=plan.vec) for dtype in (plan.weight, plan.bias))

    @as_kernel(teams.block)
    def norm(
        x: Rows, residual: Rows, weight: Weight, bias: Bias, eps: real, ahead: tile.int32, out: Results, sums: Results
    ) -> None:
        if tile.block_index() == 0:  # a decoding step finds these in DRAM, and has no registers to load them early
            for column in range(tile.thread_index() * _PREFETCHED, x.shape[-1], threads * _PREFETCHED):
                weight.prefetch(column)
                bias.prefetch(column)
        row, width, length = teams.row(tile.block_index(), x), real(x.shape[-1]), x.vectors.shape[-1]
        held, mean = load(x, residual, row, 0), real(0)
        prefetch(x, residual, ahead)
        if has_residual:
            held.store(sums)
        if centers:
            total = held.total()
            if is_long:
                for start in range(stretch, length, stretch):
                    total += load(x, residual, row, start).total()
            # ptxas could fuse a plain product into some of its uses, and then the deviations would differ.
            mean = fast.fma(teams.sum((total,))[0], fast.reciprocal(width), 0.0)
        deviations = held.centered(mean, length)
        moments = deviations.moments()
        if is_long:
            for start in range(stretch, length, stretch):
                moments += load(x, residual, row, start).centered(mean, length).moments()
        error, scale = error_and_scale(moments, width, eps)
        deviations.normalized(error, scale, weight, bias).store(out)
        if is_long:
            for start in range(stretch, length, stretch):
                further = load(x, residual, row, start)
                if has_residual:
                    further.store(sums)
                further.centered(mean, length).normalized(error, scale, weight, bias).store(out)

    return norm
