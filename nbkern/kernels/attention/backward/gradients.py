"""A task's gradients: their sums as the steps go by, and how they are written."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.attention.backward.derivatives import TransposedScorer, Weights
from nbkern.kernels.attention.backward.facts import CORRECTION, LSE, ColumnFacts, Facts, RowFacts
from nbkern.kernels.attention.backward.sweeps import KeyWork, Sweeps
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task, Work
from nbkern.kernels.rows import store_rows
from nbkern.plan.attention_backward import Gradient
from nbkern.tile import Fragment, convert, lane_index, select
from nbkern.tile.experimental import (
    QUAD,
    DType,
    FragmentLayout,
    Parameter,
    Scalar,
    StridedAccess,
    StridedArray,
    sum_over_lanes,
)

_COARSE_LSE = 256.0  # beyond it, an lse may have lost enough of the logarithm of its total to show


@dataclass(frozen=True)
class Sums:
    gradients: tuple[Fragment, ...]  # dk and dv, or dq; the first still lacks the scale
    totals: tuple[Scalar, ...]  # of the weights in this thread's part of each row

    @classmethod
    def zeros(cls, count: int, layout: FragmentLayout, dtype: DType) -> Sums:
        return cls((Fragment.zeros(layout, dtype),) * count, (convert(0, dtype),) * len(layout.thread_rows()))

    def totals_with(self, weights: Weights) -> tuple[Scalar, ...]:
        return tuple(sum(weights.values.row(row), total) for row, total in enumerate(self.totals))


@dataclass(frozen=True)
class Gradients:
    """A kernel parameter."""

    owns_keys: bool
    run: int
    arrays: tuple[StridedArray, ...]
    scale: Scalar
    facts: Facts

    @classmethod
    def describe(cls, plan: Gradient) -> Gradients:
        arrays = (StridedArray.describe(StridedAccess(plan.result.dtype)),) * plan.gradients
        return cls(plan.owns_keys, plan.result_run, arrays, Parameter(plan.sum_dtype), Facts(plan.facts))

    @property
    def only_dk(self) -> Gradients:
        return replace(self, arrays=self.arrays[:1])

    @property
    def only_dv(self) -> Gradients:
        return replace(self, arrays=self.arrays[1:], scale=1.0)

    def own_facts(self, tile: Task, layout: FragmentLayout) -> RowFacts | None:
        return None if self.owns_keys else self.facts.in_rows(tile, layout)

    def facts_for(self, task: Task, own: RowFacts | None) -> RowFacts | ColumnFacts:
        return own or self.facts.in_columns(task)

    def write(self, tile: Task, sums: Sums, own: RowFacts | None, column: Scalar = 0) -> None:
        first, *others = sums.gradients
        factors = (self.scale,) * len(sums.totals)
        if own and self.facts.plan.has_bias:
            factors = tuple(self.scale * correction for correction in self._corrections(tile, sums, own, column))
        for array, gradient in zip(self.arrays, (first.times_rows(factors), *others), strict=True):
            write_rows(array, tile, gradient, self.run, 0, column)

    def _corrections(self, tile: Task, sums: Sums, own: RowFacts, column: Scalar) -> list[Scalar]:
        """What the rows' guessed corrections lack. The whole ones are left for the kernel that owns the keys."""
        corrections, rows = [], sums.gradients[0].layout.thread_rows()
        for row, part, lse, guess in zip(rows, sums.totals, own.planes[LSE], own.planes[CORRECTION], strict=True):
            total = sum_over_lanes(part, QUAD)
            corrections.append(select((abs(lse) > _COARSE_LSE) & (total > guess * 2.0**-20), 1 / total, 1.0))
            is_writer = (row < tile.queries) & (lane_index() % QUAD == 0) & (column == 0)
            self.facts.store(tile, row, CORRECTION, guess * corrections[-1], is_writer)
        return corrections


def write_rows(array: StridedArray, tile: Task, values: Fragment, run: int, first_row: Scalar, column: Scalar) -> None:
    rows = []
    for row in values.layout.thread_rows():
        batch, line, exists = tile.locate_row(first_row + row)
        part = array[batch].with_adjacent_columns().moved(line, column)
        rows.append((part.pointer, select(exists, part.columns, 0)))
    store_rows(values, rows, array.access.dtype, run)


def shared_parameters(plan: Gradient, scores: FragmentLayout) -> dict[str, object]:
    """Those that every path's kernel has."""
    scorer = (TransposedScorer if plan.owns_keys else Scorer).describe(plan, scores)
    work = KeyWork() if plan.owns_keys else Work()
    return {"out": Gradients.describe(plan), "scorer": scorer, "sweeps": Sweeps.describe(plan), "work": work}
