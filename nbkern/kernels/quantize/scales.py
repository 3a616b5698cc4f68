"""From magnitudes to scales.

Some elements' *claim* is the bits of the scale that they alone would get, or 0 if they are all zero. Compared as
integers, with NaN above all others, the largest claim on a block is the block's. So no order of threads changes it.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from nbkern.kernels.quantize.arithmetic import scale_for
from nbkern.kernels.quantize.cells import Place
from nbkern.kernels.quantize.plan import LANE_BITS, Quantize
from nbkern.tile import float32, int32, maximum, select, sync_block, thread_index, when
from nbkern.tile.experimental import DType, PlannedBlock, StridedArray, Value, elements, reinterpret


def claim_of(magnitude: Value, target: DType) -> Value:
    bits = reinterpret(scale_for(magnitude, target), int32)
    return select(magnitude == 0, 0, bits & 0x7FFFFFFF)  # a NaN may have a sign


@dataclass(frozen=True)
class Claims:
    """One for each of a thread's scales."""

    plan: Quantize
    bits: tuple[Value, ...]

    def over_lanes(self) -> Claims:
        """Of the team's members in this warp."""
        claims = self.bits
        for mask in (1 << bit for bit in self.plan.member_bits if bit < LANE_BITS):
            claims = tuple(maximum(claim, elements.exchange(claim, mask)) for claim in claims)
        return Claims(self.plan, claims)

    def over_team(self, block: PlannedBlock) -> Claims:
        claims = self.over_lanes().bits
        if warp_bits := [(0, 1 << bit) for bit in self.plan.member_bits if bit >= LANE_BITS]:
            shared, width, thread = block.scratch("claims")[0], min(len(claims), 4), thread_index()
            starts = range(0, len(claims), width)
            for start in starts:
                shared.store_run(start * self.plan.threads + thread * width, claims[start : start + width])
            sync_block()
            for mask in [sum(bits) for bits in itertools.product(*warp_bits)][1:]:
                vectors = [shared.read(start * self.plan.threads + (thread ^ mask) * width, width) for start in starts]
                claims = tuple(map(maximum, claims, itertools.chain(*vectors)))
        return Claims(self.plan, claims)

    def submit(self, place: Place, largest: StridedArray) -> None:
        with when(place.leads_team):
            for (matrix, *at), claim in zip(place.per_scale(largest), self.bits, strict=True):
                elements.raise_atomically(matrix.address(*at), claim, matrix.contains(*at))

    def scales(self) -> tuple[Value, ...]:
        return tuple(select(claim == 0, 1.0, reinterpret(claim, float32)) for claim in self.bits)


def load_claims(place: Place, largest: StridedArray) -> Claims:
    return Claims(place.plan, tuple(matrix.load(*at) for matrix, *at in place.per_scale(largest)))
