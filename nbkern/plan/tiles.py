"""One description of a tile, from which its swizzle, its bytes, its TMA box and its wgmma descriptor all follow."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

from nbkern.plan.dtypes import DType, uint64
from nbkern.plan.program import TensorMap
from nbkern.plan.view import View

Major = Literal["row", "column"]  # "row": the elements of a row are adjacent

CHUNK = 16  # bytes; what a swizzle moves as a whole, and what TMA wants addresses and strides aligned to
SLICED_TERMS = 32  # that the tensor cores add up for a `SlicedMma`. They truncate, so float32's additions do the rest
SWIZZLE_ROWS = 8  # the pattern repeats after this many lines
WIDEST_SWIZZLE = 128  # bytes
MAX_BOX = 256
MAX_STRIDE = 1 << 40
BATCH_AXES = 3  # a tensor map has five axes


@dataclass(frozen=True)
class Tile:
    """Describes a matrix in shared memory. Its swizzle, TMA box and wgmma descriptor all follow from this.

    A line is a row of a row-major tile, or a column of a column-major one. Lines are cut into panels as wide as the
    swizzle, and the panels lie one after another. Within a panel, each line's 16-byte chunks are permuted so that the
    same chunk of eight neighbouring lines falls into different banks.

    Args:
        rows, columns: The size. There must be a multiple of 8 lines, each a multiple of 32 bytes.
        dtype: The elements' type. A tile of `tfloat32` is loaded from a float32 array.
        major: "row" or "column", the layout that its array should have. "column" takes a transposed matrix with no
            copy.
    """

    rows: int
    columns: int
    dtype: DType
    major: Major = "row"

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, DType):
            raise TypeError(f"dtype is {self.dtype!r}; it must be one of nbkern.tile's, such as tile.float16")
        if self.major not in ("row", "column") or min(self.rows, self.columns) < 1:
            raise ValueError(f'{self} needs some rows and columns, and major="row" or "column"')
        if self.lines % SWIZZLE_ROWS or self.line_length * self.dtype.bits % (8 * 2 * CHUNK):
            raise ValueError(f"{self} needs a multiple of {SWIZZLE_ROWS} lines, each a multiple of {2 * CHUNK} bytes")

    def along_and_across(self, row: Any, column: Any) -> tuple[Any, Any]:
        """A position as (place in its line, line)."""
        return (column, row) if self.major == "row" else (row, column)

    def position(self, along: Any, line: Any) -> tuple[Any, Any]:
        """The reverse: (row, column)."""
        return (line, along) if self.major == "row" else (along, line)

    @property
    def line_length(self) -> int:
        return self.along_and_across(self.rows, self.columns)[0]

    @property
    def lines(self) -> int:
        return self.along_and_across(self.rows, self.columns)[1]

    @property
    def swizzle(self) -> int:
        return math.gcd(WIDEST_SWIZZLE, self.dtype.bytes_of(self.line_length))

    @property
    def panel_width(self) -> int:
        return 8 * self.swizzle // self.dtype.bits

    @property
    def panels(self) -> int:
        return self.line_length // self.panel_width

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.swizzle

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def alignment(self) -> int:
        return SWIZZLE_ROWS * self.swizzle

    def unswizzled_offset(self, row: Any, column: Any) -> Any:
        along, line = self.along_and_across(row, column)
        in_panel = line * self.swizzle + self.dtype.bytes_of(along % self.panel_width)
        return along // self.panel_width * self.panel_bytes + in_panel

    def offset(self, row: Any, column: Any) -> Any:
        """An element's byte offset. It takes run-time values as well as numbers."""
        plain = self.unswizzled_offset(row, column)
        return plain ^ (plain >> 3 & self.swizzle - CHUNK)


@dataclass(frozen=True)
class TrimmedTile(Tile):
    """The start of each line of a wider tile, whose panels it keeps. It may end within one, so only wgmma reads it."""

    whole_swizzle: int = WIDEST_SWIZZLE

    @property
    def swizzle(self) -> int:
        return self.whole_swizzle


@dataclass(frozen=True)
class Slab:
    """A plain array in shared memory, for what no tensor core reads. A stage need not fill it."""

    length: int
    dtype: DType

    alignment = 128  # what TMA asks of a box's destination

    @property
    def bytes(self) -> int:
        return self.length * self.dtype.itemsize


def check_operands(rows: int, columns: int, a: Tile, b: Tile) -> None:
    may_mix = (a.dtype.bits, a.dtype.is_integer) == (8, b.dtype.is_integer) and b.dtype.bits == 8
    if (a.rows, b.columns, a.columns) != (rows, columns, b.rows) or not (a.dtype == b.dtype or may_mix):
        raise TypeError(f"a product of {rows} x {columns} cannot be made from {a} and {b}")


@dataclass(frozen=True)
class Sharing:
    """The `blocks` of a cluster, `stride` ranks apart, that need the same tile. Each loads a part for all."""

    blocks: int = 1
    stride: int = 1

    def of(self, rank: Any) -> tuple[Any, Any]:
        """The part that a block loads, and a bit for the rank of each that gets it. It takes run-time values too."""
        part = rank // self.stride % self.blocks
        return part, sum(1 << i * self.stride for i in range(self.blocks)) << rank - part * self.stride


@dataclass(frozen=True)
class TmaAccess:
    """How TMA moves tiles of one description to or from a batch of matrices.

    TMA takes far longer to zero a line beyond an edge than to load one. So a load leaves out what lies beyond the
    end of the `unsummed` axis, if one is named: what the tile holds there reaches only results that are never stored.
    """

    tile: Tile
    sharing: Sharing = Sharing()
    unsummed: Literal["rows", "columns"] | None = None

    def __post_init__(self) -> None:
        if self.tile.lines % (SWIZZLE_ROWS * (1 if self.shares_by_panels else self.sharing.blocks)):
            raise ValueError(f"{self.tile} cannot be split evenly among {self.sharing.blocks} blocks")

    @property
    def skips_lines(self) -> bool:
        """Otherwise, with an unsummed axis, whole panels are left out."""
        return self.unsummed == self.tile.along_and_across("rows", "columns")[1]

    @property
    def shares_by_panels(self) -> bool:
        return self.tile.panels % self.sharing.blocks == 0

    @property
    def part(self) -> tuple[int, int]:
        """The panels and lines that one block loads."""
        panels, lines, blocks = self.tile.panels, self.tile.lines, self.sharing.blocks
        return (panels // blocks, lines) if self.shares_by_panels else (panels, lines // blocks)

    @property
    def box_lines(self) -> int:
        lines = self.part[1]
        return next(box for box in range(min(lines, MAX_BOX), 0, -SWIZZLE_ROWS) if lines % box == 0)

    def argument(self, matrices: View) -> dict[str, Any]:
        """The launch argument for a `GlobalTiles`, from a view with up to BATCH_AXES batch axes that TMA can take."""
        lines = matrices if self.tile.major == "row" else matrices.mT
        while len(lines.shape) < BATCH_AXES + 2:
            lines = lines.with_axis(0)
        # An axis that is broadcast has length 1 in the map, and the kernel masks its coordinate to zero.
        sizes = [1 if stride == 0 and axis > 1 else n for axis, (n, stride) in enumerate(_innermost_first(lines))]
        strides = [stride if n > 1 else CHUNK for n, stride in zip(sizes, lines.strides[::-1], strict=True)]
        box = (self.tile.panel_width, self.box_lines, *[1] * BATCH_AXES)
        tensor_map = TensorMap(lines.pointer, self.tile.dtype, tuple(sizes), tuple(strides[1:]), box, self.tile.swizzle)
        last_lines = sizes[1] % self.box_lines if self.skips_lines else 0
        return {
            "map": tensor_map,
            "edge_map": tensor_map._replace(box=(box[0], last_lines, *box[2:])) if last_lines else None,
            "extent": sizes[1 if self.skips_lines else 0],
            "batch_masks": {str(i): -(n > 1) for i, n in enumerate(sizes[2:])},
        }


@dataclass(frozen=True)
class MulticastAccess(TmaAccess):
    """Its kernel learns the sharing at each launch. A block loads some lines of each panel, in one box."""

    @property
    def shares_by_panels(self) -> bool:
        return False

    def argument(self, matrices: View) -> dict[str, Any]:
        """The launch argument for a `MulticastTiles`."""
        return super().argument(matrices) | _parts_argument(self.sharing, self.box_lines)


@functools.cache
def _parts_argument(sharing: Sharing, lines: int) -> dict[str, int]:
    shares = [sharing.of(rank) for rank in range(uint64.itemsize)]
    first_lines = bytes(part * lines for part, _ in shares)
    sharers = bytes(mask % 256 if sharing.blocks > 1 else 0 for _, mask in shares)
    tables = {"first_lines": first_lines, "sharers": sharers}
    return {"lines": lines} | {name: int.from_bytes(table, "little") for name, table in tables.items()}


def boxes_argument(view: View, box: tuple[int, ...]) -> dict[str, Any]:
    """The launch argument for a `GlobalBoxes`. `box` is in the view's own order of axes."""
    strides = tuple(stride if length > 1 else CHUNK for length, stride in _innermost_first(view)[1:])
    tensor_map = TensorMap(view.pointer, view.dtype, view.shape[::-1], strides, box[::-1], swizzle=0)
    return {"map": tensor_map, "bytes": math.prod(box) * view.dtype.itemsize}


def _innermost_first(view: View) -> list[tuple[int, int]]:
    return list(zip(view.shape, view.strides, strict=True))[::-1]


def aligned_major(matrices: View, only: Major | None = None) -> Major | None:
    """The way in which these matrices can be moved in aligned 16-byte chunks, if there is one."""
    if matrices.layout.byte_swapped or matrices.layout.alignment < CHUNK:
        return None
    majors: tuple[Major, ...] = ("row", "column")
    for major, lines in zip(majors, (matrices, matrices.mT), strict=True):
        if only not in (None, major):
            continue
        (length, step), (count, pitch), *batch = _innermost_first(lines)
        others = [stride for n, stride in batch if n > 1 and stride != 0] + [pitch] * (count > 1)
        if (length == 1 or step == lines.dtype.itemsize) and all(0 < s < MAX_STRIDE and s % CHUNK == 0 for s in others):
            return major
    return None


def suits_tma_stores(matrices: View) -> bool:
    """A TMA store clips a row only at a multiple of 16 bytes."""
    return aligned_major(matrices, "row") is not None and matrices.shape[-1] * matrices.dtype.itemsize % CHUNK == 0


def store_piece(columns: int, dtype: DType, major: Major = "row") -> Tile:
    """What a warp stages for one TMA store, of sums that are so many columns wide: 16 rows of one panel."""
    return Tile(16, math.gcd(columns, WIDEST_SWIZZLE // dtype.itemsize), dtype, major)
