"""Matrices in global memory that are moved a tile at a time by TMA."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.compiler import Parameter, Scalar, bind, convert, maximum, minimum, select, when
from nbkern.plan.block import ANY_CLUSTER
from nbkern.plan.dtypes import int32, uint16, uint32, uint64
from nbkern.plan.image import TENSOR_MAP
from nbkern.plan.tiles import BATCH_AXES, SWIZZLE_ROWS, TmaAccess
from nbkern.tile.shared import SharedSlab, SharedTile
from nbkern.tile.threads import cluster_rank, elect_one, lane_index

_integer, _tma = bind("integer"), bind("tma")

Corner = tuple[Scalar, ...]


@dataclass(frozen=True)
class GlobalTiles:
    """A kernel parameter, made by `describe` and filled by `access.argument(matrices)`."""

    access: TmaAccess
    edge_map: Scalar  # its box is as many lines as the last box has inside the matrix
    map: Scalar = Parameter(TENSOR_MAP)
    extent: Scalar = Parameter(int32)  # of the unsummed axis
    batch_masks: tuple[Scalar, ...] = (Parameter(int32),) * BATCH_AXES

    @classmethod
    def describe(cls, access: TmaAccess) -> GlobalTiles:
        return cls(access, Parameter(TENSOR_MAP) if access.skips_lines else None)

    def prefetch(self) -> None:
        _tma.prefetch(self.map)
        if self.access.skips_lines:
            with when(convert(self.extent, uint32) % convert(self._box_lines, uint32) != 0):
                _tma.prefetch(self.edge_map)

    def is_loader(self) -> Scalar:
        """Whether this lane calls `load` for its warp."""
        return elect_one()

    def load(self, to: SharedTile, barrier: Scalar, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        access, (part, sharers) = self.access, self._share()
        for address, at in self._boxes(to, part, batch, row, column):
            left = self.extent - at[1 if access.skips_lines else 0]
            tensor_map = select(left < self._box_lines, self.edge_map, self.map) if access.skips_lines else self.map
            with when(access.unsummed is None or left > 0):
                self._start(address, tensor_map, at, barrier, sharers)

    def prefetch_tile(self, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        """Into L2. Of a shared tile, this block's part."""
        for _, at in self._boxes(SharedTile(self.access.tile, 0), self._share()[0], batch, row, column):
            _tma.prefetch_box(self.map, at, rank=len(at))

    def bytes_left_out(self, row: Scalar, column: Scalar) -> Scalar:
        """Of the tile at this place, whichever blocks load its parts."""
        access, tile = self.access, self.access.tile
        if access.unsummed is None:
            return 0
        along, line = tile.along_and_across(row, column)
        if access.skips_lines:
            return minimum(maximum(line + tile.lines - self.extent, 0), tile.lines) * (tile.bytes // tile.lines)
        beyond = minimum(maximum(along + tile.line_length - self.extent, 0), tile.line_length)
        return beyond // tile.panel_width * tile.panel_bytes

    def store(self, source: SharedTile, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        for address, at in self._boxes(source, 0, batch, row, column):
            _tma.store(self.map, at, address, rank=len(at))

    def _share(self) -> tuple[Scalar, Scalar]:
        """The part of a tile that this block loads, and a bit for the rank of each block that gets it."""
        return self.access.sharing.of(cluster_rank(self.access.sharing.blocks))

    @property
    def _box_lines(self) -> Scalar:
        return self.access.box_lines

    def _start(self, address: Scalar, tensor_map: Scalar, at: Corner, barrier: Scalar, sharers: Scalar) -> None:
        if self.access.sharing.blocks == 1:
            _tma.load(address, tensor_map, at, barrier, rank=len(at))
        else:
            _tma.load_multicast(address, tensor_map, at, barrier, convert(sharers, uint16), rank=len(at))

    def _panels_and_lines(self, part: Scalar) -> Iterator[tuple[Scalar, Scalar]]:
        """Where each box of that part starts."""
        access, (panels, lines) = self.access, self.access.part
        first_panel, first_line = (part * panels, 0) if access.shares_by_panels else (0, part * lines)
        for panel, line in itertools.product(range(panels), range(0, lines, access.box_lines)):
            yield first_panel + panel, first_line + line

    def _boxes(
        self, shared: SharedTile, part: Scalar, batch: tuple[Scalar, ...], row: Scalar, column: Scalar
    ) -> Iterator[tuple[Scalar, tuple[Scalar, ...]]]:
        """The shared address and the global coordinates of each box in one block's part of the tile."""
        batch = tuple(index & mask for index, mask in zip(batch, self.batch_masks, strict=True))
        return ((address, (*at, *batch)) for address, *at in self._corners(shared, part, row, column))

    def _corners(self, shared: SharedTile, part: Scalar, row: Scalar, column: Scalar) -> Iterator[tuple[Scalar, ...]]:
        """Each box's shared address, its place along the matrix's lines, and its first line."""
        tile = self.access.tile
        if shared.tile != tile:
            raise TypeError(f"the array is described for {tile}, but shared memory holds {shared.tile}")
        along, across = tile.along_and_across(row, column)
        for panel, line in self._panels_and_lines(part):
            address = shared.address + panel * tile.panel_bytes + line * tile.swizzle
            yield address, along + panel * tile.panel_width, across + line


@dataclass(frozen=True)
class MulticastTiles(GlobalTiles):
    """For a `MulticastAccess`. Its tables have a byte for each rank, and a block's part is its first line."""

    lines: Scalar = Parameter(int32)  # of a box
    first_lines: Scalar = Parameter(uint64)
    sharers: Scalar = Parameter(uint64)  # none for a tile that is the block's alone

    def _share(self) -> tuple[Scalar, Scalar]:
        rank = cluster_rank(ANY_CLUSTER)
        return _integer.byte_at(self.first_lines, rank), _integer.byte_at(self.sharers, rank)

    @property
    def _box_lines(self) -> Scalar:
        return self.lines

    def _start(self, address: Scalar, tensor_map: Scalar, at: Corner, barrier: Scalar, sharers: Scalar) -> None:
        with when(sharers == 0):
            _tma.load(address, tensor_map, at, barrier, rank=len(at))
        with when(sharers != 0):
            _tma.load_multicast(address, tensor_map, at, barrier, convert(sharers, uint16), rank=len(at))

    def _panels_and_lines(self, part: Scalar) -> Iterator[tuple[Scalar, Scalar]]:
        return ((panel, part) for panel in range(self.access.tile.panels))


@dataclass(frozen=True)
class PackedTiles(GlobalTiles):
    """Tiles whose lines run over two axes: the map's box spans some lines and some of the innermost batch axis.

    `extent` is here the bytes by which that box falls short of the tile.
    """

    def bytes_left_out(self, row: Scalar, column: Scalar) -> Scalar:
        return self.extent


@dataclass(frozen=True)
class ScatteredTiles(GlobalTiles):
    """Tiles whose boxes lie anywhere. Some lanes of a warp load one each, from a position of their own.

    `extent` is here the lines of a box: a power of two, from eight up.
    """

    @property
    def first_line(self) -> Scalar:
        """Of this lane's box, in the tile."""
        return lane_index() * SWIZZLE_ROWS

    def is_loader(self) -> Scalar:
        return (self.first_line < self.access.tile.lines) & (self.first_line & self.extent - 1 == 0)

    def _corners(self, shared: SharedTile, part: Scalar, row: Scalar, column: Scalar) -> Iterator[tuple[Scalar, ...]]:
        corners = super()._corners(shared, part, row, column)
        return ((address + self.first_line * shared.tile.swizzle, *at) for address, *at in corners)


@dataclass(frozen=True)
class GlobalBoxes:
    """A kernel parameter: an array of any shape, filled by `boxes_argument`. Its boxes land in slabs, unswizzled."""

    map: Scalar = Parameter(TENSOR_MAP)
    bytes: Scalar = Parameter(int32)  # of a box

    def load(self, to: SharedSlab, barrier: Scalar, corner: tuple[Scalar, ...]) -> None:
        _tma.load(to.address, self.map, corner, barrier, rank=len(corner))
