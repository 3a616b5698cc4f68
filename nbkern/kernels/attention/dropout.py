"""Which weights dropout keeps.

Each query and each key has a random odd factor, and a weight stays if their product, modulo 2³², is below a bound. That
is one multiplication for a weight, whichever of the two runs along a thread's rows.

A thread's columns are 8 apart. So of 64 places, those 8 apart share a hash, and differ by the powers of a constant, as
the draws of a multiplicative generator do. The powers are then immediate operands.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.entries import Entries
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import Fragment, bool_, convert, philox, select, uint32, uint64
from nbkern.tile.experimental import ATOM_COLUMNS, POINTER, FragmentLayout, Parameter, Scalar, elements

_RUN = 64
_SHARING = _RUN - ATOM_COLUMNS  # the bits in which places with the same hash differ
_QUERY_STEP, _KEY_STEP = 0x2C9277B5, 0x93D765DD
_HEAD_PITCH = 0x9E3779B9  # the golden ratio keeps the heads' counters far apart
_WORDS = 2**32


def _hashed(counter: Scalar) -> Scalar:
    """It is odd."""
    word = (counter ^ counter >> 16) * 0x7FEB352D
    word = (word ^ word >> 15) * 0x846CA68B
    return word ^ word >> 16 | 1


@dataclass(frozen=True)
class _Side:
    """The factors of a sequence's keys, or of its queries in one head."""

    start: Scalar  # of its counters
    step: int

    def factor(self, place: Scalar, within_atom: Scalar = 0) -> Scalar:
        place = convert(place, uint32)
        power = convert(1, uint32)
        for atoms in (1, 2, 4):
            power = select(place & atoms * ATOM_COLUMNS != 0, power * pow(self.step, atoms, _WORDS), power)
        return _hashed(self.start + (place & _WORDS - 1 - _SHARING) + convert(within_atom, uint32)) * power


def _queries(start: Scalar, head: Scalar) -> _Side:
    return _Side(start + convert(head, uint32) * _HEAD_PITCH, _QUERY_STEP)


@dataclass(frozen=True)
class Dropout:
    """A kernel parameter. It may read the seed, so use it once the previous kernel is done."""

    entries: Entries = Entries()
    seed: Scalar = Parameter(uint64)
    seed_pointer: Scalar = Parameter(POINTER)
    reads_seed: Scalar = Parameter(bool_)
    bound: Scalar = Parameter(uint32)

    def by_queries(self, task: Task, layout: FragmentLayout) -> QueryPattern:
        of_queries, of_keys = self._starts(task)
        first = task.first_query - _first_query(task.scheduler, task)
        rows = map(task.scheduler.packed.divide, layout.thread_rows())
        factors = tuple(_queries(of_queries, task.head + head).factor(first + query) for query, head in rows)
        return QueryPattern(self.bound, factors, _Side(of_keys, _KEY_STEP))

    def by_keys(self, tile: Task, layout: FragmentLayout, query_scheduler: TileScheduler) -> KeyPattern:
        """For a tile of keys, which stand in the place of its queries."""
        of_queries, of_keys = self._starts(tile)
        factors = tuple(_Side(of_keys, _KEY_STEP).factor(tile.diagonal + row) for row in layout.thread_rows())
        return KeyPattern(self.bound, factors, of_queries, _first_query(query_scheduler, tile))

    def _starts(self, task: Task) -> tuple[Scalar, ...]:
        (read,) = elements.load(self.seed_pointer, uint64, 1, self.reads_seed)
        return philox((self.entries.number_of(task),), select(self.reads_seed, read, self.seed))[:2]


def _first_query(scheduler: TileScheduler, task: Task) -> Scalar:
    """Of the task's sequence, in the array."""
    offsets = scheduler.query_offsets
    return select(offsets.is_given, offsets.read(task.sequence, 0, 0, scheduler.all_queries, task.queries > 0), 0)


@dataclass(frozen=True)
class QueryPattern:
    """A task's, where the rows of its scores are queries."""

    bound: Scalar
    rows: tuple[Scalar, ...]
    keys: _Side

    def at(self, task: Task, block: KeyBlock) -> Kept:
        return Kept(self.bound, self.rows, self.keys, block.first_key)

    def keeps(self, key: Scalar) -> Scalar:
        """In the thread's first row."""
        return self.rows[0] * self.keys.factor(key) < self.bound


@dataclass(frozen=True)
class KeyPattern:
    """The same where they are keys."""

    bound: Scalar
    rows: tuple[Scalar, ...]
    start: Scalar
    first_query: Scalar

    def at(self, task: Task, block: KeyBlock) -> Kept:
        return Kept(self.bound, self.rows, _queries(self.start, task.head), task.first_query - self.first_query)


Pattern = QueryPattern | KeyPattern


@dataclass(frozen=True)
class Kept:
    """One step's."""

    bound: Scalar
    rows: tuple[Scalar, ...]
    columns: _Side
    first: Scalar  # a multiple of the scores' width

    def applied(self, weights: Fragment) -> Fragment:
        width, own = weights.layout.warp_columns, weights.layout.thread_column()
        span = math.gcd(width, _RUN)  # so many columns surely lie in one run
        factors = {
            start + odd: self.columns.factor((self.first & -span) + start, own + odd)
            for start in range(0, width, span)
            for odd in (0, 1)
        }
        firsts = [{column: row * factor for column, factor in factors.items()} for row in self.rows]

        def kept(weight: Scalar, row: int, column: int) -> Scalar:
            atoms = column % span // ATOM_COLUMNS
            word = firsts[row][column - atoms * ATOM_COLUMNS] * pow(self.columns.step, atoms, _WORDS)
            return select(word < self.bound, weight, 0.0)

        return weights.each(kept)


def dropped(weights: Fragment, pattern: Pattern | None, task: Task, block: KeyBlock) -> Fragment:
    """Those that stay are not scaled here: the sums are, once."""
    return pattern.at(task, block).applied(weights) if pattern else weights
