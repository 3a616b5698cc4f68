"""Runs a user's function on a tile's sums, a piece at a time, and reduces those of its results that ask for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.function import ElementFunction, Evaluation
from nbkern.kernels.gemm.results.streamed import Stream
from nbkern.kernels.gemm.squares import Squares
from nbkern.kernels.reductions import State, reducer
from nbkern.kernels.subtile import Subtile
from nbkern.plan.fusion import EpiloguePlan, Reduction, staged_name
from nbkern.tile import Fragment, SharedTile, int32, lane_index, warp_index, when
from nbkern.tile.experimental import (
    DType,
    FragmentLayout,
    FullStage,
    Parameter,
    Place,
    Scalar,
    StridedAccess,
    StridedArray,
    Tiling,
    elements,
    end_basic_block,
)

_PIECE = 32  # elements of a thread; all of them at once would spill
_MOST_LOADED = 40  # registers; ptxas starts all of a basic block's loads early, even if they then spill


@dataclass(frozen=True)
class Epilogue:
    """A kernel parameter. Each warp stores its own part of each reduction, and a second kernel merges those."""

    plan: EpiloguePlan
    tiling: Tiling
    function: ElementFunction
    parts: tuple[StridedArray, ...]  # of each reduction
    rows: Scalar = Parameter(int32)
    columns: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, plan: EpiloguePlan, tiling: Tiling, dtype: DType) -> Epilogue:
        parts = (StridedArray.describe(StridedAccess(dtype)),) * len(plan.reductions)
        return cls(plan, tiling, ElementFunction.describe(plan, dtype), parts)

    def each_of(self, sums: Any) -> tuple[Any, ...]:
        """The sums that the function takes together."""
        return (sums,) if self.plan.sums == 1 else sums.halves()

    def pieces(self, sums: Any, place: Place, stage: FullStage | None = None) -> Iterator[list[Subtile]]:
        """For each piece, the results that are to be stored. A plain Subtile of `sums` allows no reduction."""
        plan, halves = self.plan, self.each_of(sums)
        wholes = [Subtile.of(half) for half in halves]
        evaluation, spans = Evaluation(self.function, place, wholes[0].origin()), _spans(halves[0])
        pairs = zip(plan.reductions, self.parts, strict=True)
        reducing = [_Reducing(self, reduction, parts, halves[0], place) for reduction, parts in pairs]
        for span in spans:
            if span[0] and self._loaded_registers(wholes[0]) > _MOST_LOADED:
                end_basic_block()
            subtiles = [whole.columns(*span) for whole in wholes]
            results = evaluation.results(subtiles, self._staged(stage, halves[0], span))
            results *= len(plan.outputs) // len(results)
            reduced = [
                result for result, kind in zip(results, plan.outputs, strict=True) if isinstance(kind, Reduction)
            ]
            for reduction, result in zip(reducing, reduced, strict=True):
                reduction.add(result)
            yield [result for result, kind in zip(results, plan.outputs, strict=True) if isinstance(kind, DType)]
        for reduction in reducing:
            reduction.finish()

    def maker(self, sums: Fragment, place: Place) -> Callable[[int, int, SharedTile], Fragment]:
        """Of a light epilogue's result, a piece of a strip at a time. It keeps no result for the next."""
        if (streamed := self.plan.streamed) is None:
            return lambda strip, first, buffer: self._of_columns(sums, place, strip, first, buffer.tile.columns, {})[0]
        stream = Stream(self.function.sources[streamed], sums.layout, place)

        def make(strip: int, first: int, buffer: SharedTile) -> Fragment:
            parts = (
                self._of_columns(sums, place, strip, first + at, it.layout.warp_columns, {streamed: it.registers})[0]
                for at, it in stream.next_piece(buffer)
            )
            return Fragment.side_by_side([it.to(buffer.tile.dtype).pinned() for it in parts])

        return make

    def forked(
        self, sums: Fragment, place: Place, stage: FullStage | None, strip: int, first: int, count: int
    ) -> list[Fragment]:
        """A piece of a strip of each result, rounded."""
        end_basic_block()  # or ptxas would start the later pieces' loads, and spill them
        known = self._staged(stage, sums, (first, count), strip)
        results = [
            it.to(self.plan.stored_dtypes[0]).pinned()
            for it in self._of_columns(sums, place, strip, first, count, known)
        ]
        return results * (len(self.plan.outputs) // len(results))

    def _of_columns(
        self, sums: Fragment, place: Place, strip: int, first: int, count: int, known: dict[int, tuple[Scalar, ...]]
    ) -> list[Fragment]:
        pitch, layout = sums.layout.strip_pitch, replace(sums.layout, strips=1, warp_columns=count)
        subtiles = [Subtile.of(it).rows(strip * pitch, pitch).columns(first, count) for it in self.each_of(sums)]
        results = Evaluation(self.function, place, subtiles[0].origin(), known).results(subtiles, known)
        return [Fragment(layout, self.function.dtype, it.values) for it in results]

    def _loaded_registers(self, whole: Subtile) -> int:
        """For the operands of a whole tile."""
        loaded = (it for it in self.plan.operands if it and it.dtype and it.by_column)
        columns = len({column for _, column in whole.offsets})
        counts = ((len(whole.values) if it.by_row else columns, it) for it in loaded)
        return sum(count // it.vec * max(it.vec * it.dtype.itemsize // 4, 1) for count, it in counts if it.dtype)

    def _staged(
        self, stage: FullStage | None, sums: Fragment, span: tuple[int, int], strip: int | None = None
    ) -> dict[int, tuple[Scalar, ...]]:
        places = (place for place, operand in enumerate(self.plan.operands) if operand and operand.is_staged)
        return {at: getattr(stage, staged_name(at)).fragment(sums.layout, *span, strip).registers for at in places}


def _spans(sums: Fragment | Subtile) -> list[tuple[int, int]]:
    """The first column and the width of each piece."""
    if isinstance(sums, Squares):
        return sums.spans()
    if isinstance(sums, Subtile):
        return [(0, len(sums.values))]
    layout = sums.layout
    width = math.gcd(layout.warp_columns, max(16, 2 * _PIECE // layout.strips // 16 * 16))
    return [(first, width) for first in range(0, layout.warp_columns, width)]


class _Reducing:
    """One reduction of one warp's part of a tile."""

    def __init__(
        self, epilogue: Epilogue, plan: Reduction, parts: StridedArray, sums: Fragment | Squares, place: Place
    ) -> None:
        self._by_row, self._parts, self._reducer = plan.by_row, parts[place.batch], reducer(plan, parts.access.dtype)
        row, column = sums.origin()
        self._row, self._column = place.row + row, place.column + column
        self._left = epilogue.columns - self._column if plan.by_row else epilogue.rows - self._row
        if isinstance(sums, Squares):
            self._slot, self._masks = sums.slot(epilogue.tiling, place, plan.by_row), sums.masks(plan.by_row)
        else:
            self._slot = _slot(sums.layout, epilogue.tiling, place, plan.by_row)
            self._masks = (1, 2) if plan.by_row else (4, 8, 16)  # the bits by which a line's lanes differ
        self._rounding = plan.rounding
        self._rows: dict[int, State] = {}

    def add(self, subtile: Subtile) -> None:
        if self._rounding:
            rounded = elements.unpack(
                elements.pack(subtile.values, self._rounding), self._rounding, len(subtile.values)
            )
            subtile = replace(subtile, values=rounded)
        lines: dict[int, list[tuple[Scalar, Scalar]]] = {}
        for (row, column), value in zip(subtile.offsets, subtile.values, strict=True):
            line, along = (row, column) if self._by_row else (column, row)
            lines.setdefault(line, []).append((value, along < self._left))
        states = {line: self._reducer.of(*zip(*pairs, strict=True)) for line, pairs in lines.items()}
        if not self._by_row:
            self._store(states, self._column)
            return
        for row, state in states.items():
            self._rows[row] = self._reducer.merged(self._rows[row], state) if row in self._rows else state

    def finish(self) -> None:
        if self._by_row:
            self._store(self._rows, self._row)

    def _store(self, states: dict[int, State], first: Scalar) -> None:
        merged = {line: self._reducer.over_lanes(state, self._masks) for line, state in states.items()}
        with when(lane_index() & sum(self._masks) == 0):
            for line, state in merged.items():
                self._reducer.store(self._parts, self._slot, first + line, state)


def _slot(layout: FragmentLayout, tiling: Tiling, place: Place, by_row: bool) -> Scalar:
    """Which of a line's parts this warp has."""
    if by_row:
        return (place.column + layout.warp_column()) // layout.warp_columns
    down = layout.bands * layout.band_warps
    return place.row // tiling.rows * down + warp_index() % down
