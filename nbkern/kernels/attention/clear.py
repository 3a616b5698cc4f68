"""Runs before a call with offsets. Bad ones may leave rows to no sequence, and then this zeroes its new results."""

from nbkern.kernels.attention.plan import Clear
from nbkern.kernels.counts import Counts
from nbkern.kernels.zeroing import zero
from nbkern.tile import block_count, block_index, device_function, int32, int64, lane_index, thread_index
from nbkern.tile.experimental import POINTER, WARP, Kernel, Parameter, PlannedBlock, Scalar, any_lane


@device_function
def _are_bad(offsets: Counts, sequences: int, rows: int) -> Scalar:
    """Good ones start at 0 and never fall. Each warp reads them all."""
    faults = offsets.read(0, 0, 0, rows) if offsets.is_given else 0
    for at in range(lane_index(), sequences, WARP):
        if offsets.read(at, 0, 0, rows) > offsets.read(at + 1, 0, 0, rows):
            faults = 1
    return any_lane(faults != 0)


def _zero_each(results: tuple[tuple[Scalar, Scalar], ...]) -> None:
    for start, size in results:
        zero(start, size, block_index() * Clear.THREADS + thread_index(), block_count() * Clear.THREADS)


def build(plan: Clear) -> Kernel:
    block = PlannedBlock(plan.block)

    def attention_clear(
        query_offsets: Counts, key_offsets: Counts, sequences: int, queries: int, keys: int, results: tuple
    ) -> None:
        block.enter()
        if _are_bad(query_offsets, sequences, queries) | _are_bad(key_offsets, sequences, keys):
            _zero_each(results)

    offsets = dict.fromkeys(("query_offsets", "key_offsets"), Counts())
    sizes = dict.fromkeys(("sequences", "queries", "keys"), Parameter(int32))
    results = ((Parameter(POINTER), Parameter(int64)),) * plan.MOST_RESULTS
    return Kernel(attention_clear, block.plan, offsets | sizes | {"results": results})
