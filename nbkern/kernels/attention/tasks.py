"""Which tiles of queries a block takes, and which keys each of them can see."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.counts import Counts
from nbkern.tile import block_count, block_index, bool_, device_function, int32, maximum, minimum, select
from nbkern.tile.experimental import Divisor, Parameter, Scalar, unravel


@dataclass(frozen=True)
class Task:
    """A tile of queries, from `packed` heads that share their keys. Row r is query r // packed of head r % packed."""

    scheduler: TileScheduler
    batch: tuple[Scalar, ...]
    group: Scalar  # of packed heads
    tile: Scalar
    part: Scalar  # of the keys, or of the values' columns
    first_query: Scalar  # in the array
    queries: Scalar  # none if it is not positive
    first_key: Scalar  # of the sequence, in the array; all other keys count from there
    keys: Scalar
    diagonal: Scalar  # the key on which the tile's first query stands
    used: tuple[Scalar, Scalar]  # the range of keys that the window leaves to the whole sequence

    @property
    def head(self) -> Scalar:
        return self.group * self.scheduler.packed.value

    @property
    def sequence(self) -> Scalar:
        """Of a task with queries; 0 without offsets. Each sequence puts the tiles' numbers one ahead."""
        return self.tile - self.scheduler.per_tile.divide(self.first_query)[0]

    @property
    def key_batch(self) -> tuple[Scalar, ...]:
        return (self.scheduler.groups_per_key_head.divide(self.group)[0], *self.batch)

    def locate_row(self, row: Scalar) -> tuple[tuple[Scalar, ...], Scalar, Scalar]:
        """A row's batch (its head first), its query in the array, and whether it exists."""
        query, head = self.scheduler.packed.divide(row)
        return (self.head + head, *self.batch), self.first_query + query, query < self.queries

    def window_of(self, query: Scalar) -> tuple[Scalar, Scalar]:
        """The range of keys that the tile's query with this number can see."""
        position = self.diagonal + query
        return maximum(position - self.scheduler.left, 0), minimum(position + self.scheduler.right + 1, self.keys)


@dataclass(frozen=True)
class TileScheduler:
    """A kernel parameter that gives a block's tasks when looped over.

    A head's tiles are neighbours, so they share its keys in L2, and the last comes first, as it is the longest under a
    causal mask.
    """

    units: Scalar = Parameter(int32)
    shape: tuple[Divisor, ...] = (Divisor(),) * 4  # parts, tiles, groups, inner batch axis
    batch_first: Scalar = Parameter(bool_)  # the last two change places, so that a shared mask stays in L2
    tiles: Scalar = Parameter(int32)
    per_tile: Divisor = Divisor()  # queries
    packed: Divisor = Divisor()
    groups_per_key_head: Divisor = Divisor()
    key_parts: Divisor = Divisor()
    all_queries: Scalar = Parameter(int32)
    all_keys: Scalar = Parameter(int32)
    left: Scalar = Parameter(int32)
    right: Scalar = Parameter(int32)
    bottom_right: Scalar = Parameter(bool_)
    sequences: Scalar = Parameter(int32)
    query_offsets: Counts = Counts()
    key_offsets: Counts = Counts()
    key_lengths: Counts = Counts()

    def __iter__(self) -> Iterator[Task]:
        raise TypeError("only a kernel's own `for` can loop over its work")

    def cursor(self) -> _Cursor:
        return _Cursor(self, block_index())

    @property
    def reads_lengths(self) -> Scalar:
        return self.query_offsets.is_given | self.key_lengths.is_given

    def only_task(self) -> Task:
        """Where each block has one. With no loop, the compiler keeps nothing in registers for a next task."""
        return self.task(block_index())

    def task(self, unit: Scalar) -> Task:
        part, from_last, inner, middle, outer = unravel(unit, self.shape)
        group, batch = select(self.batch_first, middle, inner), (select(self.batch_first, inner, middle), outer)
        tile = self.tiles - 1 - from_last
        tile_in_sequence, first_query, queries, first_key, keys = _sequence_of(self, tile, batch)
        shift, start = select(self.bottom_right, keys - queries, 0), tile_in_sequence * self.per_tile.value
        used = maximum(shift - self.left, 0), minimum(queries + shift + self.right, keys)
        mine = minimum(queries - start, self.per_tile.value)
        return Task(self, batch, group, tile, part, first_query + start, mine, first_key, keys, start + shift, used)


@device_function
def _sequence_of(scheduler: TileScheduler, tile: int, batch: tuple[int, ...]) -> tuple[int, ...]:
    """A tile's number within its sequence, and the sequence's first query, queries, first key and keys.

    Sequence s starts at tile offsets[s] // per_tile + s. That leaves each enough tiles, and the host needs no offset.
    """
    if not scheduler.reads_lengths:
        return tile, 0, scheduler.all_queries, 0, scheduler.all_keys
    if not scheduler.query_offsets.is_given:
        return tile, 0, scheduler.all_queries, 0, scheduler.key_lengths.read(batch[0], batch[1], 0, scheduler.all_keys)
    sequence, last = 0, scheduler.sequences
    while sequence < last:
        middle = sequence + (last - sequence + 1) // 2
        if (
            scheduler.per_tile.divide(scheduler.query_offsets.read(middle, 0, 0, scheduler.all_queries))[0] + middle
            <= tile
        ):
            sequence = middle
        else:
            last = middle - 1
    is_real = sequence < scheduler.sequences  # the rows after the last sequence are one more, with no keys
    first_query = scheduler.query_offsets.read(sequence, 0, 0, scheduler.all_queries)
    queries = scheduler.query_offsets.read(sequence + 1, 0, first_query, scheduler.all_queries, is_real) - first_query
    first_key = scheduler.key_offsets.read(sequence, 0, 0, scheduler.all_keys)
    slots = (
        scheduler.key_offsets.read(sequence + 1, 0, first_key, scheduler.all_keys, is_real) - first_key
        if is_real
        else 0
    )
    inside = tile - scheduler.per_tile.divide(first_query)[0] - sequence  # negative only if the offsets are bad
    keys = scheduler.key_lengths.read(sequence, 0, 0, slots, is_real)
    return max(inside, 0), first_query, queries if inside >= 0 else 0, first_key, keys


@dataclass(frozen=True)
class _Cursor:
    scheduler: TileScheduler
    unit: Scalar

    @property
    def more(self) -> Scalar:
        return self.unit < self.scheduler.units

    @property
    def item(self) -> Task:
        return self.scheduler.task(self.unit)

    def following(self) -> _Cursor:
        return _Cursor(self.scheduler, self.unit + block_count())
