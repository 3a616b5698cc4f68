"""Keeps the two largest of each four weights, and notes their places. A thread takes one span of a row."""

from typing import Any

from nbkern import tile
from nbkern.kernels.packed.fields import new_block, own_place
from nbkern.kernels.packed.plan import Compress
from nbkern.plan.packing import FIRST_TWO
from nbkern.tile import convert, int32, select, uint32, when
from nbkern.tile.experimental import Kernel, Scalar, as_kernel


def _first_kept(are_kept: list[Scalar], items: list[Scalar]) -> Scalar:
    """Two of the four are kept, so one of the first three is."""
    return select(are_kept[0], items[0], select(are_kept[1], items[1], items[2]))


def build(plan: Compress) -> Kernel:
    packing, kept = plan.packing, plan.packing.kept
    assert kept is not None
    sign = 1 << kept.bits - 1

    def magnitude(bits: Scalar) -> Scalar:
        """A NaN has the largest."""
        return select(bits < sign, bits, 2 * sign - bits) if kept.is_integer else bits & sign - 1

    def compress_span(weights: Any, values: Any, entries: Any, faults: Any) -> None:
        row, span = own_place(2 * values.shape[1] // packing.span)
        metadata = convert(FIRST_TWO, uint32)
        for at in range(0, packing.span, 4):
            first = span * packing.span + at
            four = [convert(weights[row, first + own], int32) for own in range(4)]
            sizes = list(map(magnitude, four))
            beaten = [
                [sizes[j] >= sizes[i] if j < i else sizes[j] > sizes[i] for j in range(4) if j != i] for i in range(4)
            ]
            are_kept = [sum(select(it, 1, 0) for it in by) < 2 for by in beaten]
            for index, order in enumerate((slice(None), slice(None, None, -1))):
                values[row, first // 2 + index] = _first_kept(are_kept[order], four[order])
                metadata ^= convert(_first_kept(are_kept[order], [0, 1, 2, 3][order]), uint32) << at + 2 * index
            with when((sum(select(it > 0, 1, 0) for it in sizes) > 2) & (not plan.prunes)):
                faults.atomic_max(0, 1)
        entries[packing.scale_place(row, span)] = metadata

    Weights, Values = tile.Input(kept.unsigned), tile.Output(kept.unsigned)
    Entries, Faults = tile.Output(packing.scale_dtype), tile.Output(int32, 1)

    @as_kernel(new_block())
    def compress(weights: Weights, values: Values, entries: Entries, faults: Faults) -> None:
        compress_span(weights, values, entries, faults)

    return compress
