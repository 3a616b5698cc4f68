"""Block scales that come with Hopper's stages.

For each warpgroup, an idle warp of the producer loads them, checks their range and stores them beside the stage. A
consumer's thread is left with a few reads of shared memory, since all else that it does keeps the tensor cores waiting.

Since warps bring the scales, and not TMA, they may lie in any layout. Gathered and sparse operands keep the shuffles of
`block_scales`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.kernels.gemm.mma.block_scales import BlockScales, Factors, HeldScales
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.tile import convert, device_function, float32, lane_index, warp_index, when
from nbkern.tile.experimental import (
    ATOM_ROWS,
    QUAD,
    WARP,
    WARPGROUP,
    EmptyStage,
    FragmentLayout,
    FullStage,
    PlannedBlock,
    Scalar,
    SharedSlab,
    Task,
    any_lane,
    pinned,
)

_VEC = 4
_QUADS = WARP // QUAD
_PREFETCHED = 32  # steps
_LEAD = 18  # steps by which a prefetch is early: more than a ring has, and between two loads
_ROWS_AT_ONCE = 2 * ATOM_ROWS  # whose scales a warp stores with one vector for each quad


@dataclass(frozen=True)
class StepScales:
    """A thread's."""

    by_row: Factors
    by_column: Factors
    flag: Scalar  # 1 if their products stay in range in the whole warpgroup, and otherwise 0

    @property
    def are_moderate(self) -> Scalar:
        """The vote tells ptxas that the warp branches as one."""
        return any_lane(self.flag != 0)

    def ones(self) -> StepScales:
        one = convert(1, float32)
        return replace(self, by_row=(one,) * len(self.by_row), by_column=(one,) * len(self.by_column))

    def of_part(self, index: int, parts: int) -> StepScales:
        share = len(self.by_column) // parts
        return replace(self, by_column=self.by_column[index * share :][:share])


@dataclass(frozen=True)
class _AlignedScales(BlockScales):
    """The 64 rows of an instruction lie in one block, so one load serves them."""

    def _lines(self, task: Task) -> tuple[list[Scalar], list[Scalar]]:
        rows, columns = super()._lines(task)
        return rows[:: 2 * WARPGROUP], columns


@dataclass(frozen=True)
class StagedScales:
    """A kernel parameter, with the arrays of a `BlockScales`. There may be none."""

    plan: HopperGemm
    layout: FragmentLayout  # of the sums
    of_rows: Any
    of_columns: Any

    @property
    def source(self) -> BlockScales:
        """As a scale warp loads them: all the strips of a warpgroup."""
        assert self.plan.promotion is not None
        layout = replace(self.layout, strips=WARPGROUP * self.layout.strips, band_warps=1)
        is_aligned = self.plan.promotion.row_span > 1 and self.plan.batching.is_static
        return (_AlignedScales if is_aligned else BlockScales)(
            self.plan.promotion, layout, self.plan.parts, self.of_rows, self.of_columns
        )

    @property
    def is_mine(self) -> Scalar:
        """To bring."""
        place = warp_index() - self.plan.block.first_warp("producer")
        return (place > 0) & (place <= self.plan.scale_warps)

    def bring(self, held: HeldScales, step: Scalar) -> None:
        """The lanes that hold this step's scales store them."""
        empty, lane = PlannedBlock(self.plan.block).pipeline("operands").acquire(), lane_index()
        (by_row, by_column), (count, runs, length) = held.present, self.plan.staged_scales
        by_row = tuple(scale for scale in by_row for _ in range(count // _QUADS // len(by_row)))
        rows, run = self._places(empty, warp_index() % self.plan.warpgroups)
        with when(lane % QUAD == step % QUAD):
            for at in range(0, len(by_row), _VEC):
                rows.store_run(at // _VEC * _ROWS_AT_ONCE, by_row[at : at + _VEC])
        values = by_column + (convert(held.are_moderate, float32),) * (length - len(by_column))
        with when((lane // QUAD == step % QUAD) & (lane % QUAD < runs)):
            for at in range(0, length, _VEC):
                run.store_run(at, values[at : at + _VEC])
        empty.publish()

    def of(self, stage: FullStage) -> StepScales:
        if not self.plan.scale_warps:
            return self.ones()
        rows, run = self._places(stage, warp_index() // WARPGROUP % self.plan.warpgroups)
        warp, count = warp_index() % WARPGROUP, self.plan.column_scales
        first = warp // 2 * _ROWS_AT_ONCE + warp % 2 * 2
        strips = range(self.layout.strips if self.of_rows else 0)
        by_row = sum((rows.read(first + strip * self.layout.strip_pitch, 2) for strip in strips), ())
        values = sum((run.read(at, _VEC) for at in range(0, count + 1, _VEC)), ())
        return StepScales(by_row, values[:count], values[count])

    def ones(self) -> StepScales:
        one, rows = convert(1, float32), 2 * self.layout.strips * bool(self.of_rows)
        return StepScales((one,) * rows, (one,) * self.plan.column_scales, one)

    def _places(self, stage: EmptyStage | FullStage, warpgroup: Scalar) -> tuple[SharedSlab, SharedSlab]:
        """Where this lane's scales start: of rows, and of columns."""
        (rows, runs, length), lane = self.plan.staged_scales, lane_index()
        own = stage.beside(PlannedBlock(self.plan.block).scratch("scales")).moved(warpgroup * (rows + runs * length))
        return own.moved(lane // QUAD * _VEC), own.moved(rows + lane % runs * length)


def bring_scales(scales: Any, schedule: Any) -> None:
    """All of the producer's warps call it."""
    if isinstance(scales, StagedScales) and scales.plan.scale_warps:
        _bring(scales, schedule)


def _anew(task: Task) -> Task:
    """So that the scales' addresses are computed at each load: a producer has no registers to keep them in."""
    row, column = pinned((task.row, task.column))
    return replace(task, row=row, column=column)


@device_function
def _bring(scales: StagedScales, schedule: Any) -> None:
    if scales.is_mine:
        for task in schedule:
            held = scales.source.start(task)
            for step in range(task.steps):
                held = held.for_step(scales.source, _anew(task), step)
                scales.bring(held, step)
                if (step + _LEAD) % _PREFETCHED == 0 and step + _LEAD < task.steps:
                    scales.source.prefetch(_anew(task), step + _LEAD)
