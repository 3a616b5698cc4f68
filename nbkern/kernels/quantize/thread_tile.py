"""The elements that a thread holds between measuring and rounding them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from nbkern.kernels.quantize.arithmetic import divider, for_storing, largest_magnitude, largest_pair
from nbkern.kernels.quantize.cells import Place
from nbkern.kernels.quantize.plan import RaggedQuantize
from nbkern.kernels.quantize.scales import Claims, claim_of
from nbkern.tile import when
from nbkern.tile.experimental import StridedArray, StridedMatrix, Value, elements

Registers = tuple[Value, ...]


def load_thread_tile(place: Place, x: StridedArray) -> ThreadTile:
    """Zeros stand for what lies outside the block. Nothing waits for a load until all are under way."""
    plan, across, matrix = place.plan, place.plan.across, x[place.batch]
    mine = place.elements(matrix.with_adjacent_columns() if across.vec > 1 else matrix)

    def load(row: int, column: int) -> Registers:
        if plan.in_pairs:
            return mine.load_words(row, column, across.vec)
        return mine.load_run(row, column, across.vec) if across.vec > 1 else (mine.load(row, column),)

    starts = range(0, across.cell, across.pitch)
    kind = RaggedTile if isinstance(plan, RaggedQuantize) else ThreadTile
    return kind(place, tuple(sum((load(row, start) for start in starts), ()) for row in range(plan.down.vec)))


@dataclass(frozen=True)
class ThreadTile:
    place: Place
    rows: tuple[Registers, ...]

    def claims(self) -> Claims:
        plan = self.place.plan
        magnitudes: list[Value] = []
        for rows in [(row,) for row in self.rows] if plan.down.is_thin else [self.rows]:
            if plan.across.is_thin:
                for column in zip(*rows, strict=True):
                    magnitudes += self._magnitudes(column)
            else:
                magnitudes.append(largest_magnitude(self._magnitudes(tuple(itertools.chain(*rows)))))
        return Claims(plan, tuple(claim_of(magnitude, plan.target) for magnitude in magnitudes))

    def store_rounded(self, values: StridedArray, scales: Registers) -> None:
        plan, down, across = self.place.plan, self.place.plan.down, self.place.plan.across
        dividers = [divider(scale, plan.source.dtype) for scale in scales]

        def rounded(row: int, column: int) -> Value:
            divide = dividers[row % down.scales * across.scales + column % across.scales]
            register = self.rows[row][column // 2 if plan.in_pairs else column]
            return for_storing(divide(self._numbers(register)[column % 2 * plan.in_pairs]), plan.target)

        mine = self.place.elements(self._with_known_stride(values[self.place.batch]))
        for index in range(across.vectors):
            start, columns = index * across.pitch, range(index * across.vec, (index + 1) * across.vec)
            if plan.transposes:
                for at, column in enumerate(columns, start):
                    self._store_column(mine, at, tuple(rounded(row, column) for row in range(down.vec)))
            else:
                for row in range(down.vec):
                    mine.store_run(row, start, tuple(rounded(row, column) for column in columns))

    def _store_column(self, mine: StridedMatrix, column: int, values: Registers) -> None:
        mine.T.store_run(column, 0, values)

    def _with_known_stride(self, matrix: StridedMatrix) -> StridedMatrix:
        if self.place.plan.transposes:
            return matrix.T.with_adjacent_columns().T
        return matrix.with_adjacent_columns() if self.place.plan.across.vec > 1 else matrix

    def _numbers(self, register: Value) -> Registers:
        plan = self.place.plan
        return elements.unpack((register,), plan.source.dtype, 2) if plan.in_pairs else (register,)

    def _magnitudes(self, registers: Registers) -> Registers:
        """The largest, or in pairs that of each half."""
        plan = self.place.plan
        if plan.in_pairs:
            return self._numbers(largest_pair(registers, plan.source.dtype))
        return (largest_magnitude(registers),)


@dataclass(frozen=True)
class RaggedTile(ThreadTile):
    def _store_column(self, mine: StridedMatrix, column: int, values: Registers) -> None:
        replace(mine, rows=mine.rows - len(values) + 1).T.store_run(column, 0, values)
        with when(mine.rows < len(values)):
            for row, value in enumerate(values[:-1]):
                mine.store(row, column, value)
