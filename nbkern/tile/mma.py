"""Matrix products by warps, from registers, on the tensor cores of Ampere and later. It is used as `Wgmma` is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Scalar, bind, capability, convert
from nbkern.plan.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float64,
    int8,
    int32,
    sum_dtype,
    tfloat32,
    uint8,
)
from nbkern.plan.tiles import check_operands
from nbkern.plan.toolkit import check_count
from nbkern.tile.fragment import ATOM_COLUMNS, ATOM_ELEMENTS, ATOM_ROWS, Fragment, FragmentLayout
from nbkern.tile.group_pipeline import FullGroup
from nbkern.tile.pipeline import FullStage
from nbkern.tile.products import MadeOperand, Mma, PendingProduct
from nbkern.tile.ring import Ring
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import lane_index

_convert, _mma = bind("convert"), bind("mma")

_DEPTH_BYTES = 32  # of one instruction
_OPERANDS = float16, bfloat16, tfloat32, float64, float8_e4m3fn, float8_e5m2, int8, uint8
Registers = tuple[Scalar, ...]


@dataclass(frozen=True)
class Slice:
    """A warp's operands for one instruction's depth: registers for each of its strips and each of its atoms across."""

    dtype: DType
    b_dtype: DType
    a: tuple[Registers, ...]
    b: tuple[Registers, ...]

    def added_to(self, sums: Fragment) -> Fragment:
        atoms = [sums.registers[i : i + ATOM_ELEMENTS] for i in range(0, len(sums.registers), ATOM_ELEMENTS)]
        for across, b in enumerate(self.b):
            for down, a in list(enumerate(self.a))[:: -1 if across % 2 else 1]:  # to and fro, reusing an operand
                index = down * len(self.b) + across
                atoms[index] = self._multiply(atoms[index], a, b)
        return replace(sums, registers=sum(atoms, ()))

    def _multiply(self, sums: Registers, a: Registers, b: Registers) -> Registers:
        if self.dtype.bits == 8:
            multiply = _mma.multiply_fp8 if self.dtype.is_fp8 else _mma.multiply_int8
            return multiply(sums, a, b, a_type=self.dtype, b_type=self.b_dtype)
        if self.dtype != float64:
            return _mma.multiply(sums, a, b, depth=_DEPTH_BYTES // self.dtype.itemsize, type=self.dtype)
        return (_mma.multiply_double if capability() == (9, 0) else _mma.multiply_double_in_halves)(sums, a, b)


@dataclass(frozen=True)
class PendingSlice(PendingProduct):
    """Sums whose last slice is loaded but not yet multiplied. That work hides the next stage's first load."""

    _sums: Fragment
    _last: Slice | None

    def wait(self) -> Fragment:
        return self._sums if self._last is None else self._last.added_to(self._sums)


@dataclass(frozen=True)
class WarpMma(Mma):
    """A matrix product by ldmatrix and mma.sync, on Ampere and later. It reads any shared tile.

    Args:
        rows, columns: The size of the product. Each warp's share must be a multiple of 16 rows, and of 16 columns or,
            in 32 and 64 bits, of 8. Where warps divide an axis, that share must be a power of two.
        dtype: The operands' type, which is float16, bfloat16, tfloat32 or float64. With K contiguous it may also be an
            8-bit integer, or FP8 from Ada on. Sums are float32, float64 for float64, and int32 for integers.
        warps_down, warps_across: How many warps divide the rows, and the columns.
        b_dtype: The type of `b`, if it is another 8-bit type than that of `a`.
    """

    rows: int
    columns: int
    dtype: DType
    warps_down: int
    warps_across: int
    b_dtype: DType | None = None  # if it is another 8-bit type

    _depth_bytes = _DEPTH_BYTES

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, DType) or self.dtype not in _OPERANDS:
            raise TypeError(f"dtype is {self.dtype!r}; mma.sync takes nbkern.tile's {', '.join(map(str, _OPERANDS))}")
        for name in ("rows", "columns", "warps_down", "warps_across"):
            check_count(name, getattr(self, name))
        across = ATOM_COLUMNS * (2 if self.dtype.bits <= 16 else 1)
        if self.rows % (ATOM_ROWS * self.warps_down) or self.columns % (across * self.warps_across):
            raise ValueError(f"{self} needs a multiple of {ATOM_ROWS} rows and of {across} columns for each warp")
        shares = (self.rows // self.warps_down, self.warps_down), (self.columns // self.warps_across, self.warps_across)
        if any(warps > 1 and share.bit_count() > 1 for share, warps in shares):  # as `SharedTile.address_of` needs
            raise ValueError(f"{self}: where warps divide an axis, each one's share must be a power of two")

    @property
    def _sums_dtype(self) -> DType:
        return sum_dtype(self.dtype)

    @property
    def layout(self) -> FragmentLayout:
        strips, columns = self.rows // (ATOM_ROWS * self.warps_down), self.columns // self.warps_across
        return FragmentLayout(strips, columns, 1, self.warps_down, self.warps_across)

    def start(self, ring: Ring | None = None) -> PendingSlice:
        """An empty pending product, as from `Wgmma.start`."""
        return PendingSlice(self.zeros(), self._nothing())

    def issue(
        self,
        a: SharedTile | Fragment | MadeOperand,
        b: SharedTile,
        onto: PendingSlice | Fragment | None = None,
        release: FullGroup | FullStage | None = None,
    ) -> PendingSlice:
        """Starts `a @ b`, as `Wgmma.issue` does. Each slice of K is loaded while the one before it is multiplied."""
        a, b = self._operands(a, b)
        self._check_onto(onto)
        if isinstance(a, MadeOperand):
            a = a.columns(range(b.tile.rows))
        self._check(a, b)
        if b.tile.dtype != self._dtypes[1]:
            raise TypeError(f"{self} cannot multiply by {b.tile}")
        if not isinstance(onto, PendingSlice):
            onto = PendingSlice(self.start()._sums if onto is None else onto, None)
        for depth in range(0, b.tile.rows, self._depth_bytes // self.dtype.itemsize):
            loaded = self._load(a, b, depth)
            onto = PendingSlice(onto.wait(), loaded)
        if release is not None:
            release.release()
        return onto

    @property
    def _dtypes(self) -> tuple[DType, DType]:
        return self.dtype, self.b_dtype or self.dtype

    def _nothing(self) -> Slice:
        layout = self.layout
        b = (convert(0, float64),) if self.dtype == float64 else (convert(0, int32),) * 2
        return Slice(*self._dtypes, (b * 2,) * layout.strips, (b,) * (layout.warp_columns // ATOM_COLUMNS))

    def _check(self, a: Fragment | SharedTile, b: SharedTile) -> None:
        if isinstance(a, Fragment):
            a.check_as_operand(self.layout, b.tile)
            return
        check_operands(self.rows, self.columns, a.tile, b.tile)
        if self.dtype.bits == 8 and (a.tile.major, b.tile.major) != ("row", "column"):
            raise TypeError(f"a warp's product takes 8-bit types with K contiguous; not {a.tile}, {b.tile}")

    def _load(self, a: Any, b: SharedTile, depth: int) -> Slice:
        if self.dtype.bits <= 16:
            return Slice(*self._dtypes, self._load_a(a, depth), self._load_b(b, depth))
        layout = self.layout
        row, column, group, term = layout.warp_row(), layout.warp_column(), lane_index() // 4, lane_index() % 4
        terms = range(depth, depth + _DEPTH_BYTES // self.dtype.itemsize, 4)
        a_parts = tuple(
            tuple(_load_element(a, row + group, term, strip + half, k) for k in terms for half in (0, 8))
            for strip in range(0, layout.strips * ATOM_ROWS, ATOM_ROWS)
        )
        atoms = range(0, layout.warp_columns, ATOM_COLUMNS)
        b_parts = tuple(tuple(_load_element(b, term, column + group, k, at) for k in terms) for at in atoms)
        return Slice(*self._dtypes, a_parts, b_parts)

    def _load_a(self, a: Any, depth: int) -> tuple[Registers, ...]:
        """Of 8 or 16 bits, and so is the next."""
        strips, row = range(self.layout.strips), self.layout.warp_row()
        if isinstance(a, Fragment):
            return tuple(a.strip(index).columns(depth, 16).registers for index in strips)
        a, depth = (a.in_pairs(), depth // 2) if self.dtype.bits == 8 else (a, depth)
        return tuple(a.square("row", row, 0, strip * ATOM_ROWS, depth) for strip in strips)

    def _load_b(self, b: SharedTile, depth: int) -> tuple[Registers, ...]:
        b, depth = (b.in_pairs(), depth // 2) if self.dtype.bits == 8 else (b, depth)
        column = self.layout.warp_column()
        squares = [b.square("column", 0, column, depth, at) for at in range(0, self.layout.warp_columns, 16)]
        return tuple(half for square in squares for half in (square[:2], square[2:]))


def _load_element(shared: SharedTile, *position: Scalar) -> Scalar:
    value = shared.read(*position)
    return value if shared.tile.dtype == float64 else _convert.round_to_tf32(value)
