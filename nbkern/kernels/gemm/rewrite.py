"""Runs a user's function on a narrow tile of `b`, in place, since the tensor cores take only `a` from registers.

This is where a decoding step's few rows land after the swap. All the tile's warps share them, 16 bytes a thread.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.function import ElementFunction, Evaluation
from nbkern.kernels.gemm.plan import Gemm
from nbkern.kernels.gemm.plan.sm90 import HopperGemm
from nbkern.kernels.gemm.prologue import prefetch_terms
from nbkern.kernels.subtile import Subtile
from nbkern.tile import SharedTile, Tile, float32, int32, select, thread_index, uint32
from nbkern.tile.experimental import CHUNK, WARP, Parameter, Place, PlannedBlock, Scalar, Task, bind, elements

_fence, _memory = bind("fence"), bind("memory")


@dataclass(frozen=True)
class NoRewrite:
    def start(self, task: Task) -> NoRewrite:
        return self

    def of(self, b: SharedTile, step: Scalar) -> SharedTile:
        return b


@dataclass(frozen=True)
class Rewrite:
    """A kernel parameter. The function sees `b` transposed, so that K runs along its rows as it does in `a`."""

    function: ElementFunction
    tile: Tile
    role: Any  # whose warps multiply
    threads: int
    for_wgmma: bool
    terms: Scalar = Parameter(int32)

    @classmethod
    def describe(cls, plan: Gemm) -> Rewrite | NoRewrite:
        if plan.b.transform is None:
            return NoRewrite()
        function, role = ElementFunction.describe(plan.b.transform, float32), plan.block.roles[0].name
        tile, threads = Tile(plan.tiling.columns, plan.tiling.depth, plan.b.dtype), WARP * math.prod(plan.warps)
        return cls(function, tile, PlannedBlock(plan.block).role(role), threads, isinstance(plan, HopperGemm))

    def start(self, task: Task) -> Rewriting:
        """Reads the operands that are the same for all of the task's steps."""
        prefetch_terms(self.function, task, self.threads)
        first = task.column + self.origin()[0]
        return Rewriting(self, task, self.function.read_rows(task.batch, [first + line for line in self.lines]))

    def origin(self) -> tuple[Scalar, Scalar]:
        """This thread's first line, and its first term in each."""
        thread, chunks = thread_index() % self.threads, self.tile.columns // self.vec
        return thread // chunks, thread % chunks * self.vec

    @property
    def lines(self) -> range:
        """This thread's, counted from its first."""
        return range(0, self.tile.rows, self.threads * self.vec // self.tile.columns)

    @property
    def vec(self) -> int:
        return CHUNK // self.tile.dtype.itemsize


@dataclass(frozen=True)
class Rewriting:
    rewrite: Rewrite
    task: Task
    rows: tuple[tuple[Scalar, ...] | None, ...]  # for each operand that does not vary along K: this thread's values

    def of(self, b: SharedTile, step: Scalar) -> SharedTile:
        """The same tile, once all warps have rewritten it. What lies beyond the last term stays zero."""
        rewrite, task = self.rewrite, self.task
        origin, vec, dtype = rewrite.origin(), rewrite.vec, rewrite.tile.dtype
        chunks = [b.T.address_of(*origin, line) for line in rewrite.lines]
        values = (elements.unpack(_memory.load_shared_vector(chunk, count=4), dtype, vec) for chunk in chunks)
        subtile = Subtile(*origin, tuple((line, 0) for line in rewrite.lines), sum(values, ()))
        known = {index: [it for it in own for _ in range(vec)] for index, own in enumerate(self.rows) if own}
        place, left = Place(task.batch, task.column, task.k(step)), rewrite.terms - task.k(step) - origin[1]
        (result,) = Evaluation(rewrite.function, place, origin, known.keys()).results([subtile], known)
        for chunk, (_, vector) in zip(chunks, result.vectors(), strict=True):
            clipped = tuple(select(at < left, value, 0.0) for at, value in enumerate(vector))
            _memory.store_shared_vector(chunk, elements.pack(clipped, dtype), type=uint32, count=4)
        if rewrite.for_wgmma:
            _fence.shared_to_async()
        rewrite.role.sync()
        return b
