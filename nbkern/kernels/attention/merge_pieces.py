"""Merges the pieces of the tasks that a `Balance` cut. A few blocks look at the end of each stretch.

All that find the same task share out its vectors, so a task of many pieces takes no longer than another.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.attention.balance import Balance
from nbkern.kernels.attention.merge import describe_arrays
from nbkern.kernels.attention.parts import Parts, Team
from nbkern.kernels.attention.plan import MergePieces
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import block_index, minimum, select, thread_index
from nbkern.tile.experimental import BlockPlan, Divisor, Kernel, PlannedBlock, Scalar, StridedArray, StridedMatrix, bind

_fence = bind("fence")


@dataclass(frozen=True)
class Cut:
    """A task, and one block's share of merging it."""

    task: Task
    slot: Scalar  # its first
    members: Scalar  # of a gang, and so many slots lie between two of its own
    pieces: Scalar
    team: Team
    vectors: Scalar  # none, if the stretch cuts no task
    first: Scalar  # of this block's vectors
    apart: Scalar  # from one of its rounds to the next

    def by_piece(self, array: StridedArray, row: Scalar, column: Scalar) -> StridedMatrix:
        matrix = array[self.slot, 0, 0, 0].moved(row, column)
        return replace(matrix, rows=self.pieces, row_stride=array.batch_strides[0] * self.members)


def _cut_of_block(balance: Balance, in_a_row: Scalar, lookers: Divisor) -> Cut:
    (wholes, length), (worker, looker) = balance.before(balance.entries), lookers.divide(block_index())
    end = (balance.members.divide(worker)[0] + 1) * balance.stretch
    place = balance.at(worker, wholes + minimum(end, length))
    task, (first, last) = place.task(), place.gangs
    vectors = select(
        (end < length) & (first <= place.gang), task.queries * balance.scheduler.packed.value * in_a_row, 0
    )
    team = Team.for_parts(pieces := last - first + 1)
    each, share = MergePieces.THREADS >> team.bits, (place.gang - first) * lookers.value + looker
    start, apart = select(vectors > 0, share * each, 0), (pieces - 1) * lookers.value * each
    return Cut(task, place.slot_of(first), balance.members.value, pieces, team, vectors, start, apart)


def build(plan: MergePieces) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(plan.THREADS, resident_blocks=8))

    def merge_vector(arrays: tuple[StridedArray, ...], cut: Cut, index: Scalar, in_a_row: Divisor) -> None:
        (values, totals, *targets), (row, vector) = arrays, in_a_row.divide(minimum(index, cut.vectors - 1))
        (batch, query, _), column = cut.task.locate_row(row), vector * plan.vec
        parts = Parts(plan.vec, cut.by_piece(values, row, column), cut.by_piece(totals, row, 0), cut.team)
        result, lse = (it[batch].moved(query, column) for it in targets)
        parts.merge_into(result, lse, index < cut.vectors)

    def merge_pieces(
        parts: StridedArray,
        part_totals: StridedArray,
        result: StridedArray,
        lse: StridedArray,
        balance: Balance,
        vectors: Divisor,
        lookers: Divisor,
    ) -> None:
        # The table and the lengths are final: the previous kernel admitted this one only after it had waited for them.
        _fence.acquire_global()
        cut = _cut_of_block(balance, vectors.value, lookers)
        block.enter()
        start = cut.first
        while start < cut.vectors:
            merge_vector((parts, part_totals, result, lse), cut, start + cut.team.vector_of(thread_index()), vectors)
            start += cut.apart

    others = {"balance": Balance(TileScheduler(), plan.keys), "vectors": Divisor(), "lookers": Divisor()}
    return Kernel(merge_pieces, block.plan, describe_arrays(plan) | others)
