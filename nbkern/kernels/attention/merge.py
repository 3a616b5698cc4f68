"""Merges the results for equal parts of the keys. A team makes one vector."""

from dataclasses import replace
from typing import Any

from nbkern.kernels.attention.coverage import first_covered
from nbkern.kernels.attention.parts import Parts, Team
from nbkern.kernels.attention.plan import Merge
from nbkern.kernels.counts import Counts
from nbkern.tile import block_index, int32, minimum, thread_index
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
    StridedMatrix,
    bind,
    unravel,
)

_fence = bind("fence")


def describe_arrays(plan: Merge) -> dict[str, Any]:
    partial = StridedArray.describe(StridedAccess(plan.dtype, batch_axes=BATCH_AXES + 1))
    whole = {"result": StridedAccess(plan.result_dtype), "lse": StridedAccess(plan.dtype)}
    return {"parts": partial, "part_totals": partial, **{name: StridedArray.describe(x) for name, x in whole.items()}}


def build(plan: Merge) -> Kernel:
    block, threads = PlannedBlock(BlockPlan.uniform(plan.THREADS, resident_blocks=8)), plan.THREADS

    def by_part(array: StridedArray, place: tuple[Scalar, ...], column: Scalar, count: Scalar) -> StridedMatrix:
        first = array[(*place[2:], 0)].moved(place[1], column)
        return replace(first, rows=count, row_stride=array.batch_strides[-1])

    def own(array: StridedArray, place: tuple[Scalar, ...]) -> StridedMatrix:
        return array[place[2:]].moved(place[1], place[0] * plan.vec)

    def parts_at(
        values: StridedArray, totals: StridedArray, place: tuple[Scalar, ...], count: Scalar, team: Team
    ) -> Parts:
        matrices = by_part(values, place, place[0] * plan.vec, count), by_part(totals, place, 0, count)
        return Parts(plan.vec, *matrices, team)

    def merge(
        parts: StridedArray,
        part_totals: StridedArray,
        result: StridedArray,
        lse: StridedArray,
        shape: tuple[Divisor, ...],
        vectors: int,
        count: int,
        team: Team,
        offsets: Counts,
        sequences: int,
    ) -> None:
        index = block_index() * (threads >> team.bits) + team.vector_of(thread_index())
        place = unravel(minimum(index, vectors - 1), shape)
        if offsets.is_given:  # they are final: the previous kernel admitted this one only after it had waited for them
            _fence.acquire_global()
        is_written = place[1] >= first_covered(offsets, sequences, result.rows)
        mine = parts_at(parts, part_totals, place, count if is_written else 0, team)
        block.enter()
        mine.merge_into(own(result, place), own(lse, place), index < vectors)

    counts = {"shape": (Divisor(),) * (BATCH_AXES + 1), "vectors": Parameter(int32), "count": Parameter(int32)}
    others = {"team": Team(Parameter(int32)), "offsets": Counts(), "sequences": Parameter(int32)}
    return Kernel(merge, block.plan, describe_arrays(plan) | counts | others)
