"""Runs before a grouped product: if it will leave rows of its contiguous result unwritten, this zeroes them.

The groups may have too few rows. Or a bad scatter may miss some: each of the first blocks looks after a span of rows,
and reads all the indices to tick those off.
"""

from nbkern.kernels.counts import Counts
from nbkern.kernels.grouped.plan import Clear
from nbkern.kernels.zeroing import zero
from nbkern.tile import (
    block_count,
    block_index,
    convert,
    device_function,
    int32,
    int64,
    lane_index,
    minimum,
    select,
    sync_block,
    thread_index,
    when,
)
from nbkern.tile.experimental import (
    CHUNK,
    POINTER,
    WARP,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    SharedSlab,
    any_lane,
    sum_over_lanes,
)

THREADS, WORD = Clear.THREADS, Clear.WORD
_IN_FLIGHT = 8  # indices that a thread asks for at a time


def _tick_off(named: SharedSlab, scatter: Counts, start: Scalar, rows: Scalar, first: Scalar, count: Scalar) -> None:
    places = [at * THREADS for at in range(_IN_FLIGHT)]
    for row in [scatter.read(start + at, 0, -1, rows, at < rows - start) - first for at in places]:
        with when((row >= 0) & (row < count)):
            named.set_bits(row // WORD, 1 << row % WORD)


@device_function
def _misses_any(named: SharedSlab, scatter: Counts, rows: int, first: int, count: int) -> Scalar:
    """Of `count` rows from `first` on. The whole block calls it."""
    words = (count + WORD - 1) // WORD
    sync_block()
    for word in range(thread_index(), words, THREADS):
        named.store_run(word, (select(word == count // WORD, -1 << count % WORD, 0),))
    sync_block()
    for start in range(thread_index(), rows, THREADS * _IN_FLIGHT):
        _tick_off(named, scatter, start, rows, first, count)
    sync_block()
    missing = 0
    for word in range(lane_index(), words, WARP):
        missing |= ~named.read(word, 1)[0]
    return any_lane(missing != 0)


def build(plan: Clear) -> Kernel:
    block = PlannedBlock(plan.block)
    named = block.scratch("named")

    def clear(sizes: Counts, scatter: Counts, groups: int, rows: int, span: int, result: int, row_bytes: int) -> None:
        block.enter()
        total = convert(0, int64)
        for group in range(lane_index(), groups, WARP):
            total += sizes.read(group, 0, 0, rows)
        total = sum_over_lanes(total)
        if total < rows:
            kept = 0 if scatter.is_given else total * row_bytes // CHUNK * CHUNK
            thread = block_index() * THREADS + thread_index()
            zero(result + kept, rows * row_bytes - kept, thread, block_count() * THREADS)
        elif scatter.is_given:
            for part in range(block_index(), (rows - 1) // span + 1, block_count()):
                first, count = part * span, minimum(rows - part * span, span)
                if _misses_any(named[0], scatter, rows, first, count):
                    zero(result + first * row_bytes, count * row_bytes, thread_index(), THREADS)

    counts = {"sizes": Counts(), "scatter": Counts(), **dict.fromkeys(("groups", "rows", "span"), Parameter(int32))}
    return Kernel(clear, block.plan, counts | {"result": Parameter(POINTER), "row_bytes": Parameter(int64)})
