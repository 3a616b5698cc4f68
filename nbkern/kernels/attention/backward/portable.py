"""Attention's gradients for any GPU, floating type, layout and head size.

The two products are summed a few terms at a time, and a task makes only some of the gradients' columns.
"""

from numba import cuda

from nbkern.kernels.attention.backward.derivatives import Scores, Upstream, minus_means, mod_at
from nbkern.kernels.attention.backward.gradients import Gradients, Sums, no_sums, scheduler_of, shared_parameters
from nbkern.kernels.attention.backward.plan import PortableGradient
from nbkern.kernels.attention.backward.row_stats import StatsByColumn, StatsByRow
from nbkern.kernels.attention.backward.tile_iterators import Lines, TileIterators
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.dropout import Pattern
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import Fragment, SharedTile, device_function, select, sync_block
from nbkern.tile.experimental import Kernel, PlannedBlock, Scalar, ScalarMma, StridedAccess, StridedArray, fill

Side = tuple[StridedArray, StridedArray]


def build(plan: PortableGradient) -> Kernel:
    block = PlannedBlock(plan.block)
    own_terms, visited_terms, columns = map(block.scratch, ("own", "visited", "columns"))
    scoring, summing = (ScalarMma(plan.warps, width, plan.sum_dtype) for width in (plan.visited, plan.value_dim))

    def stage(tile: SharedTile, array: StridedArray, lines: Lines, column: Scalar) -> None:
        part = array[lines.batch].moved(lines.first, column)
        fill(tile, lambda line, at: part.load(select(lines.is_used(line), line, part.rows), at), block.plan.threads)

    @device_function
    def product(
        own: StridedArray, own_lines: Lines, visited: StridedArray, visited_lines: Lines, sums: Fragment
    ) -> Fragment:
        for first in range(0, own.columns, plan.dim):
            cuda.syncthreads()
            stage(own_terms[0], own, own_lines, first)
            stage(visited_terms[0], visited, visited_lines, first)
            cuda.syncthreads()
            sums = scoring.add(own_terms[0], visited_terms[0].T, sums)
        return sums

    def stage_columns(visited: Side, lines: Lines, column: Scalar) -> None:
        for index in range(plan.gradients):
            stage(columns[index], visited[index], lines, column)
        sync_block()

    def first_terms(scorer: Scorer, stats: StatsByRow | StatsByColumn) -> Fragment:
        means = minus_means(scorer, stats)
        return scoring.zeros() if means is None else means

    def added(
        sums: Sums,
        products: tuple[Fragment, Fragment],
        scorer: Scorer,
        pair: tuple[Task, KeyBlock],
        stats: StatsByRow | StatsByColumn,
        pattern: Pattern | None,
        out: Gradients,
    ) -> Sums:
        upstream = Upstream.of(stats, pattern, pair)
        scores = Scores.of(scorer, products[0], pair, stats.references(), mod_at(scorer, pair))
        weights = scores.weights(stats)
        out.write_of_biases(pair, scores, upstream, weights, products[1])
        factors = upstream.score_gradient(weights.slopes, products[1]), upstream.dropped(weights.values)
        return tuple(summing.add(factors[index], columns[index], old) for index, old in enumerate(sums))

    def gradients_portable(
        own: Side, visited: Side, out: Gradients, scorer: Scorer, iterators: TileIterators, scheduler: TileScheduler
    ) -> None:
        block.enter()
        tile = scheduler.only_task()
        iterator, column = iterators.of(tile, out.stats), tile.part * plan.value_dim
        sums, own_stats = no_sums(plan.gradients, summing.layout, plan.sum_dtype), out.own_stats(tile, scoring.layout)
        step, pattern = iterator.first, iterators.pattern_for(tile, scorer)
        while step.exists:
            lines, pair = iterator.visited(step), iterator.pair(step)
            stats = out.stats_for(pair[0], own_stats)
            products = product(own[0], iterator.own, visited[0], lines, scoring.zeros())
            centred = product(own[1], iterator.own, visited[1], lines, first_terms(scorer, stats))
            stage_columns(visited, lines, column)
            sums = added(sums, (products, centred), scorer, pair, stats, pattern, out)
            step = iterator.after(step)
        out.write(tile, sums, column)

    sides = dict.fromkeys(("own", "visited"), (StridedArray.describe(StridedAccess(plan.dtype)),) * 2)
    others = {**shared_parameters(plan, scoring.layout), "scheduler": scheduler_of(plan)}
    return Kernel(gradients_portable, block.plan, {**sides, **others})
