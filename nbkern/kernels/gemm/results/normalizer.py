"""The softmax of rows that lie whole in a warp, or in the same warps of a cluster's blocks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nbkern import fast
from nbkern.kernels.reductions import State, exp_below, larger, reducer
from nbkern.plan.fusion import Reduction
from nbkern.tile import Fragment, device_function, lane_index, select, when
from nbkern.tile.experimental import QUAD, Place, Scalar, Scratch, bind, cluster_rank, end_basic_block, over_lanes

_cluster = bind("cluster")
_CHAINS = 4  # of a reduction, so that few instructions wait for the one before


@dataclass(frozen=True)
class Normalizer:
    """In a cluster, each block may take only one tile: it meets the others at a barrier that all threads count in."""

    cluster: int
    totals: Scratch | None  # a slab for each block, with each row's maximum and sum

    def finish(self, scores: Fragment, place: Place, columns: Scalar) -> Fragment:
        """Of a result that has so many columns."""
        scores, rows = masked(scores, columns - place.column), range(len(scores.layout.thread_rows()))
        tops = [over_row(larger, scores.row(row)) for row in rows]
        weights = scores.each(lambda score, row, _: exp_below(score, tops[row]))
        own = [(tops[row], over_row(operator.add, weights.row(row))) for row in rows]
        whole = self._over_cluster(own, scores) if self.totals else own
        return weights.times_rows(
            tuple(exp_below(mine, top) * fast.reciprocal(total) for mine, (top, total) in zip(tops, whole, strict=True))
        )

    def _over_cluster(self, own: list[State], scores: Fragment) -> list[State]:
        assert self.totals is not None
        rows, merge = scores.layout.thread_rows(), reducer(Reduction("softmax", by_row=True), scores.dtype).merged
        for first in range(0, self.cluster, QUAD):
            rank = first + lane_index() % QUAD
            with when(rank < self.cluster):
                for row, state in zip(rows, own, strict=True):
                    _cluster.store_pair(self.totals[cluster_rank(self.cluster)].moved(2 * row).address, rank, state)
        _cluster.meet()
        return [
            functools.reduce(merge, [self.totals[rank].read(2 * row, 2) for rank in range(self.cluster)])
            for row in rows
        ]


@device_function
def masked(scores: Fragment, columns: Scalar) -> Fragment:
    """With -inf beyond its first so many columns. Most tiles have no such edge, and skip it."""
    return _cut(scores, columns) if columns < scores.layout.warp_columns else scores


def _cut(scores: Fragment, columns: Scalar) -> Fragment:
    end_basic_block()  # or ptxas would select in every tile, and take no branch
    left = columns - scores.layout.thread_column()
    return scores.each(lambda score, _, column: select(column < left, score, -math.inf))


def over_row(combine: Callable[[Scalar, Scalar], Scalar], values: Sequence[Scalar]) -> Scalar:
    chains = (functools.reduce(combine, values[first::_CHAINS]) for first in range(_CHAINS))
    return over_lanes(combine, functools.reduce(combine, chains), QUAD)
