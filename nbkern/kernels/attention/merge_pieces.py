"""Merges the pieces of the tasks that a `Balance` cut. A few blocks look at the end of each stretch."""

from dataclasses import replace

from nbkern.kernels.attention.balance import Balance, Place
from nbkern.kernels.attention.merge import describe_arrays
from nbkern.kernels.attention.parts import Parts
from nbkern.kernels.attention.plan import MergePieces
from nbkern.kernels.attention.tasks import TileScheduler
from nbkern.tile import block_index, thread_index
from nbkern.tile.experimental import BlockPlan, Divisor, Kernel, PlannedBlock, Scalar, StridedArray, StridedMatrix


def build(plan: MergePieces) -> Kernel:
    block = PlannedBlock(BlockPlan.uniform(plan.THREADS, resident_blocks=plan.BLOCKS_TO_A_TASK))
    threads, team = plan.THREADS, plan.BLOCKS_TO_A_TASK

    def by_piece(array: StridedArray, place: Place, row: Scalar, column: Scalar) -> StridedMatrix:
        first, last = place.gangs
        matrix = array[place.slot_of(first), 0, 0, 0].moved(row, column)
        return replace(matrix, rows=last - first + 1, row_stride=array.batch_strides[0] * place.balance.members.value)

    def merge_vector(arrays: tuple[StridedArray, ...], place: Place, row: Scalar, vector: Scalar) -> None:
        (values, totals, *targets), column = arrays, vector * plan.vec
        batch, query, _ = place.task().locate_row(row)
        parts = Parts(plan.vec, by_piece(values, place, row, column), by_piece(totals, place, row, 0))
        parts.merge_into(*(it[batch].moved(query, column) for it in targets))

    def merge_pieces(
        parts: StridedArray,
        part_totals: StridedArray,
        result: StridedArray,
        lse: StridedArray,
        balance: Balance,
        vectors: Divisor,
    ) -> None:
        block.enter()
        (wholes, length), worker = balance.before(balance.entries), block_index() // team
        end = (balance.members.divide(worker)[0] + 1) * balance.stretch
        if end < length:
            place = balance.at(worker, wholes + end)
            if place.gangs[0] == place.gang:
                count = place.task().queries * balance.scheduler.packed.value * vectors.value
                for index in range(block_index() % team * threads + thread_index(), count, team * threads):
                    row, vector = vectors.divide(index)
                    merge_vector((parts, part_totals, result, lse), place, row, vector)

    others = {"balance": Balance(TileScheduler(), plan.keys), "vectors": Divisor()}
    return Kernel(merge_pieces, block.plan, describe_arrays(plan) | others)
