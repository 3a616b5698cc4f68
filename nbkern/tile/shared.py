"""Tiles in shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.compiler import Scalar, Value, bind, shared_memory
from nbkern.plan.block import ScratchPlan
from nbkern.plan.dtypes import stored_dtype, uint32
from nbkern.plan.tiles import CHUNK, Slab, Tile
from nbkern.tile import elements
from nbkern.tile.fragment import ATOM_COLUMNS, ATOM_ROWS, Fragment
from nbkern.tile.threads import lane_index

_memory, _stmatrix = bind("memory"), bind("stmatrix")


@dataclass(frozen=True)
class SharedTile:
    tile: Tile
    address: Scalar

    @property
    def T(self) -> SharedTile:
        tile = self.tile
        return SharedTile(
            Tile(tile.columns, tile.rows, tile.dtype, "column" if tile.major == "row" else "row"), self.address
        )

    def read(self, row: Scalar, column: Scalar, plus_row: int = 0, plus_column: int = 0) -> Value:
        """An element of 32 or 64 bits; the position is as for `address_of`."""
        address = self.address_of(row, column, plus_row, plus_column)
        return _memory.load_shared(address, type=stored_dtype(self.tile.dtype))

    def store_pair(self, row: Scalar, column: Scalar, pair: tuple[Scalar, ...]) -> None:
        _memory.store_shared_vector(self.address_of(row, column), pair, type=self.tile.dtype, count=2)

    def clear_line(self, line: Scalar) -> None:
        for panel in range(self.tile.panels):
            start = self.address + panel * self.tile.panel_bytes + line * self.tile.swizzle
            for chunk in range(0, self.tile.swizzle, CHUNK):  # in an order that spreads a warp over the banks
                address = start + (chunk ^ lane_index() * CHUNK % self.tile.swizzle)
                _memory.store_shared_vector(address, (0,) * 4, type=uint32, count=4)

    def address_of(self, row: Scalar, column: Scalar, plus_row: int = 0, plus_column: int = 0) -> Scalar:
        """An element's address, from a run-time position and a constant one that share no set bit.

        The swizzle is an exclusive or, so it can be applied to each alone, and the run-time part is computed once.
        """
        constant = self.tile.offset(plus_row, plus_column)
        within_period = constant % self.tile.alignment
        return self.address + (self.tile.offset(row, column) ^ within_period) + (constant - within_period)

    def store(self, strip: Fragment) -> None:
        """A warp fills a row-major tile of 16 rows with its own 16 rows of a fragment."""
        tile, lane = self.tile, lane_index()
        if (
            tile != Tile(ATOM_ROWS * strip.layout.strips, strip.layout.warp_columns, strip.dtype)
            or tile.rows != ATOM_ROWS
        ):
            raise TypeError(f"{tile} cannot take a {strip.dtype} fragment with {strip.layout}")
        if strip.dtype.bits == 16:
            for column in range(0, tile.columns, 2 * ATOM_COLUMNS):
                address = self.address_of(lane % ATOM_ROWS, lane // ATOM_ROWS * ATOM_COLUMNS, 0, column)
                _stmatrix.store(address, strip.columns(column, 2 * ATOM_COLUMNS).registers)
        else:
            for (row, column), pair in strip.runs():
                address = self.address_of(lane // 4, lane % 4 * 2, row, column)
                _memory.store_shared_vector(address, pair, type=strip.dtype, count=2)


@dataclass(frozen=True)
class SharedSlab:
    """It is read and written by single elements of 32 bits or more, or by aligned runs of 8 or 16 bytes."""

    slab: Slab
    address: Scalar

    def read(self, index: Scalar, count: int) -> tuple[Value, ...]:
        dtype = self.slab.dtype
        if count == 1:
            return (_memory.load_shared(self._at(index), type=dtype),)
        words = _memory.load_shared_vector(self._at(index), count=count * dtype.itemsize // 4)
        return elements.unpack(words, dtype, count)

    def store_run(self, index: Scalar, values: tuple[Scalar, ...]) -> None:
        words = elements.pack(values, self.slab.dtype)
        _memory.store_shared_vector(self._at(index), words, type=uint32, count=len(words))

    def add_atomically(self, index: Scalar, value: Scalar) -> None:
        _memory.add_to_shared(self._at(index), value, type=self.slab.dtype)

    def moved(self, index: Scalar) -> SharedSlab:
        """The part from this element on."""
        return SharedSlab(self.slab, self._at(index))

    def _at(self, index: Scalar) -> Scalar:
        return self.address + index * self.slab.dtype.itemsize


def in_shared(tile: Tile | Slab, offset: Scalar) -> Any:
    """A `SharedTile` or a `SharedSlab`, this far into the block's shared memory."""
    address = shared_memory() + offset
    return SharedSlab(tile, address) if isinstance(tile, Slab) else SharedTile(tile, address)


@dataclass(frozen=True)
class Scratch:
    plan: ScratchPlan
    offset: int

    def __getitem__(self, index: Scalar) -> Any:
        return in_shared(self.plan.tile, self.offset + index * self.plan.tile.bytes)
