"""Split K within one launch: a cluster's blocks share a tile's steps, and add their sums through shared memory.

It needs no second kernel and no scratch, and writes a result of any strides in place. Only grouped products take it
unasked, since they have no other way to split K: over 668 bf16 shapes on an H100, it added nothing in the mean to the
best of the other schedules.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any

from nbkern.kernels.gemm.batches.grouped import GroupedSchedule
from nbkern.kernels.gemm.plan.cluster_split import ClusterSplitGemm
from nbkern.kernels.gemm.results import Results
from nbkern.kernels.subtile import Subtile
from nbkern.tile import (
    Fragment,
    block_index,
    bool_,
    convert,
    device_function,
    lane_index,
    maximum,
    minimum,
    select,
    warp_index,
)
from nbkern.tile.experimental import (
    WARP,
    Place,
    PlannedBlock,
    PlannedSchedule,
    Scalar,
    SharedSlab,
    StridedArray,
    Task,
    Written,
    bind,
    ceil_div,
    cluster_rank,
)

_cluster = bind("cluster")

VEC = ClusterSplitGemm.VEC
_IN_FLIGHT = 16  # vectors that a thread asks the cluster for at a time; more would spill


def split_parameters(plan: ClusterSplitGemm, results: Results) -> dict[str, Any]:
    """Those of the kernel's that differ. `results` store straight from registers."""
    writers, epilogue = (
        tuple(replace(it, vectorized=bool(plan.vector_major)) for it in results.writers),
        results.epilogue,
    )
    if plan.vector_major == "column":
        writers = (_ColumnWriter(),) * len(writers)
        if epilogue:  # a thread then has single columns, odd ones too
            function = epilogue.function
            single = replace(function.plan, operands=tuple(it and replace(it, vec=1) for it in function.plan.operands))
            epilogue = replace(epilogue, function=replace(function, plan=single))
    return {
        "results": SplitResults(writers, results.targets, epilogue, plan=plan),
        "schedule": (SplitSchedule if plan.batching.is_static else SplitGroups)(plan.tiling, blocks=plan.blocks),
    }


@dataclass(frozen=True)
class Share(Task):
    """A block's steps of its cluster's tile. With too few to go round, a block repeats the last and is not counted."""

    counted: Scalar  # of the cluster's blocks, the first so many


@dataclass(frozen=True)
class SplitSchedule(PlannedSchedule):
    """A cluster for each tile, and so one task for each block."""

    blocks: int = field(kw_only=True)

    def cursor(self) -> Any:
        return _Once(self, self.place(block_index() // self.blocks, 0), convert(True, bool_))


@dataclass(frozen=True)
class SplitGroups(GroupedSchedule):
    """A cluster for each tile that the groups could have. Those left over have no task."""

    blocks: int = field(kw_only=True)

    def cursor(self) -> Any:
        tiles = self.cursor_at(block_index() // self.blocks)
        return _Once(self, tiles.item, tiles.more)


@dataclass(frozen=True)
class _Once:
    schedule: SplitSchedule | SplitGroups
    place: Place
    more: Scalar

    @property
    def item(self) -> Share:
        schedule, blocks, place = self.schedule, self.schedule.blocks, self.place
        rank, each, further = cluster_rank(blocks), schedule.steps // blocks, schedule.steps % blocks
        first = minimum(rank * each + minimum(rank, further), schedule.steps - 1)
        steps, counted = maximum(select(rank < further, each + 1, each), 1), minimum(schedule.steps, blocks)
        corner = place.batch, place.row, place.column
        return Share(*corner, first, steps, schedule.tiling.depth, False, 0, counted, end=place.end)

    def following(self) -> _Once:
        return replace(self, more=convert(False, bool_))


@dataclass(frozen=True)
class SplitResults(Results):
    """The tile's vectors are dealt out to the cluster's warps. Each adds up its own in the order of the blocks' ranks.

    The cluster's barrier counts all threads that have not exited, so the producers must do no more than load.
    """

    plan: ClusterSplitGemm = field(kw_only=True)

    def hold(self, sums: Fragment, place: Any) -> Written:
        block = PlannedBlock(self.plan.block)
        block.role("consumer").sync()  # no product reads the ring any more, and all its loads have landed
        slab = block.pipeline("operands").reused_as(self.plan.sums)
        self._lay_out(sums, slab)
        _cluster.meet()
        _finish_slice(self, slab, place)
        return Written()

    def close(self) -> None:
        """A block's shared memory must outlive the others' reads."""
        _cluster.meet()

    @property
    def rounds(self) -> int:
        return ceil_div(self._vectors, _IN_FLIGHT // self.plan.blocks)

    def finish_round(self, slab: SharedSlab, number: Scalar, share: Share) -> None:
        """Its epilogues all run before any store, which their operands' loads could not pass."""
        count, warps = ceil_div(self._vectors, self.rounds), math.prod(self.plan.warps)
        totals = [self._total(slab, (number * count + at) * warps + warp_index(), share) for at in range(count)]
        self._store([piece for total in totals for piece in self._finished(total, share)], share)

    @property
    def _vectors(self) -> int:
        """That each thread finishes."""
        return ceil_div(self.plan.sum_registers, VEC * self.plan.blocks)

    def _lay_out(self, sums: Fragment, slab: SharedSlab) -> None:
        pitch, (first_row, first_column) = self.plan.pitch, sums.origin()
        if self.plan.vector_major == "column":
            own, whole = slab.moved(first_column * pitch + first_row), Subtile.of(sums)
            for (row, column), value in zip(whole.offsets, whole.values, strict=True):
                own.store_run(column * pitch + row, (value,))
        else:
            own = slab.moved(first_row * pitch + first_column)
            for (row, column), pair in sums.vectors():
                own.store_run(row * pitch + column, pair)

    def _total(self, slab: SharedSlab, index: Scalar, share: Share) -> Subtile:
        """This lane's vector, of the block's `index`-th run of 32. What lies beyond the result's edge is not read."""
        plan, (lines, length) = self.plan, self.plan.lines
        at = ((index * plan.blocks + cluster_rank(plan.blocks)) * WARP + lane_index()) * VEC
        line, along = at // length, at % length
        row, column = (along, line) if plan.vector_major == "column" else (line, along)
        rest = share.matrix_of(self.targets[0]).moved(share.row, share.column)
        row = select(line < lines, row, rest.rows)  # the last round may overshoot the tile
        vector, is_inside = slab.moved(line * plan.pitch + along), (row < rest.rows) & (column < rest.columns)
        parts = [vector.read_in_block(rank, is_inside & (rank < share.counted)) for rank in range(plan.blocks)]
        values = tuple(functools.reduce(operator.add, terms) for terms in zip(*parts, strict=True))
        if plan.vector_major == "column":
            return Subtile(row, column, tuple((down, 0) for down in range(VEC)), values)
        return Subtile.vector(row, column, values)


@device_function
def _finish_slice(results: SplitResults, slab: SharedSlab, share: Share) -> None:
    for number in range(results.rounds):
        results.finish_round(slab, number, share)


@dataclass(frozen=True)
class _ColumnWriter:
    """Stores neighbours in a column, where the host found that the target's transpose has such vectors."""

    def write(self, sums: Subtile, target: StridedArray, place: Place) -> None:
        matrix = target[place.batch].T.with_adjacent_columns()
        matrix.store_run(place.column + sums.column, place.row + sums.row, sums.values)
