"""Matrix products by warpgroups, on Hopper's tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nbkern.compiler import Scalar, bind
from nbkern.plan.block import WARPGROUP
from nbkern.plan.dtypes import DType, bfloat16, float16, float32, int32, sum_dtype, tfloat32
from nbkern.plan.tiles import CHUNK, SWIZZLE_ROWS, Tile, check_operands
from nbkern.plan.toolkit import check_count
from nbkern.tile.fragment import Fragment, FragmentLayout
from nbkern.tile.pipeline import FullStage, Pipeline
from nbkern.tile.products import MadeOperand, Mma, PendingProduct
from nbkern.tile.shared import SharedTile, finish_element_loads
from nbkern.tile.threads import end_basic_block, warp_index

_wgmma = bind("wgmma")

ROWS, DEPTH_BYTES = 64, 32  # of one instruction
_SLIM_COLUMNS = 128
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_ADDRESS_BITS = 0x3FFFF  # above them, a shared address names the block within its cluster


@dataclass(frozen=True)
class Pending(PendingProduct):
    """Sums that the tensor cores are still working on. Only `wait` makes them readable."""

    _sums: Fragment
    _started: Scalar
    _held: FullStage | None  # the stage that the latest product reads

    def wait(self, leaving: Pending | None = None, after: Fragment | None = None) -> Fragment:
        """The finished sums. The stage they were reading is released.

        `leaving` is a product issued later, which goes on. `after` is what should be computed while this one runs.
        """
        if after is not None:
            after.pinned()
            end_basic_block()
        self._wait_and_release(pending=0 if leaving is None else 1)
        return self._sums.pinned()

    def from_zeros(self) -> Pending:
        """For an empty sum in a loop. ptxas keeps undefined sums' registers all the way round it, and not these."""
        return replace(self, _sums=Fragment.zeros(self._sums.layout, self._sums.dtype).pinned())

    def changed(self, change: Callable[[Fragment], Fragment]) -> Pending:
        """Waits for the sums and changes them. The stage is still held."""
        return replace(self, _sums=change(replace(self, _held=None).wait()).pinned())

    def _wait_and_release(self, pending: int) -> None:
        if self._held is not None:
            finish_element_loads()
        _wgmma.wait(pending=pending)
        if self._held is not None:
            self._held._signal(self._started)


@dataclass(frozen=True)
class Wgmma(Mma):
    """A matrix product by wgmma, on Hopper. It reads the stages of a `TmaPipeline`, or scratch tiles.

    The operands are float16 or bfloat16. With K contiguous, they may also be tfloat32, FP8 or 8-bit integers.

    Args:
        rows: A multiple of 64 for each warpgroup.
        columns: A multiple of 8, up to 256.
        warpgroups: How many warpgroups, of four warps each, divide the rows.
        sum_dtype: float32, or int32 for integer operands.
    """

    rows: int
    columns: int
    warpgroups: int
    sum_dtype: DType = float32  # int32 for integers

    _depth_bytes = DEPTH_BYTES

    def __post_init__(self) -> None:
        for name in ("rows", "columns", "warpgroups"):
            check_count(name, getattr(self, name))
        if not isinstance(self.sum_dtype, DType) or self.sum_dtype not in (float32, int32):
            raise TypeError(f"sum_dtype is {self.sum_dtype!r}; wgmma sums in tile.float32, or integers in tile.int32")
        if self.rows % (ROWS * self.warpgroups) or self.columns % 8 or not 8 <= self.columns <= 256:
            raise ValueError(f"{self} needs a multiple of {ROWS} rows a warpgroup, and of 8 columns up to 256")

    @property
    def layout(self) -> FragmentLayout:
        return FragmentLayout(self.rows // (ROWS * self.warpgroups), self.columns, WARPGROUP, self.warpgroups)

    @property
    def _sums_dtype(self) -> DType:
        return self.sum_dtype

    def start(self, ring: Pipeline | None = None) -> Pending:
        """An empty pending product, to pass as `onto` in a loop that runs at least once.

        Args:
            ring: The pipeline whose stages the loop's products will release.
        """
        held = FullStage(ring, 0) if ring is not None and ring.plan.stages > 1 else None
        return Pending(Fragment.undefined(self.layout, self.sum_dtype), False, held)

    def start_over(self, spent: Fragment) -> Pending:
        """An empty sum in the registers of an earlier one, so ptxas starts its product only once those are read."""
        return Pending(spent, warp_index() < 0, None)  # never, but ptxas must not know

    def issue(
        self,
        a: SharedTile | Fragment | MadeOperand,
        b: SharedTile,
        onto: Pending | Fragment | None = None,
        release: FullStage | None = None,
    ) -> Pending:
        """Starts `a @ b`, alone or added to a sum.

        Args:
            a: A `SharedTile`, a scratch tile, or a `Fragment` of 16-bit floats.
            b: A `SharedTile` or a scratch tile.
            onto: A pending product or a fragment to add to.
            release: The stage that holds the operands. It goes back to its ring once the product is known to be done:
                at `wait()`, at the next `issue` onto it, or at once if the ring has no other stage.

        Returns:
            A pending product, whose `wait()` gives the sums as a `Fragment`. With wgmma, `wait(leaving=later)` does so
            while a product that was issued later goes on.
        """
        a, b = self._operands(a, b)
        self._check_onto(onto)
        if b.tile.dtype.is_integer != self.sum_dtype.is_integer:
            raise TypeError(f"{b.tile.dtype} is summed in {sum_dtype(b.tile.dtype)}: give the Wgmma that sum_dtype")
        if not isinstance(release, FullStage | None):
            raise TypeError("wgmma reads the stages of a TmaPipeline; after cp.async, use a WarpMma")
        if not isinstance(onto, Pending):
            onto = self.start() if onto is None else Pending(onto.pinned(), True, None)
        if isinstance(a, MadeOperand):
            sums = self._start_in_halves(a, b, onto)
        else:
            sums = self._start(a, b, onto._sums, onto._started, range(b.tile.rows))
            if onto._held is not None:
                onto._wait_and_release(pending=1)
        product = Pending(sums, True, release)
        if release is not None and release._ring.plan.stages == 1:
            return Pending(product.wait(), True, None)
        return product

    def _start_in_halves(self, a: MadeOperand, b: SharedTile, onto: Pending) -> Fragment:
        """Each half of `a` is made while the other is multiplied, once the last step is done with its registers."""
        terms = range(b.tile.rows)
        lower, upper = terms[: len(terms) // 2], terms[len(terms) // 2 :]
        make = a.read(terms)
        _wgmma.wait(pending=1)
        sums = self._start(make(lower), b, onto._sums, onto._started, lower)
        onto._wait_and_release(pending=1)
        return self._start(make(upper), b, sums, True, upper)

    def _start(self, a: SharedTile | Fragment, b: SharedTile, onto: Fragment, adds: Scalar, terms: range) -> Fragment:
        """One group of instructions. `a` has just these terms."""
        b_low, b_high = descriptor(b, "column")
        strips = [onto.strip(index).registers for index in range(self.layout.strips)]
        instruction, part_of_a = self._operand(a, b, terms)
        multiply = self._across(partial(instruction, b_high=b_high), b.tile)
        _wgmma.fence()
        for depth in range(0, len(terms), self._depth_bytes // b.tile.dtype.itemsize):
            b_at, accumulate = b_low + b.tile.unswizzled_offset(terms[depth], 0) // CHUNK, True if depth else adds
            for index, sums in enumerate(strips):
                strips[index] = multiply(sums, part_of_a(index, depth), b_at, accumulate)
        _wgmma.commit()
        return replace(onto, registers=sum(strips, ()))

    def _across(self, instruction: Callable[..., Any], b: Tile) -> Callable[..., Any]:
        """For all of a strip's columns."""
        return partial(instruction, n=self.columns, registers=self.columns // 2)

    def _operand(self, a: Any, b: SharedTile, terms: range) -> tuple[Callable[..., Any], Callable[[int, int], Any]]:
        """The instruction, and its operand for a strip and a depth."""
        return self._from_registers(a, b, terms) if isinstance(a, Fragment) else self._from_shared(a, b)

    def _from_shared(self, a: SharedTile, b: SharedTile) -> tuple[Callable[..., Any], Callable[[int, int], Any]]:
        check_operands(self.rows, self.columns, a.tile, b.tile)
        low, high = descriptor(a, "row")
        low += a.tile.unswizzled_offset(self.layout.band_row(), 0) // CHUNK
        instruction = partial(_instruction(a.tile, b.tile), a_high=high)
        return instruction, lambda strip, depth: low + a.tile.unswizzled_offset(strip * ROWS, depth) // CHUNK

    def _from_registers(
        self, a: Fragment, b: SharedTile, terms: range
    ) -> tuple[Callable[..., Any], Callable[[int, int], Any]]:
        a.check_as_operand(self.layout, b.tile, len(terms))
        pinned = a.pinned()
        instruction = partial(_wgmma.multiply_from_registers, type=a.dtype, b_transposed=b.tile.major != "column")
        return instruction, lambda strip, depth: pinned.strip(strip).columns(depth, 16).registers


@dataclass(frozen=True)
class SlimWgmma(Wgmma):
    """For a block of many warps. One instruction's sums must fit the registers that a thread has before any trade."""

    def _across(self, instruction: Callable[..., Any], b: Tile) -> Callable[..., Any]:
        def multiply(sums: tuple[Scalar, ...], a: Any, b_at: Scalar, adds: Scalar) -> tuple[Scalar, ...]:
            made: tuple[Scalar, ...] = ()
            for first in range(0, self.columns, _SLIM_COLUMNS):
                own, further = sums[first // 2 :][: _SLIM_COLUMNS // 2], b.unswizzled_offset(0, first) // CHUNK
                made += instruction(own, a, b_at + further, adds, n=2 * len(own), registers=len(own))
            return made

        return multiply


def _instruction(a: Tile, b: Tile) -> Callable[..., tuple[Scalar, ...]]:
    transposed = {"a_transposed": a.major != "row", "b_transposed": b.major != "column"}
    if a.columns * a.dtype.itemsize % DEPTH_BYTES == 0:
        if a.dtype in (float16, bfloat16):
            return partial(_wgmma.multiply, type=a.dtype, **transposed)
        if a.dtype == tfloat32 and not any(transposed.values()):
            return _wgmma.multiply_tf32
        if a.dtype.bits == 8 and not any(transposed.values()):
            multiply = _wgmma.multiply_fp8 if a.dtype.is_fp8 else _wgmma.multiply_int8
            return partial(multiply, a_type=a.dtype, b_type=b.dtype)
    raise TypeError(
        f"wgmma takes 16-bit floats, or TF32 and 8-bit types with K contiguous, in steps of {DEPTH_BYTES} bytes; "
        f"not {a}, {b}"
    )


def descriptor(operand: SharedTile, depth_major: str) -> tuple[Scalar, int]:
    """The two halves of the tile's matrix descriptor. Distances are in 16-byte chunks."""
    tile = operand.tile
    # Where K runs along the lines, an instruction stays within one panel and the distance to the next is unused.
    between_panels = 1 if tile.major == depth_major else tile.panel_bytes // CHUNK
    between_line_groups = SWIZZLE_ROWS * tile.swizzle // CHUNK
    low = (operand.address & _ADDRESS_BITS) // CHUNK | between_panels << 16
    return low, between_line_groups | _SWIZZLE_CODES[tile.swizzle] << 30
