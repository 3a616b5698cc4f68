"""Shares work out by the sequences' lengths, which only the device knows.

Tasks with no neighbour to share their keys, and those too long for one gang, are laid end to end on a line. Each gang
takes an equal stretch of it, so only its first and its last task can be cut. The other tasks are dealt out whole.
A gang is some blocks that take the same keys of different heads, so that a page is read all at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nbkern.kernels.attention.plan import STEPS_TO_START
from nbkern.kernels.attention.tasks import Sequence, Task, TileScheduler
from nbkern.tile import block_index, device_function, int32, maximum, minimum, select
from nbkern.tile.experimental import POINTER, Divisor, Parameter, Scalar, elements

_SHORTEST_STRETCH = 2 * STEPS_TO_START
_ENTRY_BYTES = 8


@dataclass(frozen=True)
class Piece(Task):
    """The steps of a task that one block takes."""

    steps: tuple[Scalar, Scalar]  # their range, counted from the lowest block of keys
    slot: Scalar  # for its partial result, if the task is cut; otherwise -1

    @property
    def key_part(self) -> Scalar:
        return self.part

    def share_of(self, lowest: Scalar, end: Scalar) -> tuple[Scalar, Scalar]:
        return lowest + self.steps[0], minimum(end, lowest + self.steps[1])


@dataclass(frozen=True)
class Load:
    """One sequence's work."""

    batch: tuple[Scalar, ...]
    sequence: Sequence
    tiles: Scalar
    weight: Scalar  # of each task, in steps


@dataclass(frozen=True)
class Balance:
    """A kernel parameter that gives a block's pieces when looped over. `weigh` has filled its table."""

    scheduler: TileScheduler
    size: int  # of a block of keys
    table: Scalar = Parameter(POINTER)  # for each entry and the end: the whole tasks before it, and its place in line
    entries: Scalar = Parameter(int32)  # sequences, in the whole batch
    inner: Divisor = Divisor()  # those of the inner batch axis
    members: Divisor = Divisor()  # of a gang
    groups: Scalar = Parameter(int32)  # of packed heads, that each member takes
    most_steps: Scalar = Parameter(int32)  # that the window leaves to a task
    gangs: Scalar = Parameter(int32)

    def __iter__(self) -> Iterator[Piece]:
        raise TypeError("only a kernel's own `for` can loop over its work")

    def cursor(self) -> Place:
        wholes, gang = self.before(self.entries)[0], self.members.divide(block_index())[0]
        return self.at(block_index(), select(gang < wholes, gang, wholes + gang * self.stretch))

    def at(self, block: Scalar, position: Scalar) -> Place:
        """Positions count the whole tasks, and then the steps of the line."""
        return Place(self, *self.members.divide(block), position, *_task_at(self, position))

    @property
    def stretch(self) -> Scalar:
        return maximum((self.before(self.entries)[1] + self.gangs - 1) // self.gangs, _SHORTEST_STRETCH)

    def before(self, entry: Scalar) -> tuple[Scalar, ...]:
        return elements.load(self.table + entry * _ENTRY_BYTES, int32, 2)

    def record(self, entry: Scalar, before: tuple[Scalar, Scalar], active: Scalar) -> None:
        elements.store(self.table + entry * _ENTRY_BYTES, int32, before, active)

    def load_of(self, entry: Scalar) -> Load:
        scheduler, (outer, inner) = self.scheduler, self.inner.divide(entry)
        is_varlen = scheduler.query_offsets.is_given
        batch = select(is_varlen, 0, inner), outer
        sequence = scheduler.sequence(select(is_varlen, inner, 0), batch)
        low, high = scheduler.keys_used_by(sequence)
        steps = minimum(maximum((high + self.size - 1) // self.size - low // self.size, 0), self.most_steps)
        tiles = scheduler.per_tile.divide(sequence.queries + scheduler.per_tile.value - 1)[0]
        return Load(batch, sequence, tiles, steps + STEPS_TO_START)


@dataclass(frozen=True)
class Place:
    """A task, and a block's position in it."""

    balance: Balance
    gang: Scalar
    member: Scalar
    position: Scalar
    load: Load
    number: Scalar  # among the sequence's tasks
    start: Scalar  # of the task, on the line; -1 for one that is dealt out whole

    @property
    def more(self) -> Scalar:
        wholes, length = self.balance.before(self.balance.entries)
        return self.position < wholes + minimum((self.gang + 1) * self.balance.stretch, length)

    def task(self, part: Scalar = 0, kind: Callable[..., Task] = Task) -> Task:
        load, tiles = self.load, maximum(self.load.tiles, 1)
        group, tile = self.number // tiles * self.balance.members.value + self.member, tiles - 1 - self.number % tiles
        return self.balance.scheduler.task_of(load.sequence, load.batch, group, tile, part, kind)

    @property
    def gangs(self) -> tuple[Scalar, Scalar]:
        """The first and the last that have a piece of it."""
        stretch = self.balance.stretch
        return self.start // stretch, (self.start + self.load.weight - 1) // stretch

    def slot_of(self, gang: Scalar) -> Scalar:
        """The next task that is cut starts with this one's last gang or later, so its slots lie beyond."""
        return (self.gangs[0] + gang) * self.balance.members.value + self.member

    @property
    def item(self) -> Task:
        (first, last), gang, stretch = self.gangs, self.gang, self.balance.stretch
        is_cut = (self.start >= 0) & (first < last)
        low, high = (maximum(it * stretch - self.start - STEPS_TO_START, 0) for it in (gang, gang + 1))
        steps = select(is_cut, low, 0), select(is_cut & (gang < last), high, self.balance.scheduler.all_keys)
        piece = functools.partial(Piece, steps=steps, slot=select(is_cut, self.slot_of(gang), -1))
        return self.task(select(is_cut, gang - first, 0), piece)

    def following(self) -> Place:
        balance = self.balance
        wholes, dealt = balance.before(balance.entries)[0], self.position + balance.gangs
        in_line = select(self.start < 0, self.gang * balance.stretch, self.start + self.load.weight)
        return balance.at(block_index(), select(dealt < wholes, dealt, wholes + in_line))


@device_function
def _task_at(balance: Balance, position: int) -> tuple[Load, int, int]:
    wholes = balance.before(balance.entries)[0]
    is_whole = position < wholes
    wanted, entry, last, found = position if is_whole else position - wholes, 0, balance.entries - 1, 0
    while entry < last:
        middle = entry + (last - entry + 1) // 2
        before = balance.before(middle)
        start = before[0] if is_whole else before[1]
        if start <= wanted:
            entry, found = middle, start
        else:
            last = middle - 1
    load = balance.load_of(entry)
    number = wanted - found if is_whole else (wanted - found) // load.weight
    return load, number, -1 if is_whole else found + number * load.weight
