"""Attention's gradients on Hopper, after FlashAttention-3.

A producer warp feeds a ring of visited tiles by TMA. Each consumer warpgroup has 64 of the block's own lines, which are
the rows of its scores, so the weights and their gradient feed the sums from registers. The two start their products in
turn, and one takes its exponentials while the other's run.

A block that owns keys can add their part of dq too. The gradient of the scores then goes through shared memory, since
a piece of dq needs the keys of both warpgroups.
"""

from nbkern.compiler import Kernel, Parameter, Scalar, device_function
from nbkern.kernels.attention.backward.derivatives import weights_of
from nbkern.kernels.attention.backward.facts import ColumnFacts, RowFacts, sums_of
from nbkern.kernels.attention.backward.gradients import Gradients, Sums, shared_parameters
from nbkern.kernels.attention.backward.sweeps import Lines, Sweeps
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task, Work
from nbkern.plan.attention_backward import PIECE, HopperGradient
from nbkern.plan.block import WARPGROUP
from nbkern.plan.dtypes import float32
from nbkern.plan.image import POINTER
from nbkern.plan.tiles import Tile, TmaAccess
from nbkern.tile.adder import Adder
from nbkern.tile.block import Block
from nbkern.tile.exchange import Exchange, Posted
from nbkern.tile.fragment import Fragment
from nbkern.tile.pipeline import EmptyStage, FullStage
from nbkern.tile.threads import any_lane, elect_one, warp_index
from nbkern.tile.tma import GlobalBoxes, GlobalTiles
from nbkern.tile.turns import Turns
from nbkern.tile.wgmma import Pending, Wgmma

Side = tuple[GlobalTiles, GlobalTiles]
Fragments = tuple[Fragment, ...]


def build(plan: HopperGradient) -> Kernel:
    block, tuning = Block(plan.block), plan.tuning
    producer, consumer = block.role("producer"), block.role("consumer")
    own_ring, visited_ring, to_clear = map(block.pipeline, ("own", "visited", "lines to clear"))
    turns = Turns(block.pipeline("turns") if tuning.takes_turns else None)
    adder = Adder(block.scratch("dq") if block.plan.scratch else None)
    scoring, summing = (Wgmma(plan.own, width, plan.warpgroups) for width in (plan.visited, plan.dim))
    zeros = Sums.zeros

    @device_function
    def load(empty: EmptyStage, side: Side, lines: Lines) -> None:
        unused, has_unused = lines.unused_in_array()
        if any_lane(has_unused):  # zero times NaN would be NaN
            empty.first.load_except(side[0], lines.batch, lines.first, unused, via=to_clear)
            empty.second.load_except(side[1], lines.batch, lines.first, unused, via=to_clear)
        elif elect_one():
            empty.first.load(side[0], lines.batch, lines.first, 0)
            empty.second.load(side[1], lines.batch, lines.first, 0)

    def load_facts(empty: EmptyStage, entries: GlobalBoxes, out: Gradients, task: Task) -> None:
        if plan.owns_keys:
            empty.facts.load(entries, (0, 0, out.facts.entry(task, task.tile)))

    def added(
        sums: Sums,
        own: FullStage,
        scorer: Scorer,
        pair: tuple[Task, KeyBlock],
        own_facts: RowFacts | None,
        dq_sums: Scalar,
    ) -> Sums:
        stage = visited_ring.wait()
        facts = own_facts or ColumnFacts(plan.rows, stage.facts)
        turns.wait()
        products, weight_gradient = scoring.issue(own.first, stage.first.T), scoring.issue(own.second, stage.second.T)
        turns.pass_on()
        weights = weights_of(scorer, products.wait(leaving=weight_gradient), pair, facts)
        ds = weights.score_gradient(weight_gradient.wait(after=weights.slopes), facts).to(plan.dtype)
        if plan.owns_keys:
            gradients = added_for_keys(sums.gradients, own, stage, weights.values.to(plan.dtype), ds, dq_sums)
        else:
            turns.wait()
            dq = summing.issue(ds, stage.first, onto=sums.gradients[0], release=stage)
            turns.pass_on()
            gradients = (dq.wait(),)
        return Sums(gradients, sums.totals_with(weights))

    def added_for_keys(
        old: Fragments, own: FullStage, stage: FullStage, weights: Fragment, ds: Fragment, dq_sums: Scalar
    ) -> Fragments:
        posted = Exchange(block.pipeline("ds")).post(ds) if plan.adds_dq else None
        turns.wait()
        dv = summing.issue(weights, stage.second, onto=old[1])
        dq = issue_dq(posted, own) if posted and not tuning.dq_is_last else None
        dk = summing.issue(ds, stage.first, onto=old[0], release=stage)
        if posted and tuning.dq_is_last:
            last = issue_dq(posted, own)
            turns.pass_on()
            gradients = dk.wait(leaving=last), dv.wait(leaving=last)
            adder.add(last.wait(), dq_sums)
            return gradients
        turns.pass_on()
        if dq:
            adder.add(dq.wait(leaving=dk), dq_sums)
        return dk.wait(), dv.wait()

    def issue_dq(posted: Posted, own: FullStage) -> Pending:
        """The tile is two pieces high or two wide, and each warpgroup makes one."""
        ds, k = (tile.column_part(warp_index() // WARPGROUP, PIECE) for tile in (posted.wait(), own.first))
        return Wgmma(PIECE, PIECE, 1).issue(ds.T, k)

    def gradients_sm90(
        own: Side,
        visited: Side,
        entries: GlobalBoxes,
        dq_sums: int,
        out: Gradients,
        scorer: Scorer,
        sweeps: Sweeps,
        work: Work,
    ) -> None:
        block.enter(own, visited)
        if producer.is_mine:
            producer.enter()
            if producer.is_first_warp:
                for tile in work:
                    sweep = sweeps.of(tile)
                    step, lacks_own = sweep.first, True
                    while step.exists:
                        empty = visited_ring.acquire()
                        load(empty, visited, sweep.visited(step))
                        if elect_one():
                            load_facts(empty, entries, out, sweep.pair(step)[0])
                            empty.commit()
                        if lacks_own:  # second, since its stage is the later to be free
                            own_empty = own_ring.acquire()
                            load(own_empty, own, sweep.own)
                            if elect_one():
                                own_empty.commit()
                        step, lacks_own = sweep.after(step), False
        else:
            consumer.enter()
            for tile in work:
                sweep = sweeps.of(tile)
                sums, own_facts = zeros(plan.gradients, summing.layout, float32), out.own_facts(tile, scoring.layout)
                step = sweep.first
                if step.exists:
                    own_stage = own_ring.wait()
                    while step.exists:
                        pair = sweep.pair(step)
                        sums = added(sums, own_stage, scorer, pair, own_facts, sums_of(dq_sums, out.facts, pair[0]))
                        step = sweep.after(step)
                    own_stage.release()
                out.write(tile, sums, own_facts)
            adder.close()

    sides = {
        name: (GlobalTiles.describe(TmaAccess(Tile(lines, plan.dim, plan.dtype))),) * 2
        for name, lines in (("own", plan.own), ("visited", plan.visited))
    }
    others = {"entries": GlobalBoxes(), "dq_sums": Parameter(POINTER), **shared_parameters(plan, scoring.layout)}
    return Kernel(gradients_sm90, block.plan, {**sides, **others})
