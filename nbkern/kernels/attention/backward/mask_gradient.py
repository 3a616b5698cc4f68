"""The gradient of a float mask, which is that of the final scores. The kernel that owns queries stores it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.attention.backward.plan import Gradient
from nbkern.kernels.attention.blocks import KeyBlock
from nbkern.kernels.attention.tasks import Task
from nbkern.tile import Fragment, select
from nbkern.tile.experimental import Parameter, Scalar, StridedAccess, StridedArray


@dataclass(frozen=True)
class MaskGradient:
    """A kernel parameter. The array has an element for each score. It starts as zeros, for the skipped blocks."""

    vec: int
    array: StridedArray
    gain: Scalar

    @classmethod
    def describe(cls, plan: Gradient) -> MaskGradient | None:
        if (stores := plan.mask_gradient) is None:
            return None
        return cls(stores.vec, StridedArray.describe(StridedAccess(stores.dtype)), Parameter(plan.sum_dtype))

    def write(self, task: Task, block: KeyBlock, gradient: Fragment, active: Scalar) -> None:
        layout = gradient.layout
        for index, (batch, query, exists) in enumerate(map(task.locate_row, layout.thread_rows())):
            matrix = self.array[batch].with_adjacent_columns() if self.vec > 1 else self.array[batch]
            row = matrix.moved(query, block.first_key + layout.thread_column())
            row = replace(row, rows=1, columns=select(exists & active, row.columns, 0))
            values = [it * self.gain for it in gradient.row(index)]
            for at, column in list(enumerate(layout.column_offsets()))[:: self.vec]:
                row.store_run(0, column, tuple(values[at : at + self.vec]))
