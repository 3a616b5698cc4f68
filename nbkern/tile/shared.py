"""Tiles in shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Cell, Scalar, Value, bind, convert, shared_memory, when
from nbkern.plan.block import ScratchPlan
from nbkern.plan.dtypes import DType, float32, int32, stored_dtype, uint16, uint32
from nbkern.plan.tiles import CHUNK, Major, Slab, Tile, TrimmedTile
from nbkern.tile import elements
from nbkern.tile.fragment import ATOM_COLUMNS, ATOM_ROWS, Fragment, FragmentLayout
from nbkern.tile.threads import lane_index

_cluster, _ldmatrix, _memory, _stmatrix = bind("cluster"), bind("ldmatrix"), bind("memory"), bind("stmatrix")
_fence = bind("fence")
_has_loaded = Cell("has loaded an element of a shared tile")


def finish_element_loads() -> None:
    """Before a product releases a stage, which the kernel may have indexed too. If it never does, this is no code."""
    with when(_has_loaded.read() != 0):
        _fence.shared_to_async()


@dataclass(frozen=True)
class SharedTile:
    """A tile of a pipeline's stage, as in `stage.a`, which an MMA takes as an operand.

    `stage.a.T` is its transpose, and `stage.a[row, column]` an element. The indices are not checked.
    """

    tile: Tile
    address: Scalar

    @property
    def T(self) -> SharedTile:
        tile = self.tile
        major: Major = "column" if tile.major == "row" else "row"
        return SharedTile(replace(tile, rows=tile.columns, columns=tile.rows, major=major), self.address)

    def __getitem__(self, index: tuple[Scalar, Scalar]) -> Value:
        """The element at (row, column), which must be inside the tile. Narrower floats arrive as float32."""
        _has_loaded.write(1)
        return self.element(*self._position(index))

    def element(self, *position: Scalar) -> Value:
        """The position is as for `address_of`."""
        if (dtype := stored_dtype(self.tile.dtype)).bits >= 32:
            return self.read(*position)
        address = self.address_of(*position)
        word = _memory.load_shared(address & -4, type=uint32)
        return elements.unpack((word >> convert(address & 3, uint32) * 8,), dtype, 1)[0]

    @staticmethod
    def _position(index: Any) -> tuple[Scalar, Scalar]:
        if not (isinstance(index, tuple) and len(index) == 2):
            raise TypeError("a shared tile takes two indices: tile[row, column]")
        return convert(index[0], int32), convert(index[1], int32)

    def read(self, row: Scalar, column: Scalar, plus_row: int = 0, plus_column: int = 0) -> Value:
        """An element of 32 or 64 bits, or an integer of 16; the position is as for `address_of`."""
        address = self.address_of(row, column, plus_row, plus_column)
        return _memory.load_shared(address, type=stored_dtype(self.tile.dtype))

    def neighbours(self, *position: Scalar) -> tuple[Value, ...]:
        """Two elements of 32 or 64 bits in a line, by one load. The position is as for `address_of`."""
        return _memory.load_shared_pair(self.address_of(*position), type=stored_dtype(self.tile.dtype))

    def square(self, along: Major, row: Scalar, column: Scalar, *plus: int) -> tuple[Value, ...]:
        """16 x 16 elements of 16 bits as four matrices, down first. A word has two neighbours in a row or a column."""
        load = _ldmatrix.load if self.tile.major == along else _ldmatrix.load_transposed
        return load(self._line_of_square(row, column, *plus))

    def _line_of_square(self, row: Scalar, column: Scalar, *plus: int) -> Scalar:
        lane = lane_index()  # each names one line of one matrix
        line_row, line_column = self.tile.position(0, lane % 8)
        return self.address_of(row + lane // 8 % 2 * 8 + line_row, column + lane // 16 * 8 + line_column, *plus)

    def fragment(self, layout: FragmentLayout, first: int, count: int, only_strip: int | None = None) -> Fragment:
        """Some of its columns as float32, for warps that each hold whole rows."""
        dtype, row, lane = self.tile.dtype, layout.warp_row(), lane_index()
        strips = [it * layout.strip_pitch for it in range(layout.strips) if only_strip in (None, it)]
        if dtype.bits == 16:
            squares = [
                self.square("row", row, 0, strip, at) for strip in strips for at in range(first, first + count, 16)
            ]
            words = sum(squares, ())
            values = elements.unpack(words, dtype, 2 * len(words))
        else:
            atoms = range(first, first + count, ATOM_COLUMNS)
            starts = [(strip + half, at) for strip in strips for at in atoms for half in (0, ATOM_ROWS // 2)]
            values = sum((self._read_pair(row + lane // 4, lane % 4 * 2, *start) for start in starts), ())
        return Fragment(replace(layout, strips=len(strips), warp_columns=count), float32, values)

    def _read_pair(self, row: Scalar, column: Scalar, plus_row: int, plus_column: int) -> tuple[Value, ...]:
        if self.tile.major == "column":
            return tuple(self.read(row, column + step, plus_row, plus_column) for step in (0, 1))
        words = _memory.load_shared_vector(self.address_of(row, column, plus_row, plus_column), count=2)
        return elements.unpack(words, self.tile.dtype, 2)

    def in_pairs(self) -> SharedTile:
        """A tile of 8 bits, with each two neighbours in a line as one element."""
        return self.as_type(uint16)

    def as_type(self, dtype: DType) -> SharedTile:
        """The same bytes."""
        tile, length = self.tile, self.tile.line_length * self.tile.dtype.bits // dtype.bits
        return SharedTile(Tile(*tile.position(length, tile.lines), dtype, tile.major), self.address)

    def halves(self) -> tuple[SharedTile, ...]:
        """The left and the right, of a column-major tile of one panel."""
        if (self.tile.major, self.tile.panels) != ("column", 1):
            raise TypeError(f"the halves of {self.tile} are not tiles themselves")
        half = replace(self.tile, columns=self.tile.columns // 2)
        return tuple(SharedTile(half, self.address + offset) for offset in (0, half.bytes))

    def column_part(self, index: Scalar, width: int) -> SharedTile:
        """Of a row-major tile that is cut into parts of whole panels."""
        if self.tile.major != "row" or width % self.tile.panel_width:
            raise TypeError(f"{width} columns of {self.tile} are not a tile themselves")
        part = replace(self.tile, columns=width)
        return self if part == self.tile else SharedTile(part, self.address + index * part.bytes)

    def trimmed(self, length: int) -> SharedTile:
        """The first `length` elements of each line, as an operand of wgmma."""
        tile = self.tile
        return SharedTile(
            TrimmedTile(*tile.position(length, tile.lines), tile.dtype, tile.major, tile.swizzle), self.address
        )

    def store_own_rows(self, whole: Fragment) -> None:
        """Each warp stores its strip of a 16-bit fragment that has the shape of this row-major tile."""
        layout, lane = whole.layout, lane_index()
        if self.tile != Tile(layout.bands * layout.strip_pitch, layout.warp_columns, whole.dtype) or layout.strips > 1:
            raise TypeError(f"{self.tile} cannot take a {whole.dtype} fragment with {layout}")
        for column in range(0, layout.warp_columns, 2 * ATOM_COLUMNS):
            address = self.address_of(layout.warp_row() + lane % ATOM_ROWS, lane // ATOM_ROWS * ATOM_COLUMNS, 0, column)
            _stmatrix.store(address, whole.columns(column, 2 * ATOM_COLUMNS).registers)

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
        """A warp fills a tile of 16 rows with its own 16 rows of a fragment."""
        tile, lane = self.tile, lane_index()
        if (
            tile != Tile(ATOM_ROWS * strip.layout.strips, strip.layout.warp_columns, strip.dtype, tile.major)
            or tile.rows != ATOM_ROWS
        ):
            raise TypeError(f"{tile} cannot take a {strip.dtype} fragment with {strip.layout}")
        if tile.major == "column":
            self.store_by_columns(strip)
        elif strip.dtype.bits == 16:
            for column in range(0, tile.columns, 2 * ATOM_COLUMNS):
                address = self.address_of(lane % ATOM_ROWS, lane // ATOM_ROWS * ATOM_COLUMNS, 0, column)
                _stmatrix.store(address, strip.columns(column, 2 * ATOM_COLUMNS).registers)
        else:
            for (row, column), pair in strip.vectors():
                address = self.address_of(lane // 4, lane % 4 * 2, row, column)
                if strip.dtype.bits == 8:
                    _memory.store_shared(address, *pair, type="u16")
                else:
                    _memory.store_shared_vector(address, pair, type=strip.dtype, count=2)

    def store_by_columns(self, strip: Fragment, first_row: Scalar = 0) -> None:
        """A warp fills 16 rows of a column-major tile of 16 or 32 bits."""
        if strip.dtype.bits == 16:
            for column in range(0, self.tile.columns, 2 * ATOM_COLUMNS):
                words = strip.columns(column, 2 * ATOM_COLUMNS).registers
                _stmatrix.store_transposed(self._line_of_square(first_row, 0, 0, column), words)
            return
        for (row, column), pair in strip.vectors():
            for step, value in enumerate(pair):
                address = self.address_of(first_row + lane_index() // 4, lane_index() % 4 * 2, row, column + step)
                store_shared_vector(address, strip.dtype, (value,))


@dataclass(frozen=True)
class SharedSlab:
    """It is read and written by single elements of 32 bits or more, or by aligned vectors of 8 or 16 bytes."""

    slab: Slab
    address: Scalar

    def read(self, index: Scalar, count: int) -> tuple[Value, ...]:
        dtype = self.slab.dtype
        if count == 1:
            return (_memory.load_shared(self._at(index), type=dtype),)
        words = _memory.load_shared_vector(self._at(index), count=count * dtype.itemsize // 4)
        return elements.unpack(words, dtype, count)

    def read_in_block(self, rank: Scalar, active: Scalar) -> tuple[Value, ...]:
        """The first 16 bytes of the same slab in one of the cluster's blocks. Zeros where not `active`."""
        dtype = self.slab.dtype
        return elements.unpack(_cluster.load_vector(self.address, rank, active), dtype, CHUNK // dtype.itemsize)

    def store_run(self, index: Scalar, values: tuple[Scalar, ...]) -> None:
        store_shared_vector(self._at(index), self.slab.dtype, values)

    def add_atomically(self, index: Scalar, value: Scalar) -> None:
        _memory.add_to_shared(self._at(index), value, type=self.slab.dtype)

    def fetch_add(self, index: Scalar, value: Scalar) -> Value:
        """Atomically, in an integer of 32 bits. It gives what that held before."""
        dtype = self.slab.dtype
        return _memory.update_shared(self._at(index), value, operation="add", type=dtype, form=dtype.ptx)

    def set_bits(self, index: Scalar, bits: Scalar) -> None:
        """Atomically, in an element of 32 bits."""
        _memory.set_in_shared(self._at(index), bits)

    def moved(self, index: Scalar) -> SharedSlab:
        """The part from this element on."""
        return SharedSlab(self.slab, self._at(index))

    def _at(self, index: Scalar) -> Scalar:
        return self.address + index * self.slab.dtype.itemsize


def store_shared_vector(address: Scalar, dtype: DType, values: tuple[Scalar, ...]) -> None:
    """Neighbours, in one aligned access."""
    words = elements.pack(values, dtype)
    if len(words) == 1:
        _memory.store_shared(address, words[0], type=f"u{len(values) * dtype.bits}")
    else:
        _memory.store_shared_vector(address, words, type=uint32, count=len(words))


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
