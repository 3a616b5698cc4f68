"""Which tiles of the result a block takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbkern.compiler import Parameter, Scalar, select
from nbkern.plan.dtypes import int32
from nbkern.plan.schedule import Tiling
from nbkern.plan.tiles import BATCH_AXES
from nbkern.tile.divisor import Divisor, unravel
from nbkern.tile.threads import block_count, block_index, cluster_rank


@dataclass(frozen=True)
class Place:
    """Where a tile of the result starts. In a cluster at the edge, it may lie wholly outside."""

    batch: tuple[Scalar, ...]
    row: Scalar
    column: Scalar


@dataclass(frozen=True)
class Schedule:
    """A kernel parameter to loop over, filled by `tiling.argument(...)`.

    Blocks are persistent: each cluster takes every so many patches. Patches are numbered down the columns of a band of
    rows, and bands run left and right in turn, so that those in flight share their operands in L2.
    """

    tiling: Tiling
    count: Scalar = Parameter(int32)
    across: Scalar = Parameter(int32)
    whole_bands: Scalar = Parameter(int32)
    per_matrix: Divisor = Divisor()
    per_band: Divisor = Divisor()
    height: Divisor = Divisor()
    last_height: Divisor = Divisor()
    batch_lengths: tuple[Divisor, ...] = (Divisor(),) * (BATCH_AXES - 1)

    def __iter__(self) -> Iterator[Place]:
        raise TypeError("only a kernel's own `for` can loop over a schedule")

    def cursor(self) -> _Cursor:
        return _Cursor(self, block_index() // self.tiling.cluster)

    def place(self, patch: Scalar) -> Place:
        tiling = self.tiling
        matrix, patch = self.per_matrix.divide(patch)
        band, patch = self.per_band.divide(patch)
        choices = zip(self.height.divide(patch), self.last_height.divide(patch), strict=True)
        across, down = (select(band < self.whole_bands, *pair) for pair in choices)
        across = select(band % 2 == 0, across, self.across - 1 - across)
        rank = cluster_rank(tiling.cluster)
        row = (band * self.height.value + down) * tiling.cluster_rows + rank % tiling.cluster_rows
        column = across * tiling.cluster_columns + rank // tiling.cluster_rows
        return Place(unravel(matrix, self.batch_lengths), row * tiling.rows, column * tiling.columns)


@dataclass(frozen=True)
class _Cursor:
    schedule: Schedule
    patch: Scalar

    @property
    def more(self) -> Scalar:
        return self.patch < self.schedule.count

    @property
    def item(self) -> Place:
        return self.schedule.place(self.patch)

    def following(self) -> _Cursor:
        return replace(self, patch=self.patch + block_count() // self.schedule.tiling.cluster)
