"""Which tiles of queries a block takes, and which keys each of them can see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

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
    def entry(self) -> tuple[Scalar, ...]:
        """Its batch, in which the sequences stand in for the inner axis."""
        return self.batch[0] + self.sequence, self.batch[1]

    @property
    def key_head(self) -> Scalar:
        return self.scheduler.groups_per_key_head.divide(self.group)[0]

    @property
    def key_batch(self) -> tuple[Scalar, ...]:
        return (self.key_head, *self.batch)

    @property
    def key_part(self) -> Scalar:
        return self.scheduler.key_parts.divide(self.part)[1]

    def share_of(self, lowest: Scalar, end: Scalar) -> tuple[Scalar, Scalar]:
        """Of the range of blocks that its tile can see."""
        parts = self.scheduler.key_parts
        share = parts.divide(maximum(end - lowest, 0) + parts.value - 1)[0]
        lowest += self.key_part * share
        return lowest, minimum(end, lowest + share)

    def locate_row(self, row: Scalar) -> tuple[tuple[Scalar, ...], Scalar, Scalar]:
        """A row's batch (its head first), its query in the array, and whether it exists."""
        query, head = self.scheduler.packed.divide(row)
        return (self.head + head, *self.batch), self.first_query + query, query < self.queries

    def window_of(self, query: Scalar) -> tuple[Scalar, Scalar]:
        """The range of keys that the tile's query with this number can see."""
        position = self.diagonal + query
        return maximum(position - self.scheduler.left, 0), minimum(position + self.scheduler.right + 1, self.keys)


@dataclass(frozen=True)
class Sequence:
    first_tile: Scalar
    first_query: Scalar
    queries: Scalar
    first_key: Scalar
    keys: Scalar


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
        sequence = self.sequence(_sequence_at(self, tile), batch)
        is_before = tile < sequence.first_tile  # only if the offsets are bad
        sequence = replace(sequence, queries=select(is_before, 0, sequence.queries))
        return self.task_of(sequence, batch, group, maximum(tile - sequence.first_tile, 0), part)

    def sequence(self, number: Scalar, batch: tuple[Scalar, ...]) -> Sequence:
        """Without offsets, a batch entry has only one."""
        return Sequence(*_sequence(self, number, batch))

    def keys_used_by(self, sequence: Sequence) -> tuple[Scalar, Scalar]:
        shift = self._shift(sequence)
        return maximum(shift - self.left, 0), minimum(sequence.queries + shift + self.right, sequence.keys)

    def task_of(
        self,
        sequence: Sequence,
        batch: tuple[Scalar, ...],
        group: Scalar,
        tile: Scalar,
        part: Scalar,
        kind: Callable[..., Task] = Task,
    ) -> Task:
        """`tile` counts within the sequence."""
        start = tile * self.per_tile.value
        queries = sequence.first_query + start, minimum(sequence.queries - start, self.per_tile.value)
        keys = sequence.first_key, sequence.keys, start + self._shift(sequence), self.keys_used_by(sequence)
        return kind(self, batch, group, sequence.first_tile + tile, part, *queries, *keys)

    def first_tile(self, sequence: Scalar, first_query: Scalar) -> Scalar:
        """That leaves each sequence enough tiles, and the host needs no offset."""
        return self.per_tile.divide(first_query)[0] + sequence

    def _shift(self, sequence: Sequence) -> Scalar:
        return select(self.bottom_right, sequence.keys - sequence.queries, 0)


@device_function
def _sequence_at(scheduler: TileScheduler, tile: int) -> int:
    sequence, last = 0, scheduler.sequences if scheduler.query_offsets.is_given else 0
    while sequence < last:
        middle = sequence + (last - sequence + 1) // 2
        if scheduler.first_tile(middle, scheduler.query_offsets.read(middle, 0, 0, scheduler.all_queries)) <= tile:
            sequence = middle
        else:
            last = middle - 1
    return sequence


@device_function
def _sequence(scheduler: TileScheduler, number: int, batch: tuple[int, ...]) -> tuple[int, ...]:
    if not scheduler.reads_lengths:
        return 0, 0, scheduler.all_queries, 0, scheduler.all_keys
    if not scheduler.query_offsets.is_given:
        return 0, 0, scheduler.all_queries, 0, scheduler.key_lengths.read(batch[0], batch[1], 0, scheduler.all_keys)
    is_real = number < scheduler.sequences  # the rows after the last sequence are one more, with no keys
    first_query = scheduler.query_offsets.read(number, 0, 0, scheduler.all_queries)
    queries = scheduler.query_offsets.read(number + 1, 0, first_query, scheduler.all_queries, is_real) - first_query
    offsets = scheduler.key_offsets  # pages have none
    first_key = offsets.read(number, 0, 0, scheduler.all_keys) if offsets.is_given else 0
    slots = offsets.read(number + 1, 0, first_key, scheduler.all_keys, is_real) - first_key if is_real else 0
    keys = scheduler.key_lengths.read(number, 0, 0, slots, is_real)
    return scheduler.first_tile(number, first_query), first_query, queries, first_key, keys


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
