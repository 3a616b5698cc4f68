"""The second pass of `gemm_softmax`. A team of threads holds a row in registers, so it is read once."""

import functools
import math
from collections.abc import Iterable
from typing import Any

from nbkern import fast, tile
from nbkern.kernels.rowwise.plan import Softmax
from nbkern.kernels.rowwise.teams import Teams
from nbkern.tile import Vector, convert, float32, int32, select
from nbkern.tile.experimental import Kernel, Scalar, as_kernel, elements

_LOG2_E = math.log2(math.e)


def _largest(values: Iterable[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(elements.extreme, "max"), values)


def build(plan: Softmax) -> Kernel:
    teams = Teams.of(plan.team)

    def own_row(x: Any) -> tuple[Scalar, ...]:
        """The last rows go first, since the product has left them in L2."""
        return teams.row(tile.block_count() - 1 - tile.block_index(), x)

    def store(weights: list[Vector], row: tuple[Scalar, ...], out: Any) -> None:
        (total,) = teams.sum((Vector(tuple(vector.sum() for vector in weights)).sum(),))
        for column, vector in zip(teams.columns(), weights, strict=True):
            out.vectors[row, column] = vector * fast.reciprocal(total)

    def normalize_scores(scores: Any, out: Any) -> None:
        row, columns = own_row(scores), teams.columns()
        held = [scores.vectors[row, column] for column in columns]
        pairs = [(it, column < scores.vectors.shape[-1]) for it, column in zip(held, columns, strict=True)]
        top = teams.max(_largest(select(counts, _largest(it.values), -math.inf) for it, counts in pairs))
        below = [vector - select(counts, top, math.inf) for vector, counts in pairs]
        store([Vector(tuple(fast.exp(it) for it in vector.values)) for vector in below], row, out)

    def normalize_distances(distances: Any, tops: Any, per_tile: Scalar, out: Any) -> None:
        assert plan.distances is not None
        row, columns, rate = own_row(distances), teams.columns(), -_LOG2_E / plan.distances.steps
        held = [distances.vectors[row, column] for column in columns]
        own = [tops[row, convert((convert(column, float32) + 0.5) * per_tile, int32)] for column in columns]
        own = [select(column < out.vectors.shape[-1], it, -math.inf) for column, it in zip(columns, own, strict=True)]
        top = teams.max(_largest(own))
        exponents = (
            it.to(int32).to(float32) * rate + (mine - top) * _LOG2_E for it, mine in zip(held, own, strict=True)
        )
        store([Vector(tuple(map(fast.exp2, vector.values))) for vector in exponents], row, out)

    Source, Tops = tile.Input(plan.source, plan.axes + 1, vec=plan.vec), tile.Input(float32, plan.axes + 1)
    Results = tile.Output(plan.dtype, plan.axes + 1, vec=plan.vec)

    def softmax(scores: Source, out: Results) -> None:
        normalize_scores(scores, out)

    def softmax_of_distances(scores: Source, tops: Tops, per_tile: float32, out: Results) -> None:
        normalize_distances(scores, tops, per_tile, out)

    return as_kernel(teams.block)(softmax_of_distances if plan.distances else softmax)
