"""RMSNorm and LayerNorm. A team of threads holds a row in registers, so it is read once."""

import math
from dataclasses import dataclass
from typing import Any

from nbkern import fast, tile
from nbkern.kernels.rowwise.places import indices_of
from nbkern.kernels.rowwise.plan import Norm
from nbkern.tile import Vector, select
from nbkern.tile.experimental import WARP, Kernel, Scalar, as_kernel, register_dtype

_RESIDENT_THREADS = 1024  # on an SM, at the least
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

    def moments(self, mean: Scalar, row_vectors: Scalar) -> Vector:
        """The sum of the squares or, where it centers, those of the deviations' squares and of the deviations."""
        parts = []
        for column, vector in zip(self.columns, self.vectors, strict=True):
            if self.plan.centers:
                deviation = vector - select(column < row_vectors, mean, 0)  # zeros lie beyond the edge
                parts.append(Vector(((deviation * deviation).sum(), deviation.sum())))
            else:
                parts.append(Vector(((vector * vector).sum(),)))
        return sum(parts[1:], parts[0])

    def store(self, out: Any) -> None:
        for column, vector in zip(self.columns, self.vectors, strict=True):
            out.vectors[self.row, column] = vector

    def normalized(self, mean: Scalar, error: Scalar, scale: Scalar, weight: Any, bias: Any) -> "Share":
        plan, results = self.plan, []
        for column, vector in zip(self.columns, self.vectors, strict=True):
            result = (vector - mean - error if plan.centers else vector) * scale
            if plan.weight:
                result *= weight.vectors[column].to(register_dtype(plan.dtype))
            results.append(result + bias.vectors[column].to(register_dtype(plan.dtype)) if plan.bias else result)
        return Share(plan, self.row, self.columns, tuple(results))


def build(plan: Norm) -> Kernel:
    threads, team, stretch, real = plan.threads, plan.team, plan.team * plan.vectors, register_dtype(plan.dtype)
    teams, is_long, centers, has_residual = threads // team, plan.is_long, plan.centers, plan.has_residual
    block = tile.Block(warps=threads // WARP, blocks_per_sm=_RESIDENT_THREADS // threads, reducer=tile.Reducer())

    def own_row(x: Any) -> tuple[Scalar, ...]:
        return indices_of(tile.block_index() * teams + tile.thread_index() // team, x.shape[:-1])

    def load(x: Any, residual: Any, row: tuple[Scalar, ...], start: Scalar) -> Share:
        columns = tuple(start + step + tile.thread_index() % team for step in range(0, stretch, team))
        arrays = (x, residual) if has_residual else (x,)
        loaded = [[array.vectors[row, column] for array in arrays] for column in columns]
        return Share(plan, row, columns, tuple(sum(terms[1:], terms[0]) for terms in loaded))

    def over_team(values: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        return block.reducer.sum(values) if team > WARP else tuple(tile.warp_sum(value, team) for value in values)

    def error_and_scale(moments: Vector, width: Scalar, eps: Scalar) -> tuple[Scalar, Scalar]:
        """The deviations' own mean is the error of the rounded mean, which matters where that is large beside them."""
        sums = over_team(moments.values)
        variance, error = sums[0] * fast.reciprocal(width), sums[1] / width if centers else 0
        if centers:
            variance = select(variance < math.inf, tile.maximum(variance - error * error, 0), variance)
        return error, fast.rsqrt(variance + eps)

    Rows, Results = (kind(plan.dtype, plan.axes + 1, vec=plan.vec) for kind in (tile.Input, tile.Output))
    Weight, Bias = (tile.Input(dtype or plan.dtype, 1, vec=plan.vec) for dtype in (plan.weight, plan.bias))

    @as_kernel(block)
    def norm(x: Rows, residual: Rows, weight: Weight, bias: Bias, eps: real, out: Results, sums: Results) -> None:
        if tile.block_index() == 0:  # a decoding step finds these in DRAM, and has no registers to load them early
            for column in range(tile.thread_index() * _PREFETCHED, x.shape[-1], threads * _PREFETCHED):
                weight.prefetch(column)
                bias.prefetch(column)
        row, width, length = own_row(x), real(x.shape[-1]), x.vectors.shape[-1]
        held, mean = load(x, residual, row, 0), real(0)
        if has_residual:
            held.store(sums)
        if centers:
            total = held.total()
            if is_long:
                for start in range(stretch, length, stretch):
                    total += load(x, residual, row, start).total()
            # ptxas could fuse a plain product into some of its uses, and then the deviations would differ.
            mean = fast.fma(over_team((total,))[0], fast.reciprocal(width), 0.0)
        moments = held.moments(mean, length)
        if is_long:
            for start in range(stretch, length, stretch):
                moments += load(x, residual, row, start).moments(mean, length)
        error, scale = error_and_scale(moments, width, eps)
        held.normalized(mean, error, scale, weight, bias).store(out)
        if is_long:
            for start in range(stretch, length, stretch):
                further = load(x, residual, row, start)
                if has_residual:
                    further.store(sums)
                further.normalized(mean, error, scale, weight, bias).store(out)

    return norm
