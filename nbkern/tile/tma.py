"""Matrices in global memory that are moved a tile at a time by TMA."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.compiler import Parameter, Scalar, bind, convert
from nbkern.plan.dtypes import int32, uint16
from nbkern.plan.image import TENSOR_MAP
from nbkern.plan.tiles import BATCH_AXES, TmaAccess
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import cluster_rank

_tma = bind("tma")


@dataclass(frozen=True)
class GlobalTiles:
    """A kernel parameter, filled by `access.argument(matrices)`."""

    access: TmaAccess
    map: Scalar = Parameter(TENSOR_MAP)
    batch_masks: tuple[Scalar, ...] = (Parameter(int32),) * BATCH_AXES

    def prefetch(self) -> None:
        _tma.prefetch(self.map)

    def load(self, to: SharedTile, barrier: Scalar, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        sharing = self.access.sharing
        rank = cluster_rank(sharing.blocks)
        part = rank // sharing.stride % sharing.blocks
        for address, at in self._boxes(to, part, batch, row, column):
            if sharing.blocks == 1:
                _tma.load(address, self.map, at, barrier, rank=len(at))
            else:
                sharers = sum(1 << i * sharing.stride for i in range(sharing.blocks)) << rank - part * sharing.stride
                _tma.load_multicast(address, self.map, at, barrier, convert(sharers, uint16), rank=len(at))

    def store(self, source: SharedTile, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        for address, at in self._boxes(source, 0, batch, row, column):
            _tma.store(self.map, at, address, rank=len(at))

    def _boxes(
        self, shared: SharedTile, part: Scalar, batch: tuple[Scalar, ...], row: Scalar, column: Scalar
    ) -> Iterator[tuple[Scalar, tuple[Scalar, ...]]]:
        """The shared address and the global coordinates of each box in one block's part of the tile."""
        access, tile = self.access, self.access.tile
        if shared.tile != tile:
            raise TypeError(f"the array is described for {tile}, but shared memory holds {shared.tile}")
        along, across = tile.along_and_across(row, column)
        batch = tuple(index & mask for index, mask in zip(batch, self.batch_masks, strict=True))
        panels, lines = access.part
        first_panel, first_line = (part * panels, 0) if access.shares_by_panels else (0, part * lines)
        for panel in (first_panel + i for i in range(panels)):
            for line in (first_line + i for i in range(0, lines, access.box_lines)):
                address = shared.address + panel * tile.panel_bytes + line * tile.swizzle
                yield address, (along + panel * tile.panel_width, across + line, *batch)
