"""What a block owns, and the tiles of the other side that it visits. Those that are wholly masked are skipped.

Either way, a step is a `Task` and a `KeyBlock` of the forward pass, which know what the window and the mask do to it.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.attention.backward.plan import Gradient
from nbkern.kernels.attention.backward.row_stats import LSE, RowStats
from nbkern.kernels.attention.blocks import KeyBlock, Summary, first_block
from nbkern.kernels.attention.dropout import Pattern
from nbkern.kernels.attention.scoring import Scorer
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import bool_, convert, device_function, lane_index, maximum, minimum, select, uint32
from nbkern.tile.experimental import (
    WARP,
    Scalar,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    ceil_div,
    over_lanes,
    pick,
)

Words = tuple[Scalar, ...]


@dataclass(frozen=True)
class _KeptKeys:
    words: Words  # a bit for each line

    def has(self, line: Scalar, in_range: Scalar) -> Scalar:
        return pick(self.words, line // WARP) >> line % WARP & 1 != 0


@dataclass(frozen=True)
class _UnspoiltKeys:
    spoilt: StridedMatrix  # from the first line on
    exists: Scalar

    def has(self, line: Scalar, in_range: Scalar) -> Scalar:
        return ~self.spoilt.load(select(in_range & self.exists, line, self.spoilt.rows), 0)


@dataclass(frozen=True)
class _KeptQueries:
    stats: RowStats
    task: Task
    exists: Scalar

    def has(self, line: Scalar, in_range: Scalar) -> Scalar:
        return self.stats.load(self.task, line, LSE, in_range & self.exists) != math.inf


@dataclass(frozen=True)
class Lines:
    """A tile of a side's two arrays. The lines that are not used must count as zero, even NaN."""

    size: int
    batch: tuple[Scalar, ...]
    first: Scalar
    in_array: Scalar  # how many lines the arrays have from the first on
    used: tuple[Scalar, Scalar]
    kept: tuple[_KeptKeys | _UnspoiltKeys | _KeptQueries, ...]  # by the mask and the `score_mod`

    @classmethod
    def of_queries(cls, task: Task, size: int, stats: RowStats | None, exists: Scalar = True) -> Lines:
        """Those that have a key are used. Under a mask or a `score_mod`, only their row stats tell."""
        scheduler, kept = task.scheduler, () if stats is None else (_KeptQueries(stats, task, exists),)
        used = (
            maximum(-task.diagonal - scheduler.right, 0),
            minimum(task.keys - task.diagonal + scheduler.left, task.queries),
        )
        return cls(
            size, (task.head, *task.batch), task.first_query, scheduler.all_queries - task.first_query, used, kept
        )

    @classmethod
    def of_keys(cls, task: Task, block: KeyBlock, kept: Words | None, spoilt: StridedArray | None) -> Lines:
        first, used = task.first_key + block.first_key, tuple(end - block.first_key for end in task.used)
        by_mask = () if kept is None else (_KeptKeys(kept[: ceil_div(block.size, WARP)]),)
        by_mod = () if spoilt is None else (_UnspoiltKeys(spoilt[task.key_batch].moved(first, 0), block.index >= 0),)
        keys = (*by_mask, *by_mod)
        return cls(block.size, task.key_batch, first, task.scheduler.all_keys - first, (used[0], used[1]), keys)

    def is_used(self, line: Scalar) -> Scalar:
        in_range = (line >= self.used[0]) & (line < self.used[1])
        return functools.reduce(operator.and_, (it.has(line, in_range) for it in self.kept), in_range)


@dataclass(frozen=True)
class Share:
    """Which of a tile's visits a block makes."""

    part: Scalar = 0
    parts: Scalar = 1
    descends: Scalar = False  # through the queries; keys are always visited from the last

    def of_keys(self, first: KeyBlock) -> KeyBlock:
        count = ceil_div(maximum(first.index + 1 - first.lowest, 0), self.parts)
        end = first.index + 1 - self.part * count
        return replace(first, index=end, lowest=maximum(end - count, first.lowest)).following()


@dataclass(frozen=True)
class KeyTileIterator:
    """A tile of queries visits its blocks of keys, as in the forward pass."""

    rows: int
    task: Task
    first: KeyBlock
    stats: RowStats | None  # with a mask or a `score_mod`
    spoilt: StridedArray | None

    @property
    def own(self) -> Lines:
        return Lines.of_queries(self.task, self.rows, self.stats)

    def after(self, step: KeyBlock) -> KeyBlock:
        return step.following()

    def pair(self, step: KeyBlock) -> tuple[Task, KeyBlock]:
        return self.task, step

    def visited(self, step: KeyBlock) -> Lines:
        return Lines.of_keys(self.task, step, None if step.entries is None else step.used_words, self.spoilt)


@dataclass(frozen=True)
class QueryTile:
    number: Scalar  # among all that a block of keys visits
    exists: Scalar


@dataclass(frozen=True)
class QueryTileIterator:
    """A block of keys visits the tiles of queries that can see it, each for all the heads of its group.

    The blocks that share it take those in turn, so that all read the same queries at about the same time.
    """

    rows: int
    keys: int
    sequence: Task  # all the queries of the group's first head
    block_index: Scalar
    first_tile: Scalar  # in the sequence
    visits: Scalar  # none if it is not positive
    share: Share
    summary: Summary | None
    stats: RowStats | None  # with a mask or a `score_mod`
    spoilt: StridedArray | None
    kept: Words | None  # the keys that the mask leaves to any of them

    def at(self, number: Scalar) -> QueryTile:
        return QueryTile(number, (number >= 0) & (number < self.visits))

    @property
    def start(self) -> QueryTile:
        step = self.at(select(self.share.descends, self.visits - 1 - self.share.part, self.share.part))
        if self.kept is None:
            return step
        return replace(step, exists=step.exists & (functools.reduce(operator.or_, self.kept) != 0))

    @property
    def first(self) -> QueryTile:
        return self.start if self.summary is None else _past_skipped(self, self.start)

    @property
    def own(self) -> Lines:
        return Lines.of_keys(self.sequence, self.pair(self.start)[1], self.kept, self.spoilt)

    def stepped(self, step: QueryTile) -> QueryTile:
        return self.at(step.number + select(self.share.descends, -self.share.parts, self.share.parts))

    def after(self, step: QueryTile) -> QueryTile:
        return self.stepped(step) if self.summary is None else _past_skipped(self, self.stepped(step))

    def pair(self, step: QueryTile) -> tuple[Task, KeyBlock]:
        whole = self.sequence
        later, head = whole.scheduler.groups_per_key_head.divide(step.number)
        index = self.first_tile + later
        start = index * self.rows
        task = replace(
            whole,
            group=whole.group + head,
            tile=whole.tile + index,
            first_query=whole.first_query + start,
            queries=minimum(whole.queries - start, self.rows),
            diagonal=whole.diagonal + start,
        )
        clear = task.window_of(task.queries - 1)[0], task.window_of(0)[1]
        entries = None if self.summary is None else self.summary.entries_of(task)
        return task, KeyBlock(self.keys, self.block_index, select(step.exists, 0, self.block_index + 1), clear, entries)

    def visited(self, step: QueryTile) -> Lines:
        return Lines.of_queries(self.pair(step)[0], self.rows, self.stats, step.exists)

    def with_kept_at(self, step: QueryTile) -> QueryTileIterator:
        assert self.kept is not None
        return replace(self, kept=tuple(map(operator.or_, self.kept, self.pair(step)[1].used_words)))

    def with_kept_of_warp(self) -> QueryTileIterator:
        assert self.kept is not None
        return replace(self, kept=tuple(over_lanes(operator.or_, word) for word in self.kept))


TileIterator = Any  # either kind: each takes only its own steps


@device_function
def _past_skipped(iterator: QueryTileIterator, step: QueryTile) -> QueryTile:
    while step.exists & iterator.pair(step)[1].is_skipped:
        step = iterator.stepped(step)
    return step


@device_function
def _with_kept_keys(iterator: QueryTileIterator) -> QueryTileIterator:
    """The lanes share out the tiles."""
    for first in range(0, iterator.visits, WARP):
        iterator = iterator.with_kept_at(iterator.at(first + lane_index()))
    return iterator.with_kept_of_warp()


@dataclass(frozen=True)
class KeyScheduler(TileScheduler):
    """The keys stand in the place of the queries. Their first tile is the longest under a causal mask, so it leads."""

    def task(self, unit: Scalar) -> Task:
        return super().task(self.units - 1 - unit)


@dataclass(frozen=True)
class TileIterators:
    """A kernel parameter."""

    rows: int
    keys: int
    query_scheduler: TileScheduler | None  # beside a KeyScheduler
    summary: Summary | None
    spoilt: StridedArray | None  # beside a `score_mod`, a column of flags: see `screen_keys`

    @classmethod
    def describe(cls, plan: Gradient) -> TileIterators:
        summary = None if plan.scoring.mask is None else Summary()
        spoilt = StridedArray.describe(StridedAccess(bool_)) if plan.scoring.function else None
        return cls(plan.rows, plan.keys, TileScheduler() if plan.owns_keys else None, summary, spoilt)

    def true_scheduler(self, scheduler: TileScheduler) -> TileScheduler:
        return self.query_scheduler or scheduler

    def pattern_for(self, tile: Task, scorer: Scorer) -> Pattern | None:
        if scorer.dropout and self.query_scheduler:
            return scorer.dropout.by_keys(tile, scorer.layout, self.query_scheduler)
        return scorer.pattern_for(tile)

    def of(self, tile: Task, stats: RowStats, share: Share | None = None) -> TileIterator:
        exclusions = None if self.summary is self.spoilt is None else stats, self.spoilt
        if self.query_scheduler is None:
            first = first_block(tile, self.keys, self.summary)
            return KeyTileIterator(self.rows, tile, share.of_keys(first) if share else first, *exclusions)
        scheduler, sequence, start = self.query_scheduler, sequence_of(self.query_scheduler, tile), tile.diagonal
        end = minimum(start + self.keys, sequence.keys)
        low = maximum(start - sequence.diagonal - scheduler.right, 0)
        high = minimum(end - sequence.diagonal + scheduler.left, sequence.queries)
        has_work = (tile.queries > 0) & (start < end) & (low < high)
        first_tile, tiles = low // self.rows, (high + self.rows - 1) // self.rows - low // self.rows
        visits = select(has_work, tiles * scheduler.groups_per_key_head.value, 0)
        walk = start // self.keys, first_tile, visits, share or Share()
        iterator = QueryTileIterator(self.rows, self.keys, sequence, *walk, self.summary, *exclusions, None)
        if self.summary is None:
            return iterator
        return _with_kept_keys(replace(iterator, kept=(convert(0, uint32),) * (self.keys // WARP)))


def sequence_of(scheduler: TileScheduler, tile: Task) -> Task:
    """One task with all the queries of the sequence that has this tile of keys."""
    first_key, first_query, queries = tile.first_query - tile.diagonal, tile.first_key, tile.keys
    number = tile.sequence
    is_real = (tile.queries > 0) & (number < scheduler.sequences)
    slots = scheduler.key_offsets.read(number + 1, 0, first_key, scheduler.all_keys, is_real) - first_key
    keys = scheduler.key_lengths.read(number + tile.batch[0], tile.batch[1], 0, slots, is_real)
    shift = select(scheduler.bottom_right, keys - queries, 0)
    used = maximum(shift - scheduler.left, 0), minimum(queries + shift + scheduler.right, keys)
    head, first_tile = (
        tile.group * scheduler.groups_per_key_head.value,
        scheduler.per_tile.divide(first_query)[0] + number,
    )
    return Task(scheduler, tile.batch, head, first_tile, 0, first_query, queries, first_key, keys, shift, used)
