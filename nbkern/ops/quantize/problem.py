"""A call's arrays as the kernels see them: matrices whose rows are `x`'s closest elements, under few batch axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nbkern.ops.repack import closer_major
from nbkern.ops.scale_blocks import BlockShape
from nbkern.plan.view import View, merge_axes


@dataclass(frozen=True)
class Problem:
    x: View
    values: View
    scales: View  # with a stride of 0 along batch axes that share a scale
    block: tuple[int, int]  # no larger than a matrix

    @classmethod
    def of(cls, x: View, values: View, scales: View, block: BlockShape | None) -> Problem:
        if block is None:
            x, values = _as_few_matrices(x, values)
            scales, block = scales.broadcast_to((*x.shape[:-2], 1, 1)), (None, None)
        rows, columns = (min(size or length, length) for size, length in zip(block, x.shape[-2:], strict=True))
        problem = cls(x, values, scales, (rows, columns))
        if closer_major(x) == "column":
            problem = cls(x.mT, values.mT, scales.mT, (columns, rows))
        if problem.block[0] == 1 < problem.block[1] and closer_major(problem.values) == "row":
            problem = problem._as_list_of_rows()
        return problem._merged(len(problem.x.shape) - 2)

    @property
    def batches_share_scales(self) -> bool:
        return 0 in self.scales.strides[:-2]

    def _as_list_of_rows(self) -> Problem:
        """Blocks of one row are independent of each other, so any axis that counts them can serve as the rows."""
        problem, (*outer, length), size = self, self.x.shape, self.block[1]
        if length % size == 0:
            shape = (*outer, length // size, size)
            x, values = (
                it.restrided(shape, (*it.strides[:-1], size * it.strides[-1], it.strides[-1]))
                for it in (self.x, self.values)
            )
            problem = Problem(x, values, self.scales.with_axis(-1), self.block)
        problem = problem._merged(len(problem.x.shape) - 1)._each(lambda it: it.with_axis(0))
        *outer, _ = problem.x.shape
        order = [*sorted(range(len(outer)), key=outer.__getitem__), len(outer)]
        return problem._each(lambda it: it.permuted(order))

    def _merged(self, axes: int) -> Problem:
        x, values, scales = merge_axes([self.x, self.values, self.scales], axes)
        return Problem(x, values, scales, self.block)

    def _each(self, change: Callable[[View], View]) -> Problem:
        return Problem(change(self.x), change(self.values), change(self.scales), self.block)


def _as_few_matrices(x: View, values: View) -> tuple[View, View]:
    """Where all elements share a scale, the axes may come in any order. The closest of both arrays come last."""
    order = sorted(range(len(x.shape)), key=lambda axis: -abs(values.strides[axis]))
    x, values = merge_axes([x.permuted(order), values.permuted(order)], len(order))
    while len(x.shape) < 2:
        x, values = x.with_axis(0), values.with_axis(0)
    last = len(x.shape) - 1
    closest = min(range(last), key=lambda axis: (abs(x.strides[axis]), -axis))
    order = [*(axis for axis in range(last) if axis != closest), closest, last]
    return x.permuted(order), values.permuted(order)
