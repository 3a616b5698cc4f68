"""Merges the parts of reductions, always in the same order. A thread takes one group of one row's or column's."""

import functools

from numba import cuda

from nbkern.kernels.gemm.passes.plan import Reduce
from nbkern.kernels.reductions import State, reducer
from nbkern.tile import int32
from nbkern.tile.experimental import (
    BATCH_AXES,
    BlockPlan,
    Divisor,
    Kernel,
    Parameter,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    unravel,
)

THREADS = Reduce.THREADS
Arrays = tuple[StridedArray, ...]


def build(plan: Reduce) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(THREADS, resident_blocks=8))
    reducers = [reducer(it, plan.dtype) for it in plan.reductions]
    fields, per_group = sum(it.fields for it in plan.reductions), plan.group
    at_a_time = min(plan.IN_FLIGHT >> (fields.bit_length() - 1) or 1, per_group)  # which it divides

    def start() -> tuple[State, ...]:
        return tuple(it.empty() for it in reducers)

    def absorb(
        states: tuple[State, ...], parts: Arrays, batch: tuple[Scalar, ...], first: Scalar, place: Scalar
    ) -> tuple[State, ...]:
        pairs = zip(reducers, parts, strict=True)
        loaded = [[it.load(array[batch], first + slot, place) for slot in range(at_a_time)] for it, array in pairs]
        return tuple(
            functools.reduce(it.merged, more, state) for it, more, state in zip(reducers, loaded, states, strict=True)
        )

    def store(
        states: tuple[State, ...], targets: tuple[Arrays, ...], batch: tuple[Scalar, ...], group: Scalar, place: Scalar
    ) -> None:
        for it, state, arrays in zip(reducers, states, targets, strict=True):
            if plan.is_last:
                for array, result in zip(arrays, it.results(state), strict=True):
                    array[batch].store(0, place, result)
            else:
                it.store(arrays[0][batch], group, place, state)

    def reduce(parts: Arrays, targets: tuple[Arrays, ...], slots: int, shape: tuple[Divisor, ...]) -> None:
        block.enter()
        at = unravel(cuda.blockIdx.x, shape)
        place, group, batch, states = at[0] * THREADS + cuda.threadIdx.x, at[1], at[2:], start()
        for first in range(group * per_group, min((group + 1) * per_group, slots), at_a_time):
            states = absorb(states, parts, batch, first, place)
        store(states, targets, batch, group, place)

    array, target = (StridedArray.describe(StridedAccess(it)) for it in (plan.dtype, plan.result_dtype or plan.dtype))
    arrays = {
        "parts": (array,) * len(reducers),
        "targets": tuple((target,) * (it.results if plan.is_last else 1) for it in plan.reductions),
    }
    return Kernel(reduce, block.plan, arrays | {"slots": Parameter(int32), "shape": (Divisor(),) * (BATCH_AXES + 1)})
