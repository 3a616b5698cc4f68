"""Runs before a call with offsets. Bad ones may leave rows to no sequence, and then this zeroes its new results."""

from nbkern.kernels.attention.coverage import first_covered
from nbkern.kernels.attention.plan import Clear
from nbkern.kernels.counts import Counts
from nbkern.kernels.zeroing import zero
from nbkern.tile import block_count, block_index, int32, int64, thread_index
from nbkern.tile.experimental import POINTER, Kernel, Parameter, PlannedBlock, Scalar


def _zero_each(results: tuple[tuple[Scalar, Scalar], ...]) -> None:
    for start, size in results:
        zero(start, size, block_index() * Clear.THREADS + thread_index(), block_count() * Clear.THREADS)


def build(plan: Clear) -> Kernel:
    block = PlannedBlock(plan.block)

    def attention_clear(
        query_offsets: Counts, key_offsets: Counts, sequences: int, queries: int, keys: int, results: tuple
    ) -> None:
        block.enter()
        if first_covered(query_offsets, sequences, queries) | first_covered(key_offsets, sequences, keys):
            _zero_each(results)

    offsets = dict.fromkeys(("query_offsets", "key_offsets"), Counts())
    sizes = dict.fromkeys(("sequences", "queries", "keys"), Parameter(int32))
    results = ((Parameter(POINTER), Parameter(int64)),) * plan.MOST_RESULTS
    return Kernel(attention_clear, block.plan, offsets | sizes | {"results": results})
