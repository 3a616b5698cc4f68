"""Attention's gradients on Hopper, after FlashAttention-3.

A producer warp feeds a ring of visited tiles by TMA. Each consumer warpgroup has 64 of the block's own lines, which are
the rows of its scores, so the weights and their gradient feed the sums from registers. The two start their products in
turn, and one takes its exponentials while the other's run.

A block that owns keys can add their part of dq too. The gradient of the scores then goes through shared memory, since
a piece of dq needs the keys of both warpgroups.

With wide heads, a warpgroup has registers for only one of dk and dv. The two then have the same 64 keys: the first
makes the weights and dv, and hands the weights' slopes to the second, which makes the scores' gradient and dk.
"""

from dataclasses import replace

from nbkern.kernels.attention.backward.adder import DqSums, Strip
from nbkern.kernels.attention.backward.derivatives import Scores, Upstream, minus_means, mod_at
from nbkern.kernels.attention.backward.descriptors import StepDescriptors
from nbkern.kernels.attention.backward.gradients import Gradients, Sums, no_sums, scheduler_of, shared_parameters
from nbkern.kernels.attention.backward.handover import Handover
from nbkern.kernels.attention.backward.partials import Partials
from nbkern.kernels.attention.backward.plan import BAND, PIECE, HopperGradient
from nbkern.kernels.attention.backward.row_stats import RowStats, StatsByColumn, StatsByRow
from nbkern.kernels.attention.backward.schedule import Assignment, Schedule
from nbkern.kernels.attention.backward.tile_iterators import Lines, TileIterators
from nbkern.kernels.attention.blocks import unused_lines
from nbkern.kernels.attention.dropout import Pattern, dropped
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import Fragment, SharedTile, Wgmma, device_function, float32, warp_index, when
from nbkern.tile.experimental import (
    WARPGROUP,
    EmptyStage,
    Exchange,
    FullStage,
    GlobalBoxes,
    GlobalTiles,
    Kernel,
    Pending,
    PlannedBlock,
    Posted,
    Scalar,
    TmaAccess,
    Turns,
    any_lane,
    elect_one,
)

Side = tuple[GlobalTiles, GlobalTiles]
Unused = tuple[tuple[Scalar, ...], Scalar]


def build(plan: HopperGradient) -> Kernel:
    block = PlannedBlock(plan.block)
    producer, consumer = block.role("producer"), block.role("consumer")
    tasks, own_ring, visited_ring, to_clear = map(block.pipeline, ("tasks", "own", "visited", "lines to clear"))
    task_descriptors, step_descriptors = (
        StepDescriptors(block.scratch(name), plan.keys) for name in ("task descriptors", "step descriptors")
    )
    turns = Turns(block.pipeline("turns"))
    bands, held = (1, 1) if plan.splits_gradients else (plan.warpgroups, plan.gradients)
    scoring, summing = (Wgmma(plan.own, width, bands) for width in (plan.visited, plan.dim))
    early_columns = plan.visited // 2

    def scored(own: SharedTile, visited: SharedTile, onto: Fragment | None = None) -> Pending:
        return scoring.issue(own.trimmed(plan.dim), visited.trimmed(plan.dim).T, onto)

    def summed(factors: Fragment, visited: SharedTile, onto: Fragment, release: FullStage | None = None) -> Pending:
        return summing.issue(factors, visited.trimmed(plan.dim), onto, release)

    def unused_of(lines: Lines) -> Unused:
        return unused_lines(lines.size, lines.in_array, lines.is_used)

    @device_function
    def load(empty: EmptyStage, side: Side, lines: Lines, cleared: Unused) -> None:
        unused, has_unused = cleared
        if any_lane(has_unused):  # zero times NaN would be NaN
            empty.first.load_except(side[0], lines.batch, lines.first, unused, via=to_clear)
            empty.second.load_except(side[1], lines.batch, lines.first, unused, via=to_clear)
        elif elect_one():
            empty.first.load(side[0], lines.batch, lines.first, 0)
            empty.second.load(side[1], lines.batch, lines.first, 0)

    def prefetch(side: Side, lines: Lines) -> None:
        """With one stage, the load must wait for the last task to end."""
        if plan.own_stages == 1:
            with when(elect_one()):
                for array in side:
                    array.prefetch_tile(lines.batch, lines.first, 0)

    def load_stats(empty: EmptyStage, entries: GlobalBoxes, stats: RowStats, task: Task) -> None:
        if plan.owns_keys:
            empty.stats.load(entries, (0, 0, stats.entry(task, task.tile)))

    @device_function
    def produce(
        own: Side, visited: Side, entries: GlobalBoxes, stats: RowStats, iterators: TileIterators, job: Assignment
    ) -> None:
        iterator = iterators.of(job.tile, stats, job.share)
        step, lacks_own, order = iterator.first, True, tasks.acquire()
        if elect_one():
            task_descriptors.write(order, job.tile, iterator.pair(step)[1], step.exists)
            task_descriptors.write_slot(order, job.slot)
            order.commit()
        if step.exists:  # inside the last branch, this test would make ptxas take the loop for divergent
            prefetch(own, iterator.own)
        while step.exists:
            unused = unused_of(iterator.visited(step))  # early, since under a mask it waits for memory
            (task, keys), following, empty = iterator.pair(step), iterator.after(step), visited_ring.acquire()
            if elect_one():  # first, so that the loads have its registers
                step_descriptors.write(empty, task, keys, following.exists)
                load_stats(empty, entries, stats, task)
            load(empty, visited, iterator.visited(step), unused)
            if elect_one():
                empty.commit()
            if lacks_own:  # second, since its stage is the later to be free
                unused, own_empty = unused_of(iterator.own), own_ring.acquire()
                load(own_empty, own, iterator.own, unused)
                if elect_one():
                    own_empty.commit()
            step, lacks_own = following, False

    def added(
        sums: Sums,
        own: FullStage,
        own_stats: StatsByRow | None,
        pattern: Pattern | None,
        scorer: Scorer,
        scheduler: TileScheduler,
        dq_sums: DqSums,
        out: Gradients,
    ) -> tuple[Sums, Scalar]:
        """With one more step, and whether another follows."""
        stage = visited_ring.wait()
        if plan.splits_gradients:
            return added_to_one(sums, own, stage, pattern, scorer, scheduler)
        stats = own_stats or StatsByColumn(plan.stats, stage.stats)
        if (means := minus_means(scorer, stats)) is not None:
            means = means.pinned()  # later, ptxas would wait for the first product
        turns.wait()
        products = scored(own.first, stage.first)
        centred = scored(own.second, stage.second, onto=means)
        turns.pass_on()
        pair, references = step_descriptors.read(stage, scheduler, scorer.summary).pair, stats.references()
        upstream, mod = Upstream.of(stats, pattern, pair), mod_at(scorer, pair)
        scores = Scores.of(scorer, products.wait(leaving=centred), pair, references, mod)
        weights = scores.weights(stats, 0, early_columns)
        finished = centred.wait(after=weights.slopes)
        weights = weights.followed_by(scores.weights(stats, early_columns))  # these go among the multiplications
        ds = upstream.score_gradient(weights.slopes, finished).to(plan.dtype)
        descriptor = step_descriptors.read(stage, scheduler)  # again, rather than hold it meanwhile
        out.write_of_biases(descriptor.pair, scores, upstream, weights, finished)
        if plan.owns_keys:
            rounded = upstream.dropped(weights.values).to(plan.dtype)
            gradients = added_for_keys(sums, own, stage, rounded, ds, dq_sums.strip(descriptor.task, warp_index()))
        else:
            turns.wait()
            dq = summed(ds, stage.first, onto=sums[0], release=stage)
            turns.pass_on()
            gradients = (dq.wait(),)
        return gradients, descriptor.has_more

    def added_for_keys(
        old: Sums, own: FullStage, stage: FullStage, weights: Fragment, ds: Fragment, strip: Strip
    ) -> Sums:
        posted = Exchange(block.pipeline("ds")).post(ds) if plan.adds_dq else None
        turns.wait()
        dv = summed(weights, stage.second, onto=old[1])
        dq = issue_dq(posted, own) if posted else None  # before dk, which then runs while dq leaves
        dk = summed(ds, stage.first, onto=old[0], release=stage)
        turns.pass_on()
        if dq:
            strip.add(dq.wait(leaving=dk), plan.dim)
        return dk.wait(), dv.wait()

    def issue_dq(posted: Posted, own: FullStage) -> Pending:
        """The tile is two pieces high or two wide, and each warpgroup makes one."""
        ds, k = (tile.column_part(warp_index() // WARPGROUP, PIECE) for tile in (posted.wait(), own.first))
        width = min(plan.dim, PIECE)
        return Wgmma(PIECE, width, 1).issue(ds.T, k.trimmed(width))

    @device_function
    def added_to_one(
        sums: Sums, own: FullStage, stage: FullStage, pattern: Pattern | None, scorer: Scorer, scheduler: TileScheduler
    ) -> tuple[Sums, Scalar]:
        has_more = step_descriptors.read(stage, scheduler).has_more
        if warp_index() < WARPGROUP:
            return added_to_dv(sums, own, stage, pattern, scorer, scheduler), has_more
        return added_to_dk(sums, own, stage, pattern, scorer, scheduler), has_more

    def slopes() -> Handover:
        return Handover(turns, block.scratch("slopes"))

    def added_to_dv(
        sums: Sums, own: FullStage, stage: FullStage, pattern: Pattern | None, scorer: Scorer, scheduler: TileScheduler
    ) -> Sums:
        products = scored(own.first, stage.first)
        pair = step_descriptors.read(stage, scheduler, scorer.summary).pair
        stats = StatsByColumn(plan.stats, stage.stats)
        references, mod = stats.references(), mod_at(scorer, pair)
        weights = Scores.of(scorer, products.wait(), pair, references, mod).weights(stats)
        dv = summed(dropped(weights.values, pattern, *pair).to(plan.dtype), stage.second, onto=sums[0], release=stage)
        slopes().give(weights.slopes)
        return (dv.wait(),)

    def added_to_dk(
        sums: Sums, own: FullStage, stage: FullStage, pattern: Pattern | None, scorer: Scorer, scheduler: TileScheduler
    ) -> Sums:
        stats = StatsByColumn(plan.stats, stage.stats)
        centred = scored(own.second, stage.second, onto=minus_means(scorer, stats))
        upstream = Upstream(stats, pattern.at(*step_descriptors.read(stage, scheduler).pair) if pattern else None)
        ds = upstream.score_gradient(slopes().take(scoring.layout), centred.wait()).to(plan.dtype)
        return (summed(ds, stage.first, onto=sums[0], release=stage).wait(),)

    def numbered(sums: Sums) -> list[tuple[Scalar, Fragment]]:
        """Each in whole bands, with the number of its gradient."""
        if plan.dim % BAND:
            padding = Fragment.zeros(replace(summing.layout, warp_columns=-plan.dim % BAND), float32)
            sums = tuple(Fragment.side_by_side((it, padding)) for it in sums)
        return [(1 - warp_index() // WARPGROUP, sums[0])] if plan.splits_gradients else list(enumerate(sums))

    def write(out: Gradients, task: Task, sums: Sums) -> None:
        for gradient, it in numbered(sums):
            out.write_one(task, gradient, it)

    def write_part(partials: Partials, slot: Scalar, sums: Sums) -> None:
        for gradient, it in numbered(sums):
            partials.store(slot, gradient, it)

    def gradients_sm90(
        own: Side,
        visited: Side,
        entries: GlobalBoxes,
        dq_sums: DqSums,
        partials: Partials,
        out: Gradients,
        scorer: Scorer,
        iterators: TileIterators,
        schedule: Schedule,
    ) -> None:
        scheduler = schedule.scheduler
        block.enter(own, visited)
        if producer.is_mine:
            producer.enter()
            if producer.is_first_warp:
                if out.this_pass.is_needed:
                    for job in schedule:
                        if job.exists:
                            produce(own, visited, entries, out.stats, iterators, job)
                end = tasks.acquire()
                if elect_one():
                    task_descriptors.write_end(end)
                    end.commit()
        else:
            consumer.enter()
            order = tasks.wait()
            descriptor = task_descriptors.read(order, scheduler)
            while descriptor.task.queries > 0:
                sums, has_more = no_sums(held, summing.layout, float32), descriptor.has_more
                own_stats = out.own_stats(descriptor.task, scoring.layout)
                if has_more:
                    pattern, own_stage = iterators.pattern_for(descriptor.task, scorer), own_ring.wait()
                    while has_more:
                        sums, has_more = added(
                            sums,
                            own_stage,
                            own_stats,
                            pattern,
                            scorer,
                            iterators.true_scheduler(scheduler),
                            dq_sums,
                            out,
                        )
                    own_stage.release_unfenced()
                slot = task_descriptors.read_slot(order)
                if slot < 0:
                    write(out, task_descriptors.read(order, scheduler).task, sums)
                else:
                    write_part(partials, slot, sums)
                order.release_unfenced()
                order = tasks.wait()
                descriptor = task_descriptors.read(order, scheduler)

    sides = {
        name: (GlobalTiles.describe(TmaAccess(plan.tile(lines))),) * 2
        for name, lines in (("own", plan.own), ("visited", plan.visited))
    }
    others = {"entries": GlobalBoxes(), "dq_sums": DqSums(plan.rows), "partials": Partials(plan.own, plan.gradients)}
    others |= {**shared_parameters(plan, scoring.layout), "schedule": Schedule(scheduler_of(plan))}
    return Kernel(gradients_sm90, block.plan, {**sides, **others})
