"""Which query, head and channels each team of threads serves."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.deformable.plan import Sampling
from nbkern.tile import convert, int32, thread_index
from nbkern.tile.experimental import QUAD, Divisor, Parameter, Scalar, StridedArray, StridedMatrix, unravel


@dataclass(frozen=True)
class Team:
    plan: Sampling
    batch: Scalar
    head: Scalar
    query: Scalar
    exists: Scalar
    first_channel: Scalar

    @property
    def channel(self) -> Scalar:
        """The first of this thread's."""
        return self.first_channel + thread_index() % self.plan.lanes * self.plan.vec

    @property
    def channels(self) -> tuple[Scalar, ...]:
        """The first of each of this thread's vectors. Neighbouring quads take them in turn, and so meet in no bank."""
        plan, quad = self.plan, thread_index() // QUAD
        return tuple(self.channel + (quad + at) % plan.vectors * plan.lanes * plan.vec for at in range(plan.vectors))

    def zeros(self) -> tuple[Scalar, ...]:
        return (convert(0, self.plan.sum_dtype),) * self.plan.vectors * self.plan.vec

    def at_channel(self, first: Scalar) -> Team:
        return replace(self, first_channel=first)

    def matrix_of(self, array: StridedArray) -> StridedMatrix:
        """This head's, in a (batch, heads, rows, channels) array."""
        return array[self.head, self.batch, 0].with_adjacent_columns()

    def load(self, array: StridedArray) -> tuple[Scalar, ...]:
        """This thread's channels of the query's row."""
        return self.matrix_of(array).load_run(self.query, self.channel, self.plan.vec)

    def store(self, array: StridedArray, values: tuple[Scalar, ...]) -> None:
        for at, channel in enumerate(self.channels):
            self.matrix_of(array).store_run(self.query, channel, values[at * self.plan.vec :][: self.plan.vec])


@dataclass(frozen=True)
class Teams:
    """A kernel parameter. A tile is some neighbouring queries, of few heads, so that its samples share pixels."""

    plan: Sampling
    tiles: Scalar = Parameter(int32)
    shape: tuple[Divisor, ...] = (Divisor(),) * 3  # parts of the channels, tiles of queries, groups of heads
    side_by_side: Divisor = Divisor()  # heads in a tile
    queries: Scalar = Parameter(int32)
    per_tile: Scalar = Parameter(int32)  # teams

    def team(self, tile: Scalar, number: Scalar) -> Team:
        part, queries, group, batch = unravel(tile, self.shape)
        query, head = self.side_by_side.divide(queries * self.per_tile + number)
        head += group * self.side_by_side.value
        return Team(self.plan, batch, head, query, query < self.queries, part * self.plan.channels)
