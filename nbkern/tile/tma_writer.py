"""Writes fragments to global memory: rounded, staged in shared memory, and stored by TMA, which clips at the edges.

Each warp stages and stores its own rows, a piece at a time, so warps never wait for each other. Where results lie by
columns, those rows are only 32 bytes, so a warpgroup may fill a piece together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Cell, Scalar, bind, minimum, when
from nbkern.plan.tiles import BATCH_AXES
from nbkern.tile.fragment import ATOM_ROWS, Fragment, FragmentLayout
from nbkern.tile.schedule import Place
from nbkern.tile.shared import Scratch, SharedTile
from nbkern.tile.threads import elect_one, sync_warp, sync_warpgroup, warp_index
from nbkern.tile.tma import GlobalTiles
from nbkern.tile.writer import Written

_fence, _tma = bind("fence"), bind("tma")

Maker = Callable[[int, int, SharedTile], Fragment]  # gives a strip's piece from a column on, and may use its buffer


@dataclass(frozen=True)
class TmaWriter:
    """For the first `warps` warps of a block, which share `staging` equally."""

    layout: FragmentLayout
    staging: Scratch
    warps: int
    defers: bool  # there are registers enough to hold a rounded tile beside the next one's sums

    def write(self, sums: Fragment, target: GlobalTiles, place: Place) -> None:
        self.write_made(_parts_of(sums), target, place)

    def write_made(self, make: Maker, target: GlobalTiles, place: Place) -> None:
        """Each piece is made only when its turn comes, while the one before it leaves."""
        target = self._located(target, place)
        for index in range(self._pieces):
            self._write_piece(index, make, target, place)

    def write_together(
        self, make: Callable[[int, int, int], Sequence[Fragment]], targets: Sequence[GlobalTiles], place: Place
    ) -> None:
        """`make(strip, first column, columns)` gives each target's piece, while the pieces before them leave."""
        width, targets = self.staging.plan.tile.columns, [self._located(it, place) for it in targets]
        for index in range(self._pieces):
            strip, column = divmod(index * width, self.layout.warp_columns)
            for target, piece in zip(targets, make(strip, column, width), strict=True):
                self._write_piece(index, _giving(piece), target, place)

    def hold(self, sums: Fragment, target: GlobalTiles, place: Place) -> HeldTile | Written:
        """Take a tile, to write while the tensor cores work on the next; or write it now, if registers are short."""
        if not self.defers:
            self.write(sums, target, place)
            return Written()
        rounded = sums.to(self.staging.plan.tile.dtype)
        return HeldTile(self, self._located(target, place), rounded, Place(place.batch, place.row, place.column), 0)

    def hold_nothing(self, target: GlobalTiles) -> HeldTile | Written:
        if not self.defers:
            return Written()
        nowhere = Place((0,) * BATCH_AXES, 0, 0)
        rounded = Fragment.undefined(self.layout, self.staging.plan.tile.dtype)
        return HeldTile(self, self._located(target, replace(nowhere, end=0)), rounded, nowhere, self._pieces)

    def close(self) -> None:
        """Each warp's last call: shared memory must outlive the stores that read it."""
        _tma.wait_for_store_reads(pending=0)

    def _located(self, target: Any, place: Place) -> Any:
        """What `_send` needs of the target, for all of a tile's pieces."""
        return target

    @property
    def _pieces(self) -> int:
        return self.layout.strips * self.layout.warp_columns // self.staging.plan.tile.columns

    @property
    def _sharers(self) -> int:
        """The warps that fill a piece: one, or a warpgroup."""
        return self.staging.plan.tile.rows // ATOM_ROWS

    def _write_piece(self, index: int, make: Maker, target: GlobalTiles, place: Place) -> None:
        piece, buffers = self.staging.plan.tile, self.staging.plan.count * self._sharers // self.warps
        strip, column = divmod(index * piece.columns, self.layout.warp_columns)
        written = Cell(f"pieces written through {self.staging.plan.name}")
        buffer = self.staging[warp_index() // self._sharers * buffers + written.read() % buffers]
        written.write(written.read() + 1)
        self._wait_for_buffer(buffers)
        rounded = make(strip, column, buffer).to(piece.dtype)
        if self._sharers > 1:
            buffer.store_by_columns(rounded, warp_index() % self._sharers * ATOM_ROWS)
        else:
            buffer.store(rounded)
        self._send(buffer, target, place, strip, place.column + column)

    def _wait_for_buffer(self, buffers: int) -> None:
        _tma.wait_for_store_reads(pending=buffers - 1)
        self._meet()

    def _meet(self) -> None:
        (sync_warpgroup if self._sharers > 1 else sync_warp)()

    def _send(self, buffer: SharedTile, target: GlobalTiles, place: Place, strip: int, column: Scalar) -> None:
        row = place.row + self.layout.warp_row() + strip * self.layout.strip_pitch
        _fence.shared_to_async()
        self._meet()
        with when(elect_one() & (warp_index() % self._sharers == 0) if self._sharers > 1 else elect_one()):
            target.store(buffer, place.batch, row, column)


def _parts_of(whole: Fragment) -> Maker:
    return lambda strip, first, buffer: whole.strip(strip).columns(first, buffer.tile.columns)


def _giving(piece: Fragment) -> Maker:
    return lambda *_: piece


@dataclass(frozen=True)
class HeldTile:
    """A rounded tile of which the first `_written` pieces have left."""

    _writer: TmaWriter
    _target: GlobalTiles
    _rounded: Fragment
    _place: Place
    _written: Scalar

    def write_piece(self) -> HeldTile:
        """Write one more piece, if any is left."""
        return self._write_up_to(minimum(self._written + 1, self._writer._pieces))

    def write_rest(self) -> HeldTile | Written:
        self._write_up_to(self._writer._pieces)
        rounded = Fragment.undefined(self._rounded.layout, self._rounded.dtype)  # frees its registers
        return replace(self, _rounded=rounded, _written=self._writer._pieces)

    def _write_up_to(self, end: Scalar) -> HeldTile:
        with when(self._written < self._writer._pieces):
            for index in range(self._writer._pieces):
                with when((self._written <= index) & (index < end)):
                    self._writer._write_piece(index, _parts_of(self._rounded), self._target, self._place)
        return replace(self, _written=end)
