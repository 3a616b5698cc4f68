"""An RMSNorm of the vectors, which each block makes for itself while its first weights are on their way."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern import fast
from nbkern.kernels.gemm.gemv.plan import Gemv
from nbkern.tile import convert, device_function, float32, select, sync_block, thread_index, uint32, when
from nbkern.tile.experimental import (
    CHUNK,
    BlockReducer,
    Parameter,
    PlannedBlock,
    Scalar,
    SharedSlab,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    elements,
)

_TERMS, _WORDS = 8, 4  # of a chunk


@dataclass(frozen=True)
class HeldRows:
    """In shared memory, and read as a `StridedMatrix` is. The first chunk is zeros, for what lies beyond an edge."""

    slab: SharedSlab
    pitch: Scalar  # in words, as `start` is
    start: Scalar
    rows: Scalar
    columns: Scalar

    def with_adjacent_columns(self) -> HeldRows:
        return self

    def moved(self, row: Scalar, column: Scalar) -> HeldRows:
        return replace(self, start=self.place(row, column), rows=self.rows - row, columns=self.columns - column)

    def place(self, row: Scalar, column: Scalar) -> Scalar:
        return self.start + row * self.pitch + column // 2

    def load_words(self, row: Scalar, column: Scalar, count: int) -> tuple[Scalar, ...]:
        return self.slab.read(
            select((row < self.rows) & (column < self.columns), self.place(row, column), 0), count // 2
        )


@dataclass(frozen=True)
class Norm:
    """A kernel parameter."""

    plan: Gemv
    weight: StridedArray
    eps: Scalar = Parameter(float32)
    inverse_width: Scalar = Parameter(float32)

    @classmethod
    def describe(cls, plan: Gemv) -> Norm | None:
        return cls(plan, StridedArray.describe(StridedAccess(plan.norm))) if plan.norm else None

    def prefetch(self) -> None:
        for column in self._columns:
            self.weight[0, 0, 0].prefetch(0, column)

    def make_row(self, x: StridedMatrix, row: Scalar, held: HeldRows) -> None:
        block, weight = PlannedBlock(self.plan.block), self.weight[0, 0, 0]
        chunks = [[it.load_run(at, column, _TERMS) for it, at in ((x, row), (weight, 0))] for column in self._columns]
        squares = sum(sum(it * it for it in values) for values, _ in chunks)
        total = BlockReducer(block.scratch("reducer").offset, self.plan.warps).sum(squares)
        scale = fast.rsqrt(total * self.inverse_width + self.eps)
        for column, pair in zip(self._columns, chunks, strict=True):
            results = tuple(value * scale * convert(gain, float32) for value, gain in zip(*pair, strict=True))
            with when(column < x.columns):
                held.slab.store_run(held.place(row, column), elements.pack(results, self.plan.dtype))

    def room_for(self, x: StridedMatrix) -> HeldRows:
        slab = PlannedBlock(self.plan.block).scratch("normalized")[0]
        with when(thread_index() == 0):
            slab.store_run(0, (convert(0, uint32),) * _WORDS)
        return HeldRows(
            slab, x.columns // 2 + _WORDS, convert(CHUNK // uint32.itemsize, x.columns.dtype), x.rows, x.columns
        )

    @property
    def _columns(self) -> list[Scalar]:
        return [
            first + thread_index() * _TERMS for first in range(0, Gemv.NORMALIZED, self.plan.block.threads * _TERMS)
        ]


def prefetch_norm(norm: Norm | None) -> None:
    if norm:
        norm.prefetch()


def normalized(norm: Norm | None, x: StridedMatrix) -> StridedMatrix | HeldRows:
    """All threads call it."""
    return _normalized(norm, x) if norm else x


@device_function
def _normalized(norm: Norm, x: StridedMatrix) -> HeldRows:
    held = norm.room_for(x)
    for row in range(x.rows):
        norm.make_row(x, row, held)
    sync_block()
    return held
