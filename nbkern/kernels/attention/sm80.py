"""Attention on Ampere and later, after FlashAttention-2: each warp has its own rows, and all share a cp.async ring."""

from nbkern.kernels.attention.arithmetic import ring_of_b
from nbkern.kernels.attention.balance import Balance
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.caches import by_tiles
from nbkern.kernels.attention.dropout import dropped
from nbkern.kernels.attention.output import Output, describe_output
from nbkern.kernels.attention.plan import AmpereAttention
from nbkern.kernels.attention.repair import Repair, has_gaps, repair_rows
from nbkern.kernels.attention.schedule import OneTask
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.softmax import start_softmax
from nbkern.kernels.attention.sources import KeySource
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.kernels.attention.widened import products_of
from nbkern.tile import Fragment, float32
from nbkern.tile.experimental import Kernel, PlannedBlock, Scalar, StridedAccess, StridedArray, any_lane


def build(plan: AmpereAttention) -> Kernel:
    block = PlannedBlock(plan.block)
    queries, ring = block.pipeline("queries"), ring_of_b(block, "blocks")
    around = products_of(plan)
    qk, pv = around.mma(plan.keys), around.mma(plan.value_dim)
    zeros = Fragment.zeros

    def fetch_queries(q: StridedArray, task: Task) -> None:
        def query_at(row: Scalar) -> tuple[Scalar, Scalar]:
            batch, query, exists = task.locate_row(row)
            return q[batch].address(query, 0), exists

        empty = queries.acquire()
        empty.q.gather(query_at, q.columns)
        empty.commit()

    def fetch(k: KeySource, v: KeySource, task: Task, part: KeyBlock) -> None:
        empty = ring.acquire(needed=part.exists)
        k.copy(empty.k, task, part)
        v.copy(empty.v, task, part, lambda line: part.is_used(task, line))
        empty.commit()

    def attention_sm80(
        q: StridedArray,
        k: KeySource,
        v: KeySource,
        out: Output,
        scorer: Scorer,
        schedule: OneTask,
        repair: Repair | None,
    ) -> None:
        block.enter()
        for task in schedule:
            softmax, sums = start_softmax(scorer, task), zeros(pv.layout, float32)
            part = scorer.first_block(task)
            if part.exists:
                ring.restart()
                fetch_queries(q, task)
                fetch(k, v, task, part)
                own, mod, pattern = scorer.for_task(task), scorer.mod_for(task), scorer.pattern_for(task)
                own_queries = around.queries(queries.wait().q)
                while part.exists:
                    stage, following = ring.wait(), part.following()
                    products = qk.issue(own_queries, stage.k.T)
                    fetch(k, v, task, following)
                    scores = own.scores(products.wait(), task, part, own.fetch(task, part), mod)
                    softmax, weights, decay = softmax.absorb(scores)
                    weights = dropped(weights, pattern, task, part)
                    sums = pv.issue(around.weights(weights), stage.v, onto=decay.applied(sums), release=stage).wait()
                    part = following
            if any_lane(out.write(task, softmax, around.sums(sums)) | has_gaps(repair, scorer, task)):
                repair_rows(repair, scorer, out, task)

    arrays = {"q": StridedArray.describe(StridedAccess(plan.dtype)), **by_tiles(plan)}
    schedule = Balance(TileScheduler(), plan.keys) if plan.is_balanced else OneTask(TileScheduler())
    shared = {"out": describe_output(plan), "scorer": Scorer.describe(plan, qk.layout), "schedule": schedule}
    # Beside the repair's loops, ptxas would save a few registers by making addresses again at every step.
    options = ("--register-usage-level=7",) * plan.repairs
    parameters = {**arrays, **shared, "repair": Repair.describe(plan)}
    return Kernel(attention_sm80, block.plan, parameters, ptxas_options=options)
