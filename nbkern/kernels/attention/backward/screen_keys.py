"""Flags the spoilt keys: those that a `score_mod` or the mask hides from every query, and that are not finite."""

from dataclasses import replace

from nbkern.kernels.attention.backward.passes_plan import Screen
from nbkern.kernels.attention.backward.screening import Pairs, is_finite, is_used, line_of
from nbkern.kernels.attention.backward.tile_iterators import KeyScheduler, sequence_of
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import bool_, device_function, maximum, minimum, thread_index
from nbkern.tile.experimental import Kernel, PlannedBlock, Scalar, StridedAccess, StridedArray


def _of_head(sequence: Task, head: Scalar) -> Task:
    return replace(sequence, group=sequence.group + head)


@device_function
def _is_spoilt(pairs: Pairs, v: StridedArray, sequence: Task, key: int) -> bool:
    """Its products will be 0 once it is left out, so it must be hidden then too."""
    scheduler, nearest = sequence.scheduler, key - sequence.diagonal
    low, high = maximum(nearest - scheduler.right, 0), minimum(nearest + scheduler.left + 1, sequence.queries)
    if low >= high or key >= sequence.keys:
        return False
    if pairs.keeps(sequence, minimum(maximum(nearest, low), high - 1), key, pairs.zero):
        return False
    if is_finite(line_of(pairs.k, sequence, key)) and is_finite(line_of(v, sequence, key)):
        return False
    for head in range(scheduler.groups_per_key_head.value):
        task = _of_head(sequence, head)
        for query in range(low, high):
            if pairs.keeps(task, query, key, pairs.zero) or is_used(pairs, task, query, key):
                return False
    return True


def build(plan: Screen) -> Kernel:
    block = PlannedBlock(plan.block)

    def attention_screen_keys(
        pairs: Pairs, v: StridedArray, spoilt: StridedArray, scheduler: TileScheduler, query_scheduler: TileScheduler
    ) -> None:
        block.enter()
        tile = scheduler.only_task()
        if thread_index() < tile.queries:
            sequence, key = sequence_of(query_scheduler, tile), tile.diagonal + thread_index()
            line_of(spoilt, sequence, key).store(0, 0, _is_spoilt(pairs, v, sequence, key))

    v, spoilt = (StridedArray.describe(StridedAccess(dtype)) for dtype in (plan.dtype, bool_))
    schedulers = {"scheduler": KeyScheduler(), "query_scheduler": TileScheduler()}
    return Kernel(
        attention_screen_keys, block.plan, {"pairs": Pairs.describe(plan), "v": v, "spoilt": spoilt, **schedulers}
    )
