"""What happens to each product's sums."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.function import ElementFunction, Evaluation
from nbkern.kernels.mlp.plan import STEP
from nbkern.kernels.subtile import Subtile
from nbkern.plan.fusion import FunctionPlan
from nbkern.tile import Fragment, float32, int32, lane_index, select
from nbkern.tile.experimental import ATOM_ROWS, WARP, GlobalTiles, Parameter, Place, Scalar, TmaWriter

_LINE_BYTES = 128  # of L2


@dataclass(frozen=True)
class Hidden:
    """A kernel parameter: the first bias and the activation."""

    function: ElementFunction
    width: Scalar = Parameter(int32)

    def activated(self, sums: Fragment, place: Place, step: Scalar) -> Fragment:
        return _applied(self.function, sums, place.moved_to(step * STEP))

    def cleared(self, rounded: Fragment, step: Scalar) -> Fragment:
        """Zeros beyond the width. The second weights are zero there, but zero times NaN would be NaN."""
        left = self.width - step * STEP - rounded.layout.thread_column()
        pairs = (
            pair & select(column + 1 < left, -1, select(column < left, 0xFFFF, 0))
            for (_, column), (pair,) in rounded.vectors()
        )
        return replace(rounded, registers=tuple(pairs))


@dataclass(frozen=True)
class Output:
    """A kernel parameter: the second bias, the residual and the result."""

    function: ElementFunction
    writer: TmaWriter  # of STEP columns
    target: GlobalTiles

    def expect(self, place: Place, columns: int) -> None:
        """A warp brings its rows of the residual into L2, since shared memory has no room for them."""
        lane, side_by_side = lane_index(), WARP // ATOM_ROWS
        row = place.row + self.writer.layout.warp_row() + lane % ATOM_ROWS
        for operand, source in zip(self.function.plan.operands, self.function.sources, strict=True):
            if operand and operand.dtype and operand.by_row and operand.by_column:
                line = _LINE_BYTES // operand.dtype.itemsize
                for column in range(0, columns, side_by_side * line):
                    source[place.batch].prefetch(row, column + lane // ATOM_ROWS * line)

    def write(self, sums: Fragment, place: Place) -> None:
        for column in range(0, sums.layout.warp_columns, STEP):
            piece = place.moved_to(column)
            self.writer.write(_applied(self.function, sums.columns(column, STEP), piece), self.target, piece)


def element_function(plan: FunctionPlan) -> ElementFunction:
    """Its operands' columns are adjacent. With a run-time stride, their addresses would be hoisted and spilled."""
    function = ElementFunction.describe(plan, float32)
    sources = (it and replace(it, column_stride=it.access.dtype.itemsize) for it in function.sources)
    return replace(function, sources=tuple(sources))


def _applied(function: ElementFunction, sums: Fragment, place: Place) -> Fragment:
    (results,) = Evaluation(function, place, sums.origin()).results([Subtile.of(sums)], {})
    return replace(sums, registers=results.values)
