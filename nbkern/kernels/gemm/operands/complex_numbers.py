"""Complex matrices that the tensor cores read as real ones. Each lane picks its parts from shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.gemm.double_plan import ComplexLoad
from nbkern.kernels.gemm.operands.dense import DenseLoader
from nbkern.kernels.gemm.plan import Gemm, Side
from nbkern.tile import SharedTile, convert, float64, uint64
from nbkern.tile.experimental import DoubleMma, GlobalTiles, JoinedSource, Scalar, Value, reinterpret


@dataclass(frozen=True)
class ComplexTiles(JoinedSource):
    """A kernel parameter."""

    pairs: GlobalTiles
    plan: ComplexLoad

    @property
    def parts(self) -> tuple[GlobalTiles]:
        return (self.pairs,)

    def load_into(self, empty: Any, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        empty.load(self.pairs, batch, *self.plan.stored(row, column))

    def prefetch_tile(self, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        self.pairs.prefetch_tile(batch, *self.plan.stored(row, column))


@dataclass(frozen=True)
class ComplexMma(DoubleMma):
    plan: Gemm

    def read(self, side: Side, shared: SharedTile, *position: Scalar) -> Value:
        load, (row, column, plus_row, plus_column) = _complex_load(self.plan, side), position
        part = shared.read(*_place_of_part(load, row, column), *_place_of_part(load, plus_row, plus_column))
        if load.spans != (2, 2):
            return part
        # With terms down and lines across, a number is [[re, im], [-im, re]].
        term, line = (column ^ plus_column % 2, row) if side == "a" else (row ^ plus_row % 2, column)
        return reinterpret(reinterpret(part, uint64) ^ convert(term & ~line & 1, uint64) << 63, float64)


def _place_of_part(load: ComplexLoad, row: Scalar, column: Scalar) -> tuple[Scalar, Scalar]:
    is_imaginary, (row, column) = row % load.spans[0] ^ column % load.spans[1], load.stored(row, column)
    return (row, column + is_imaginary) if load.major == "row" else (row + is_imaginary, column)


def _complex_load(plan: Gemm, side: Side) -> ComplexLoad:
    load = plan.load(side)
    assert isinstance(load, ComplexLoad)
    return load


class ComplexLoader(DenseLoader):
    def tiles(self, plan: Gemm, side: Side) -> ComplexTiles:
        return ComplexTiles(super().tiles(plan, side), _complex_load(plan, side))

    def hopper_mma(self, plan: Any) -> ComplexMma:
        return ComplexMma(**vars(super().hopper_mma(plan)), plan=plan)
