"""How much of its rows' heads one of Hopper's warpgroups takes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.attention.plan import HopperAttention
from nbkern.tile import Fragment, SharedTile, thread_index, warp_index
from nbkern.tile.experimental import WARP, WARPGROUP, PlannedBlock, Scalar, SharedSlab

_VEC = 4
_THREADS = WARP * WARPGROUP


def share_of(plan: HopperAttention, block: PlannedBlock) -> Whole | Half:
    return Half(plan, block) if plan.across > 1 else Whole(plan)


@dataclass(frozen=True)
class Whole:
    plan: HopperAttention

    first_column = 0

    def terms(self, queries_or_keys: SharedTile) -> SharedTile:
        return queries_or_keys.trimmed(self.plan.dim)

    def total(self, scores: Fragment) -> Fragment:
        return scores

    def columns(self, values: SharedTile) -> SharedTile:
        return values.trimmed(self.plan.value_dim)


@dataclass(frozen=True)
class Half:
    """Half the terms of each score, and half the result's columns."""

    plan: HopperAttention
    block: PlannedBlock

    @property
    def first_column(self) -> Scalar:
        return _side() * self.plan.own_columns

    def terms(self, queries_or_keys: SharedTile) -> SharedTile:
        return queries_or_keys.half_of_panels(_side())

    def total(self, scores: Fragment) -> Fragment:
        """The sides swap their sums half at a time, since room for all would cost a stage of keys.

        Each writes where it last read, so one barrier serves a swap.
        """
        own, theirs = scores.registers, []
        for turn, part in enumerate((own[: len(own) // 2], own[len(own) // 2 :])):
            written, read = self._slot(_side() ^ turn), self._slot(_side() ^ turn ^ 1)
            for first in range(0, len(part), _VEC):
                written.store_run(first * _THREADS, part[first:][:_VEC])
            self.block.role("consumer").sync()
            theirs += [it for first in range(0, len(part), _VEC) for it in read.read(first * _THREADS, _VEC)]
        return replace(scores, registers=tuple(a + b for a, b in zip(own, theirs, strict=True)))

    def columns(self, values: SharedTile) -> SharedTile:
        return values.column_part(_side(), self.plan.own_columns)

    def _slot(self, index: Scalar) -> SharedSlab:
        slab: SharedSlab = self.block.scratch("scores")[index]
        return slab.moved(thread_index() % _THREADS * _VEC)


def _side() -> Scalar:
    return warp_index() // WARPGROUP
