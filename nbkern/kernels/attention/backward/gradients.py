"""How a task's gradients are written."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.attention.backward.derivatives import Scores, TransposedScorer, Upstream, Weights
from nbkern.kernels.attention.backward.mask_gradient import MaskGradient
from nbkern.kernels.attention.backward.operand_gradients import OperandGradients
from nbkern.kernels.attention.backward.passes import OnlyPass, Pass, describe_pass
from nbkern.kernels.attention.backward.plan import Gradient
from nbkern.kernels.attention.backward.row_stats import RowStats, StatsByColumn, StatsByRow
from nbkern.kernels.attention.backward.tile_iterators import KeyScheduler, TileIterators
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.kernels.rows import store_rows
from nbkern.tile import Fragment, select, when
from nbkern.tile.experimental import DType, FragmentLayout, Parameter, Scalar, StridedAccess, StridedArray

Sums = tuple[Fragment, ...]  # of dk and dv, or of dq, which still lack their scales


def no_sums(count: int, layout: FragmentLayout, dtype: DType) -> Sums:
    return (Fragment.zeros(layout, dtype),) * count


@dataclass(frozen=True)
class Gradients:
    """A kernel parameter."""

    owns_keys: bool
    vec: int
    arrays: tuple[StridedArray, ...]
    scales: tuple[Scalar, ...]
    stats: RowStats
    this_pass: Pass
    mask: MaskGradient | None
    operands: OperandGradients | None

    @classmethod
    def describe(cls, plan: Gradient) -> Gradients:
        arrays = (StridedArray.describe(StridedAccess(plan.result.dtype)),) * plan.gradients
        scales, this_pass = (Parameter(plan.sum_dtype),) * plan.gradients, describe_pass(plan.stats.may_overflow)
        stats, mask = RowStats.describe(plan.stats), MaskGradient.describe(plan)
        return cls(
            plan.owns_keys, plan.result_vec, arrays, scales, stats, this_pass, mask, OperandGradients.describe(plan)
        )

    def own_stats(self, tile: Task, layout: FragmentLayout) -> StatsByRow | None:
        return None if self.owns_keys else self.stats.in_rows(tile, layout)

    def stats_for(self, task: Task, own: StatsByRow | None) -> StatsByRow | StatsByColumn:
        return own or self.stats.in_columns(task)

    def write_of_biases(
        self, pair: tuple[Task, KeyBlock], scores: Scores, upstream: Upstream, weights: Weights, products: Fragment
    ) -> None:
        """Of the mask and the `score_mod`'s operands. Tasks that make other columns of dq have the same scores."""
        if not (self.mask or self.operands):
            return
        is_writer = self.this_pass.is_first & (pair[0].part == 0)
        of_final_scores = upstream.score_gradient(weights.values, products)
        if self.mask:
            self.mask.write(*pair, of_final_scores, is_writer)
        if self.operands:
            self.operands.add(pair[0], scores, of_final_scores, is_writer)

    def write(self, tile: Task, sums: Sums, column: Scalar = 0) -> None:
        self.write_first(tile, sums[0], column)
        if self.owns_keys:
            self.write_dv(tile, sums[1], column)

    def write_one(self, tile: Task, gradient: Scalar, sums: Fragment, column: Scalar = 0) -> None:
        """`gradient` is the same for a whole warp."""
        with when(gradient == 0):
            self.write_first(tile, sums, column)
        if self.owns_keys:
            with when(gradient != 0):
                self.write_dv(tile, sums, column)

    def write_first(self, tile: Task, sums: Fragment, column: Scalar = 0) -> None:
        """dk or dq."""
        self.this_pass.note_overflow(sums)
        write_rows(self.arrays[0], tile, sums, self.scales[0], self.this_pass, self.vec, 0, column)

    def write_dv(self, tile: Task, sums: Fragment, column: Scalar = 0) -> None:
        with when(self.this_pass.is_first):
            write_rows(self.arrays[1], tile, sums, self.scales[1], OnlyPass(), self.vec, 0, column)


def write_rows(
    array: StridedArray,
    tile: Task,
    sums: Fragment,
    scale: Scalar,
    this_pass: Pass,
    vec: int,
    first_row: Scalar,
    column: Scalar,
) -> None:
    rows, dtype, factor = [], array.access.dtype, this_pass.restored(scale)
    for row in sums.layout.thread_rows():
        batch, line, exists = tile.locate_row(first_row + row)
        part = array[batch].with_adjacent_columns().moved(line, column)
        is_written = this_pass.writes(part.pointer, dtype, exists & (part.columns > 0))
        rows.append((part.pointer, select(is_written, part.columns, 0)))
    store_rows(sums.each(lambda x, *_: x * factor), rows, dtype, vec)


def shared_parameters(plan: Gradient, scores: FragmentLayout) -> dict[str, object]:
    """Those that every path's kernel has."""
    scorer = (TransposedScorer if plan.owns_keys else Scorer).describe(plan, scores)
    return {"out": Gradients.describe(plan), "scorer": scorer, "iterators": TileIterators.describe(plan)}


def scheduler_of(plan: Gradient) -> TileScheduler:
    return KeyScheduler() if plan.owns_keys else TileScheduler()
