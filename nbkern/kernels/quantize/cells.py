"""Which elements and which scales are a thread's."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.quantize.plan import Quantize, Side
from nbkern.tile import convert, int32, minimum, thread_index, when
from nbkern.tile.experimental import (
    Divisor,
    Parameter,
    Scalar,
    StridedArray,
    StridedMatrix,
    Value,
    cluster_rank,
    unravel,
)


@dataclass(frozen=True)
class Span:
    """A thread's place along the rows or the columns."""

    start: Scalar
    room: Scalar  # from there to the end of its block
    scale: Scalar  # the index of its first
    part: Scalar  # of the block


@dataclass(frozen=True)
class Cut:
    """A kernel parameter: how an axis is cut into blocks, and those into cells. Thin blocks count in vectors."""

    block: Scalar = Parameter(int32)
    parts: Divisor = Divisor()

    def span(self, side: Side, tile: Scalar, is_whole: bool) -> Span:
        cell = tile * side.teams + from_thread_index(side.team_bits)
        block, part = (cell, convert(0, int32)) if is_whole else self.parts.divide(cell)
        member = from_thread_index(side.member_bits) + (cluster_rank(side.blocks) << len(side.member_bits))
        offset = part * side.cell + member * side.vec
        return Span(block * self.block + offset, self.block - offset, block * side.scales, part)


def from_thread_index(bits: tuple[int, ...]) -> Scalar:
    """The number that these bits of it make. Neighbouring ones move together."""
    masks: dict[int, int] = {}
    for place, bit in enumerate(bits):
        masks[bit - place] = masks.get(bit - place, 0) | 1 << place
    return sum(thread_index() >> shift & mask for shift, mask in masks.items())


@dataclass(frozen=True)
class Cells:
    """A kernel parameter. A tile is the cells of one block of threads."""

    plan: Quantize
    tiles: tuple[Divisor, ...]
    rows: Cut = Cut()
    columns: Cut = Cut()

    @classmethod
    def describe(cls, plan: Quantize) -> Cells:
        return cls(plan, (Divisor(),) * (plan.source.batch_axes + 1))

    def place(self, tile: Scalar) -> Place:
        plan, (across, down, *batch) = self.plan, unravel(tile, self.tiles)
        is_whole = plan.stage in ("whole", "strip")
        spans = self.rows.span(plan.down, down, is_whole), self.columns.span(plan.across, across, is_whole)
        return Place(plan, tuple(batch), *spans)


@dataclass(frozen=True)
class Place:
    plan: Quantize
    batch: tuple[Scalar, ...]
    row: Span
    column: Span

    @property
    def leads_team(self) -> Value:
        return thread_index() & sum(1 << bit for bit in self.plan.member_bits) == 0

    def elements(self, matrix: StridedMatrix) -> StridedMatrix:
        """From this thread's first on, as far as its block goes."""
        rest = matrix.moved(self.row.start, self.column.start)
        return replace(rest, rows=minimum(rest.rows, self.row.room), columns=minimum(rest.columns, self.column.room))

    def per_scale(self, array: StridedArray) -> list[tuple[StridedMatrix, int, int]]:
        """Where each of this thread's scales lies in an array that has an element for each block."""
        matrix = array[self.batch].moved(self.row.scale, self.column.scale)
        return [(matrix, i, j) for i in range(self.plan.down.scales) for j in range(self.plan.across.scales)]

    def store_scales(self, array: StridedArray, scales: tuple[Value, ...]) -> None:
        is_first = self.leads_team
        if self.plan.stage == "strip":
            is_first &= cluster_rank(self.plan.cluster) == 0
        elif self.plan.stage != "whole":
            is_first &= (self.row.part == 0) & (self.column.part == 0)
            for index, stride in zip(self.batch, array.batch_strides, strict=True):
                is_first &= (index == 0) | (stride != 0)  # one scale may serve many batches
        with when(is_first):
            for (matrix, row, column), scale in zip(self.per_scale(array), scales, strict=True):
                matrix.store(row, column, scale)
