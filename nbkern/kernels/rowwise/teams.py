"""Which row and which of its vectors each thread holds, and reductions over the threads of a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern import tile
from nbkern.kernels.rowwise.places import indices_of
from nbkern.kernels.rowwise.plan import Team
from nbkern.tile.experimental import WARP, Scalar

_RESIDENT_THREADS = 1024  # on an SM, at the least


@dataclass(frozen=True)
class Teams:
    plan: Team
    block: Any

    @classmethod
    def of(cls, plan: Team, resident_threads: int = _RESIDENT_THREADS) -> Teams:
        resident = resident_threads // plan.block_threads
        return cls(plan, tile.Block(warps=plan.block_threads // WARP, blocks_per_sm=resident, reducer=tile.Reducer()))

    def row(self, block: Scalar, x: Any) -> tuple[Scalar, ...]:
        return indices_of(block * self.plan.per_block + tile.thread_index() // self.plan.threads, x.shape[:-1])

    def columns(self, start: Scalar = 0) -> tuple[Scalar, ...]:
        """In vectors."""
        threads = self.plan.threads
        return tuple(start + step + tile.thread_index() % threads for step in range(0, self.plan.stretch, threads))

    def sum(self, values: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        threads = self.plan.threads
        return self.block.reducer.sum(values) if threads > WARP else tuple(tile.warp_sum(it, threads) for it in values)

    def max(self, value: Scalar) -> Scalar:
        threads = self.plan.threads
        return self.block.reducer.max(value) if threads > WARP else tile.warp_max(value, threads)
