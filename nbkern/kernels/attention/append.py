"""Writes new keys and values into their cache. A thread moves one vector of each, and may turn one of a query."""

from typing import Any

from nbkern.kernels.attention.heads import PerHead
from nbkern.kernels.attention.plan import Append
from nbkern.kernels.attention.rotation import Rotation
from nbkern.kernels.counts import Counts
from nbkern.kernels.pages import PageTable
from nbkern.tile import block_index, device_function, int32, minimum, thread_index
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

Place = tuple[Scalar, ...]  # a vector, a head, a token and the batch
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
    is_before = offsets.is_given & (token < offsets.read(0, 0, 0, tokens))  # it would land on an older key
    return sequence, 0 if is_before else offsets.read(minimum(sequence + 1, sequences), 0, 0, tokens)


def build(plan: Append) -> Kernel:
    block, threads = PlannedBlock(BlockPlan.uniform(plan.THREADS, resident_blocks=8)), plan.THREADS

    def fetch(new: StridedArray, place: Place, rotation: Rotation | None = None) -> tuple[tuple[Scalar, ...], ...]:
        vector, head, token, *batch = place
        matrix, column = new[(head, *batch)], vector * plan.vec
        return rotation.fetch(matrix, token, column) if rotation else (matrix.load_run(token, column, plan.vec),)

    def fetch_all(k: StridedArray, v: StridedArray, rotation: Rotation | None, place: Place, heads: Scalar) -> Any:
        """With a rotation, the place counts the queries' heads. Only the first so many threads have a key's too."""
        of_keys = (place[0], minimum(place[1], heads - 1), *place[2:])
        return fetch(k, of_keys, rotation), fetch(v, of_keys)[0], rotation and fetch(rotation.q, place, rotation)

    def turned_keys(rotation: Rotation | None, place: Place, position: Scalar, fetched: Any) -> tuple[Scalar, ...]:
        """It stores the queries."""
        if rotation is None:
            return fetched[0][0]
        angles = rotation.angles(position, column := place[0] * plan.vec)
        put(rotation.out, None, place, (place[3:], place[2]), rotation.turned(fetched[2], angles, column))
        return rotation.turned(fetched[0], angles, column)

    def slot_of(table: PageTable | None, entry: tuple[Scalar, ...], key: Scalar, capacity: Scalar) -> tuple[Any, ...]:
        """The cache's batch, the row, and whether there is one."""
        is_inside = (key >= 0) & (key < capacity)
        if table is None:
            return entry, key, is_inside
        page, row, exists = table.slot(entry, key, is_inside)
        return (page, 0), row, exists

    def put(array: StridedArray, scale: PerHead | None, place: Place, slot: Any, values: tuple[Scalar, ...]) -> None:
        matrix, column, divisor = array[(place[1], *slot[0])], place[0] * plan.vec, scale and scale.of(place[1])
        values = tuple(it / divisor for it in values) if scale else values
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
        rotation: Rotation | None,
        table: PageTable | None,
        lengths: Counts,
        offsets: Counts,
        sequences: int,
        capacity: int,
        heads: int,
        shape: tuple[Divisor, ...],
        vectors: int,
    ) -> None:
        index = block_index() * threads + thread_index()
        place = unravel(index, shape)
        block.enter()
        if index < vectors:
            fetched, token = fetch_all(k, v, rotation, place, heads), place[2]
            sequence, end = _sequence_of(offsets, sequences, token, k.rows)
            entry = place[3] + sequence, place[4]
            key = lengths.read(entry[0], entry[1], 0, _LONGEST) - (end - token) if token < end else -1
            slot, keys = slot_of(table, entry, key, capacity), turned_keys(rotation, place, key, fetched)
            if slot[2] & (place[1] < heads):
                put(k_cache, k_scale, place, slot, keys)
                put(v_cache, v_scale, place, slot, fetched[1])

    arrays: dict[str, Any] = dict(
        zip(("k", "v", "k_cache", "v_cache"), map(StridedArray.describe, plan.arrays), strict=True)
    )
    turning = plan.turning
    arrays["rotation"] = turning and Rotation(
        plan.vec, turning.interleaved, *map(StridedArray.describe, turning.arrays)
    )
    scales = dict.fromkeys(("k_scale", "v_scale"), PerHead() if plan.cache.narrow else None)
    places = {"table": PageTable() if plan.cache.is_paged else None, "lengths": Counts(), "offsets": Counts()}
    counts = dict.fromkeys(("sequences", "capacity", "heads", "vectors"), Parameter(int32)) | {
        "shape": (Divisor(),) * 4
    }
    return Kernel(append_kv, block.plan, arrays | scales | places | counts)
