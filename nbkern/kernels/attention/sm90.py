"""Attention on Hopper, after FlashAttention-3.

A producer warp feeds rings of keys and values by TMA. Each consumer warpgroup has 64 rows. In its turn it starts the
next block's scores and the present block's weighted values, and then takes the softmax while those products, and the
next warpgroup's, run.

Beyond 256 columns, two warpgroups take the same rows. Each makes all the scores and half of the result. Sharing out the
scores' terms is no quicker, since the two then wait for each other and take the softmax at the same time.
"""

from typing import Any

from nbkern.kernels.attention.balance import Balance
from nbkern.kernels.attention.caches import by_tiles
from nbkern.kernels.attention.dropout import dropped
from nbkern.kernels.attention.output import Output, describe_output
from nbkern.kernels.attention.plan import HopperAttention
from nbkern.kernels.attention.repair import Repair, has_gaps, repair_rows
from nbkern.kernels.attention.rings import Stage, rings_of
from nbkern.kernels.attention.schedule import Schedule
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.softmax import start_softmax
from nbkern.kernels.attention.sources import KeySource
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import Fragment, Wgmma, float32, warp_index
from nbkern.tile.experimental import (
    WARPGROUP,
    Kernel,
    PackedTiles,
    PlannedBlock,
    Scalar,
    SlimWgmma,
    Turns,
    any_lane,
    elect_one,
)


def build(plan: HopperAttention) -> Kernel:
    block = PlannedBlock(plan.block)
    producer, consumer = block.role("producer"), block.role("consumer")
    queries, rings, columns = block.pipeline("queries"), rings_of(plan, block), plan.own_columns
    turns = Turns(block.pipeline("turns") if plan.warpgroups > 1 else None)
    mma = SlimWgmma if plan.block.entry_registers <= 128 else Wgmma
    qk, pv = (mma(plan.rows, width, plan.warpgroups // plan.across) for width in (plan.keys, columns))
    zeros, has_mask = Fragment.zeros, plan.scoring.mask is not None
    waits_for_queries = plan.query_stages == 1  # they can then come no nearer than L2 until the last task is done

    def batch_of(task: Task) -> tuple[Scalar, ...]:
        """In the queries' tensor map."""
        return task.first_query, *task.batch

    def side() -> Scalar:
        return warp_index() // WARPGROUP if plan.across > 1 else 0

    def start_scores(query_stage: Any, keys: Stage) -> Any:
        return qk.issue(query_stage.q.trimmed(plan.dim), keys[0].trimmed(plan.dim).T, release=keys[1])

    def start_sums(weights: Fragment, values: Stage, sums: Fragment) -> Any:
        own = values[0].column_part(side(), columns) if plan.across > 1 else values[0].trimmed(columns)
        return pv.issue(weights, own, onto=sums, release=values[1])

    def attention_sm90(
        q: PackedTiles,
        k: KeySource,
        v: KeySource,
        out: Output,
        scorer: Scorer,
        schedule: Schedule,
        repair: Repair | None,
    ) -> None:
        block.enter(q, k.array, v.array, reads_at_once=schedule.scheduler.reads_lengths | has_mask)
        if producer.is_mine:
            producer.enter()
            if rings.are_mine:
                for task in schedule:
                    part = scorer.first_block(task)
                    block.wait_for_previous()
                    if part.exists:
                        if waits_for_queries and producer.is_leader:
                            q.prefetch_tile(batch_of(task), task.head, 0)
                        rings.feed_keys(k, task, part)
                        if producer.is_first_warp:
                            empty = queries.acquire()
                            if elect_one():
                                empty.q.load(q, batch_of(task), task.head, 0)
                                empty.commit()
                    while part.exists:
                        following = part.following()
                        if following.exists:
                            rings.feed_keys(k, task, following)
                        rings.feed_values(v, task, part)
                        part = following
        else:
            consumer.enter()
            is_suspect = False
            for task in schedule:
                softmax, sums = start_softmax(scorer, task), zeros(pv.layout, float32)
                part = scorer.first_block(task)
                block.wait_for_previous()
                if part.exists:
                    own, mod, pattern = scorer.for_task(task), scorer.mod_for(task), scorer.pattern_for(task)
                    query_stage, keys = queries.wait(), rings.next_keys()
                    products = start_scores(query_stage, keys)
                    fetched = own.fetch(task, part)
                    scores = own.scores(products.wait(), task, part, fetched, mod)
                    softmax, weights, _ = softmax.absorb(scores)
                    rounded, part = dropped(weights, pattern, task, part).to(plan.dtype), part.following()
                    while part.exists:
                        fetched = own.fetch(task, part)
                        keys = rings.next_keys()
                        turns.wait()
                        products = start_scores(query_stage, keys)
                        values = rings.next_values()
                        summing = start_sums(rounded, values, sums)
                        turns.pass_on()
                        scores = own.scores(products.wait(leaving=summing), task, part, fetched, mod)
                        softmax, weights, decay = softmax.absorb(scores)
                        sums = decay.applied(summing.wait(after=weights))
                        rounded, part = dropped(weights, pattern, task, part).to(plan.dtype), part.following()
                    query_stage.release_unfenced()
                    values = rings.next_values()
                    sums = start_sums(rounded, values, sums).wait()
                is_suspect |= out.write(task, softmax, sums, side() * columns) | has_gaps(repair, scorer, task)
            if any_lane(is_suspect):  # only now, so that the loop above keeps nothing in registers for it
                for task in schedule:
                    repair_rows(repair, scorer, out, task, side() * columns)

    arrays = {**by_tiles(plan), "q": PackedTiles(plan.access("q"), None)}
    shared = {
        "out": describe_output(plan),
        "scorer": Scorer.describe(plan, qk.layout),
        "schedule": Balance(TileScheduler(), plan.keys) if plan.is_balanced else Schedule(TileScheduler()),
    }
    return Kernel(attention_sm90, block.plan, {**arrays, **shared, "repair": Repair.describe(plan)})
