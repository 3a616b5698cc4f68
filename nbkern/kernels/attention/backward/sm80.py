"""Attention's gradients on Ampere and later: each warp has 16 of the block's lines, and all share a cp.async ring."""

from nbkern.kernels.attention.arithmetic import ring_of_b, warp_mma
from nbkern.kernels.attention.backward.derivatives import Scores, Upstream, minus_means, mod_at
from nbkern.kernels.attention.backward.gradients import Gradients, Sums, no_sums, scheduler_of, shared_parameters
from nbkern.kernels.attention.backward.plan import AmpereGradient
from nbkern.kernels.attention.backward.row_stats import StatsByColumn, StatsByRow
from nbkern.kernels.attention.backward.tile_iterators import Lines, TileIterators
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.dropout import Pattern
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import float32
from nbkern.tile.experimental import FullGroup, GroupPipeline, Kernel, PlannedBlock, Scalar, StridedAccess, StridedArray

Side = tuple[StridedArray, StridedArray]


def build(plan: AmpereGradient) -> Kernel:
    block = PlannedBlock(plan.block)
    own_ring, visited_ring = block.pipeline("own"), ring_of_b(block, "visited")
    scoring, summing = (warp_mma(plan, plan.own, width, plan.owns_keys) for width in (plan.visited, plan.value_dim))

    def fetch(ring: GroupPipeline, side: Side, lines: Lines, is_needed: Scalar) -> None:
        empty = ring.acquire(is_needed)
        for tile, array in zip((empty.first, empty.second), side, strict=True):
            tile.load(array, lines.batch, lines.first, 0, is_read=lines.is_used)
        empty.commit()

    def added(
        sums: Sums,
        own: FullGroup,
        stage: FullGroup,
        scorer: Scorer,
        pair: tuple[Task, KeyBlock],
        stats: StatsByRow | StatsByColumn,
        pattern: Pattern | None,
        out: Gradients,
        part: Scalar,
    ) -> Sums:
        references, upstream, mod = stats.references(), Upstream.of(stats, pattern, pair), mod_at(scorer, pair)
        scores = Scores.of(scorer, scoring.issue(own.first, stage.first.T).wait(), pair, references, mod)
        weights = scores.weights(stats)
        centred = scoring.issue(own.second, stage.second.T, onto=minus_means(scorer, stats)).wait()
        out.write_of_biases(pair, scores, upstream, weights, centred)
        factors = upstream.score_gradient(weights.slopes, centred), upstream.dropped(weights.values)
        rounded = [factor.to(plan.dtype) for factor in factors[: plan.gradients]]
        return tuple(
            summing.issue(factor, tile.column_part(part, plan.value_dim), onto=old).wait()
            for factor, tile, old in zip(rounded, (stage.first, stage.second), sums, strict=False)
        )

    def gradients_sm80(
        own: Side, visited: Side, out: Gradients, scorer: Scorer, iterators: TileIterators, scheduler: TileScheduler
    ) -> None:
        block.enter()
        if not out.this_pass.is_needed:
            return
        tile = scheduler.only_task()
        iterator = iterators.of(tile, out.stats)
        sums, own_stats = no_sums(plan.gradients, summing.layout, float32), out.own_stats(tile, scoring.layout)
        step = iterator.first
        if step.exists:
            fetch(own_ring, own, iterator.own, True)
            fetch(visited_ring, visited, iterator.visited(step), True)
            pattern, own_stage = iterators.pattern_for(tile, scorer), own_ring.wait()
            while step.exists:
                stage, pair, following = visited_ring.wait(), iterator.pair(step), iterator.after(step)
                fetch(visited_ring, visited, iterator.visited(following), following.exists)
                stats = out.stats_for(pair[0], own_stats)
                sums = added(sums, own_stage, stage, scorer, pair, stats, pattern, out, tile.part)
                step = following
        out.write(tile, sums, tile.part * plan.value_dim)

    sides = dict.fromkeys(("own", "visited"), (StridedArray.describe(StridedAccess(plan.dtype)),) * 2)
    others = {**shared_parameters(plan, scoring.layout), "scheduler": scheduler_of(plan)}
    return Kernel(gradients_sm80, block.plan, {**sides, **others})
