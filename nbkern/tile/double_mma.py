"""float64 products on Hopper's tensor cores, for a ring that TMA fills and two warps on each scheduler.

One warp alone would leave the tensor core idle while it waits for a stage, so ping-pong is a fifth slower.
"""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import bind
from nbkern.plan.dtypes import DType, float64
from nbkern.tile.fragment import ATOM_COLUMNS, ATOM_ROWS, QUAD, FragmentLayout
from nbkern.tile.mma import PendingSlice, Registers, Slice
from nbkern.tile.pipeline import FullStage, Pipeline
from nbkern.tile.products import Mma
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import lane_index

_mma = bind("mma")

_DEPTH = 8  # of one instruction
_PANEL = 16  # terms
Operands = tuple[Registers, ...]


class _DeepSlice(Slice):
    def _multiply(self, sums: Registers, a: Registers, b: Registers) -> Registers:
        return _mma.multiply_double_deep(sums, a, b)


@dataclass(frozen=True)
class DoubleMma(Mma):
    """Its depth and each warp's shares are multiples of 16, though a warp may have just 8 columns.

    Of each 16 terms, lane t of a quad takes 5 t ^ j for j from 0 to 3. In that order, no load has a bank conflict,
    whichever way the tiles lie.
    """

    rows: int
    columns: int
    depth: int
    warps_down: int
    warps_across: int

    @property
    def layout(self) -> FragmentLayout:
        grid = self.warps_down, self.warps_across
        return FragmentLayout(self.rows // grid[0] // ATOM_ROWS, self.columns // grid[1], 1, *grid)

    @property
    def _sums_dtype(self) -> DType:
        return float64

    def start(self, ring: Pipeline) -> PendingSlice:
        return PendingSlice(self.zeros(), None)

    def issue(self, a: SharedTile, b: SharedTile, onto: PendingSlice, release: FullStage) -> PendingSlice:
        """No slice is left for the next step, since the scheduler's other warp hides that step's first loads."""
        for first in range(0, self.depth, _DEPTH):
            loaded = _DeepSlice(float64, float64, *self.load(a, b, first))
            onto = PendingSlice(onto.wait(), loaded)
        release.release()
        return PendingSlice(onto.wait(), None)

    def load(self, a: SharedTile, b: SharedTile, first: int) -> tuple[Operands, Operands]:
        """For the instructions that take the next 8 terms: the registers of each strip, and of each atom across."""
        layout, group, term = self.layout, lane_index() // QUAD, lane_index() % QUAD * 5
        row, column = layout.warp_row() + group, layout.warp_column() + group
        terms = [first // _PANEL * _PANEL + first % _PANEL // QUAD + j for j in range(_DEPTH // QUAD)]
        strips, atoms = range(0, layout.strips * ATOM_ROWS, ATOM_ROWS), range(0, layout.warp_columns, ATOM_COLUMNS)
        of_a = (tuple(a.read(row, term, at + half, k) for k in terms for half in (0, 8)) for at in strips)
        of_b = (tuple(b.read(term, column, k, at) for k in terms) for at in atoms)
        return tuple(of_a), tuple(of_b)
