"""Merges the parts of a reduction, always in the same order. A thread takes one group of one row's or column's."""

from numba import cuda

from nbkern.compiler import Kernel, Scalar, unrolled
from nbkern.plan.block import BlockPlan
from nbkern.plan.gemm import Reduce
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import BATCH_AXES
from nbkern.tile.block import Block
from nbkern.tile.divisor import Divisor, unravel
from nbkern.tile.reductions import State, reducer
from nbkern.tile.strided import StridedArray

THREADS, GROUP, IN_FLIGHT = Reduce.THREADS, Reduce.GROUP, 4


def build(plan: Reduce) -> Kernel:
    block, merger = Block(BlockPlan.uniform(THREADS, resident_blocks=8)), reducer(plan.reduction, plan.dtype)
    fields = plan.reduction.fields

    def store(
        targets: tuple[StridedArray, ...], batch: tuple[Scalar, ...], group: Scalar, place: Scalar, state: State
    ) -> None:
        if not plan.is_last:
            merger.store(targets[0][batch], group, place, state)
            return
        for target, result in zip(targets, merger.results(state), strict=True):
            target[batch].store(0, place, result)

    def reduce(parts: StridedArray, targets: tuple[StridedArray, ...], shape: tuple[Divisor, ...]) -> None:
        block.enter()
        at = unravel(cuda.blockIdx.x, shape)
        place, group, batch, state = at[0] * THREADS + cuda.threadIdx.x, at[1], at[2:], merger.empty()
        for first in range(group * GROUP, min((group + 1) * GROUP, parts.rows // fields), IN_FLIGHT):
            for i in unrolled(IN_FLIGHT):
                state = merger.merged(state, merger.load(parts[batch], first + i, place))
        store(targets, batch, group, place, state)

    array = StridedArray.describe(StridedAccess(plan.dtype))
    targets = (array,) * (plan.reduction.results if plan.is_last else 1)
    return Kernel(reduce, block.plan, {"parts": array, "targets": targets, "shape": (Divisor(),) * (BATCH_AXES + 1)})
