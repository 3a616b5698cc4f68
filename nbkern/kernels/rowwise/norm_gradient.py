"""The gradients of RMSNorm and LayerNorm. A team takes many rows in turn, and holds its sums for the weight."""

from dataclasses import dataclass, replace
from typing import Any

from nbkern import fast, tile
from nbkern.kernels.rowwise.plan import NormGradient
from nbkern.kernels.rowwise.teams import Teams
from nbkern.tile import Vector, convert, select
from nbkern.tile.experimental import Kernel, Scalar, as_kernel, register_dtype

_PREFETCHED = 16  # elements by each instruction

Vectors = tuple[Vector, ...]


@dataclass(frozen=True)
class Share:
    """A thread's elements of one stretch of a row. Beyond the edge they are zeros."""

    columns: tuple[Scalar, ...]
    x: Vectors
    grads: Vectors  # of the result
    weighted: Vectors  # those times the weight

    def total(self) -> Scalar:
        return Vector(tuple(it.sum() for it in self.x)).sum()

    def less(self, mean: Scalar, length: Scalar) -> "Share":
        pairs = zip(self.columns, self.x, strict=True)
        return replace(self, x=tuple(it - select(column < length, mean, 0) for column, it in pairs))

    def moments(self, centers: bool) -> Vector:
        pairs = zip(self.x, self.weighted, strict=True)
        parts = [Vector(((x * x).sum(), (x * g).sum(), *[x.sum(), g.sum()] * centers)) for x, g in pairs]
        return sum(parts[1:], parts[0])


@dataclass(frozen=True)
class Statistics:
    """Of a row's deviations from its rounded mean."""

    error: Scalar  # their own mean
    scale: Scalar
    along: Scalar  # the mean of the weighted gradient times the normalized element
    mean_grad: Scalar

    def normalized(self, deviations: Vector) -> Vector:
        return (deviations - self.error) * self.scale

    def gradient(self, deviations: Vector, weighted: Vector) -> Vector:
        return (weighted - self.mean_grad - self.normalized(deviations) * self.along) * self.scale


def build(plan: NormGradient) -> Kernel:
    teams, real, centers = Teams.of(plan.team, plan.RESIDENT_THREADS), register_dtype(plan.dtype), plan.centers
    stretch, is_long, per_block = plan.team.stretch, plan.team.is_outgrown, plan.team.per_block
    kinds = [0] * plan.sums_weight + [1] * plan.sums_bias

    def load(arrays: tuple[Any, ...], row: Scalar, start: Scalar) -> Share:
        (x, grad, weight), columns = arrays, teams.columns(start)
        elements, grads = (tuple(array.vectors[row, it] for it in columns) for array in (x, grad))
        pairs = zip(grads, columns, strict=True)
        weighted = tuple(it * weight.vectors[column].to(real) for it, column in pairs) if plan.weight else grads
        return Share(columns, elements, grads, weighted)

    def prefetch(arrays: tuple[Any, ...], row: Scalar) -> None:
        for array in arrays:
            for start in range(0, stretch * plan.vec, plan.team.threads * _PREFETCHED):
                array.prefetch(row, start + tile.thread_index() % plan.team.threads * _PREFETCHED)

    def centered(share: Share, mean: Scalar, length: Scalar) -> Share:
        return share.less(mean, length) if centers else share

    def statistics(moments: Vector, width: Scalar, eps: Scalar, exists: Scalar) -> Statistics:
        squares, products, *means = (it / width for it in teams.sum(moments.values))
        error, mean_grad = means or (0, 0)
        scale = select(exists, fast.rsqrt(tile.maximum(squares - error * error, 0) + eps), 0.0)
        return Statistics(error, scale, (products - error * mean_grad) * scale, mean_grad)

    def finish(share: Share, row: Scalar, of_row: Statistics, passing: Any, out: Any) -> tuple[Vectors, ...]:
        """Stores the gradient of `x`, and gives the terms of the weight's and the bias's."""
        for column, x, weighted in zip(share.columns, share.x, share.weighted, strict=True):
            own = of_row.gradient(x, weighted)
            out.vectors[row, column] = own + passing.vectors[row, column] if plan.has_residual else own
        terms = tuple(grad * of_row.normalized(x) for grad, x in zip(share.grads, share.x, strict=True)), share.grads
        return tuple(terms[it] for it in kinds)

    def nothing() -> tuple[Vectors, ...]:
        return ((Vector((convert(0, real),) * plan.vec),) * plan.team.vectors,) * len(kinds)

    def added(sums: tuple[Vectors, ...], terms: tuple[Vectors, ...]) -> tuple[Vectors, ...]:
        return tuple(tuple(a + b for a, b in zip(*pair, strict=True)) for pair in zip(sums, terms, strict=True))

    def stored(parts: Any, team: Scalar, start: Scalar) -> tuple[Vectors, ...]:
        return tuple(tuple(parts.vectors[at, team, it] for it in teams.columns(start)) for at in range(len(kinds)))

    def store(parts: Any, team: Scalar, start: Scalar, sums: tuple[Vectors, ...]) -> None:
        for at, vectors in enumerate(sums):
            for column, vector in zip(teams.columns(start), vectors, strict=True):
                parts.vectors[at, team, column] = vector

    Rows, Results = (kind(plan.dtype, vec=plan.vec) for kind in (tile.Input, tile.Output))
    Weight, Parts = tile.Input(plan.weight or plan.dtype, 1, vec=plan.vec), tile.Output(real, 3, vec=plan.vec)

    @as_kernel(teams.block)
    def norm_gradient(
        grad: Rows, x: Rows, weight: Weight, passing: Rows, eps: real, out: Results, parts: Parts
    ) -> None:
        width, length, count = real(x.shape[1]), x.vectors.shape[1], tile.block_count() * per_block
        team, arrays = tile.block_index() * per_block + tile.thread_index() // plan.team.threads, (x, grad, weight)
        sums = nothing()
        if is_long:
            for start in range(stretch, length, stretch):
                store(parts, team, start, sums)
        for first in range(0, x.shape[0] - tile.block_index() * per_block, count):
            row, mean = first + team, real(0)
            held = load(arrays, row, 0)
            prefetch((x, grad), row + count)
            if centers:
                total = held.total()
                if is_long:
                    for start in range(stretch, length, stretch):
                        total += load(arrays, row, start).total()
                mean = fast.fma(
                    teams.sum((total,))[0], fast.reciprocal(width), 0.0
                )  # so that it is never fused further
            deviations = centered(held, mean, length)
            moments = deviations.moments(centers)
            if is_long:
                for start in range(stretch, length, stretch):
                    moments += centered(load(arrays, row, start), mean, length).moments(centers)
            of_row = statistics(moments, width, eps, row < x.shape[0])
            sums = added(sums, finish(deviations, row, of_row, passing, out))
            if is_long:
                for start in range(stretch, length, stretch):
                    terms = finish(centered(load(arrays, row, start), mean, length), row, of_row, passing, out)
                    store(parts, team, start, added(stored(parts, team, start), terms))
        store(parts, team, 0, sums)

    return norm_gradient
