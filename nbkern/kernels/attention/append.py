"""Writes new keys and values into their cache. A thread moves one vector of each."""

from typing import Any

from nbkern.kernels.attention.heads import PerHead
from nbkern.kernels.attention.plan import Append
from nbkern.kernels.counts import Counts
from nbkern.kernels.pages import PageTable
from nbkern.tile import block_index, device_function, int32, thread_index
from nbkern.tile.experimental import (
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedArray,
    unravel,
)

_LONGEST = 2**31 - 1  # a length is not clamped to the cache, which would move the keys onto others' slots


@device_function
def _sequence_of(offsets: Counts, sequences: int, token: int, tokens: int) -> tuple[int, int]:
    """A token's sequence, and where that ends. One that is in none gets an end that is not beyond it."""
    sequence, last = 0, sequences - 1
    while sequence < last:
        middle = sequence + (last - sequence + 1) // 2
        if offsets.read(middle, 0, 0, tokens) <= token:
            sequence = middle
        else:
            last = middle - 1
    return sequence, offsets.read(sequence + 1, 0, 0, tokens)


def build(plan: Append) -> Kernel:
    block, threads = PlannedBlock(BlockPlan.uniform(plan.THREADS, resident_blocks=8)), plan.THREADS

    def fetch(new: StridedArray, scale: PerHead | None, place: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        vector, head, token, *batch = place
        values = new[(head, *batch)].load_run(token, vector * plan.vec, plan.vec)
        divisor = scale and scale.of(head)
        return tuple(it / divisor for it in values) if scale else values

    def slot_of(table: PageTable | None, entry: tuple[Scalar, ...], key: Scalar, capacity: Scalar) -> tuple[Any, ...]:
        """The cache's batch, the row, and whether there is one."""
        is_inside = (key >= 0) & (key < capacity)
        if table is None:
            return entry, key, is_inside
        page, row, exists = table.slot(entry, key, is_inside)
        return (page, 0), row, exists

    def put(cache: StridedArray, place: tuple[Scalar, ...], slot: tuple[Any, ...], values: tuple[Scalar, ...]) -> None:
        matrix, column = cache[(place[1], *slot[0])], place[0] * plan.vec
        if plan.vec == 1:
            matrix.store(slot[1], column, values[0])
        else:
            matrix.store_run(slot[1], column, values)

    def append_kv(
        k: StridedArray,
        v: StridedArray,
        k_cache: StridedArray,
        v_cache: StridedArray,
        k_scale: PerHead | None,
        v_scale: PerHead | None,
        table: PageTable | None,
        lengths: Counts,
        offsets: Counts,
        sequences: int,
        capacity: int,
        shape: tuple[Divisor, ...],
        vectors: int,
    ) -> None:
        index = block_index() * threads + thread_index()
        place = unravel(index, shape)
        block.enter()
        if index < vectors:
            keys, values, token = fetch(k, k_scale, place), fetch(v, v_scale, place), place[2]
            sequence, end = _sequence_of(offsets, sequences, token, k.rows)
            entry = place[3] + sequence, place[4]
            slot = slot_of(table, entry, lengths.read(entry[0], entry[1], 0, _LONGEST) - (end - token), capacity)
            if slot[2] & (token < end):
                put(k_cache, place, slot, keys)
                put(v_cache, place, slot, values)

    arrays = dict(zip(("k", "v", "k_cache", "v_cache"), map(StridedArray.describe, plan.arrays), strict=True))
    scales = dict.fromkeys(("k_scale", "v_scale"), PerHead() if plan.cache.narrow else None)
    places = {"table": PageTable() if plan.cache.is_paged else None, "lengths": Counts(), "offsets": Counts()}
    counts = dict.fromkeys(("sequences", "capacity", "vectors"), Parameter(int32)) | {"shape": (Divisor(),) * 4}
    return Kernel(append_kv, block.plan, arrays | scales | places | counts)
