"""A warp's sums of a band of weights times a few vectors, and their total over the warps that share K.

A lane multiplies the terms of one whole chunk of a row, since a product does not care about their order. So it loads
its terms of `x` as they lie, through L1: by cp.async, all SMs would queue at L2 for the same few lines,
which takes up to four times as long.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.decoding import pairs_of, values_of
from nbkern.kernels.gemm.gemv.norm import HeldRows
from nbkern.kernels.gemm.gemv.plan import LINE, Gemv
from nbkern.kernels.gemm.gemv.ring import Stage, Words
from nbkern.kernels.subtile import Subtile
from nbkern.tile import convert, float32, lane_index
from nbkern.tile.experimental import CHUNK, QUAD, Scalar, Scratch, SharedSlab, StridedMatrix, bind

_integer, _mma = bind("integer"), bind("mma")

Terms = tuple[Words, ...]  # of `x`, those that go with a lane's chunk, for each eight columns
Atoms = tuple[Words, ...]  # a strip's sums: an MMA's four for each eight columns


def load_terms(plan: Gemv, x: StridedMatrix | HeldRows, step: Scalar) -> tuple[Terms, ...]:
    """For each turn of the step."""
    first, count = step * plan.tiling.depth + lane_index() % QUAD * plan.chunk_terms, CHUNK // plan.dtype.itemsize
    own = x.with_adjacent_columns().moved(lane_index() // QUAD, first)

    def terms(row: int, start: int) -> Words:
        return sum((own.load_words(row, start + at, count) for at in range(0, plan.chunk_terms, count)), ())

    starts = range(0, plan.tiling.depth, QUAD * plan.chunk_terms)
    return tuple(tuple(terms(row, start) for row in range(0, plan.columns, LINE)) for start in starts)


@dataclass(frozen=True)
class Sums:
    """Where they are scaled, they lack the codes' unit."""

    plan: Gemv
    strips: tuple[Atoms, ...]

    @classmethod
    def zeros(cls, plan: Gemv) -> Sums:
        return cls(plan, (((convert(0.0, float32),) * 4,) * (plan.columns // LINE),) * plan.strips)

    def plus(self, stage: Stage, turns: tuple[Terms, ...]) -> Sums:
        strips = self.strips
        for turn, terms in enumerate(turns):
            strips = tuple(self._strip_plus(it, stage, 2 * at, turn, terms) for at, it in enumerate(strips))
        return replace(self, strips=strips)

    def _strip_plus(self, before: Atoms, stage: Stage, line: int, turn: int, terms: Terms) -> Atoms:
        plan = self.plan
        upper, lower = (self._pairs(stage, line + half, turn) for half in (0, 1))
        atoms = self.zeros(plan).strips[0] if plan.scales_sums else before
        for at in range(0, len(upper), 2):
            a = upper[at], lower[at], upper[at + 1], lower[at + 1]
            pairs = zip(atoms, terms, strict=True)
            atoms = tuple(_mma.multiply(atom, a, x[at : at + 2], depth=16, type=plan.dtype) for atom, x in pairs)
        if not plan.scales_sums:
            return atoms
        scales = [stage.scaling(line + half, turn).scale for half in (0, 1)]
        pairs = zip(before, atoms, strict=True)
        return tuple(tuple(old[at] + new[at] * scales[at // 2] for at in range(4)) for old, new in pairs)

    def _pairs(self, stage: Stage, line: int, turn: int) -> Words:
        """Of a lane's weights, in the order of their terms."""
        plan, chunk = self.plan, stage.chunk(line, turn)
        if not (packing := plan.packing):
            return chunk
        scaling = stage.scaling(line, turn)
        if plan.scales_sums:
            decode = values_of(packing.format, scaling.zero, plan.dtype, plan.unit)
        else:
            decode = pairs_of(packing, scaling, plan.dtype)
        places = map(packing.code_place, range(0, packing.chunk_terms, 2))
        return tuple(decode(chunk[word], shift) for word, shift in places)

    def lay_out(self, slab: SharedSlab) -> None:
        """By columns. In each, the rows of one weight follow those of the other."""
        plan = self.plan
        own = slab.moved(lane_index() % QUAD * 2 * plan.pitch + lane_index() // QUAD)
        for strip, atoms in enumerate(self.strips):
            for index, atom in enumerate(atoms):
                for at, value in enumerate(atom):
                    further, which = divmod(2 * strip + at // 2, plan.weights)
                    row, column = which * plan.tiling.rows + further * LINE, index * LINE + at % 2
                    own.store_run(column * plan.pitch + row, (value * plan.unit,))


@dataclass(frozen=True)
class _Totals(Subtile):
    """One element's sum with each weight."""

    def halves(self) -> tuple[Subtile, ...]:
        return tuple(Subtile.vector(self.row, self.column, (value,)) for value in self.values)


def total(plan: Gemv, slabs: Scratch, first_warp: Scalar, warps: Scalar, row: Scalar, column: Scalar) -> Subtile:
    """Of an element of the band, over the warps that share its K, in order."""
    values, sharing = [convert(0.0, float32)] * plan.weights, (1 << warps) - 1 << first_warp
    for warp in range(plan.warps):
        own = slabs[warp].moved(column * plan.pitch + row)
        parts = (own.read(which * plan.tiling.rows, 1)[0] for which in range(plan.weights))
        kept = (_integer.if_bit(sharing, part, 0.0, mask=1 << warp, type=float32) for part in parts)
        values = [value + part for value, part in zip(values, kept, strict=True)]
    return _Totals(row, column, ((0, 0),), tuple(values))
