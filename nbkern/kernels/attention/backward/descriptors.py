"""What the producer tells the consumers of a task or a step, so that they keep none of it in their scarce registers."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.attention.blocks import KeyBlock, Summary
from nbkern.kernels.attention.tasks import Task, TileScheduler
from nbkern.tile import convert, int32
from nbkern.tile.experimental import EmptyStage, FullStage, Scalar, Scratch

_VEC = 4


@dataclass(frozen=True)
class _DescribedBlock(KeyBlock):
    """The producer has made its tests, since a consumer's exponentials would wait for them."""

    tests: tuple[Scalar, Scalar]

    @property
    def meets_window(self) -> Scalar:
        return self.tests[0] != 0

    @property
    def meets_mask(self) -> Scalar:
        return self.tests[1] != 0


@dataclass(frozen=True)
class StepDescriptor:
    task: Task  # less its first key and its range of used keys, which only loads need
    block: KeyBlock
    has_more: Scalar  # a task has a step, or a step has a next one

    @property
    def pair(self) -> tuple[Task, KeyBlock]:
        return self.task, self.block


@dataclass(frozen=True)
class StepDescriptors:
    """One for each stage of a pipeline. They lie apart from its tiles, whose alignment would waste room."""

    slabs: Scratch
    keys: int  # of a block

    def write(self, stage: EmptyStage, task: Task, block: KeyBlock, has_more: Scalar) -> None:
        """By the thread that commits the stage."""
        meets_mask = block.entries is not None and block.meets_mask
        vectors = (
            (block.index, block.meets_window, meets_mask, task.diagonal),
            (task.keys, task.queries, task.first_query, has_more),
            (task.tile, task.group, *task.batch),
        )
        for index, vector in enumerate(vectors):
            stage.beside(self.slabs).store_run(index * _VEC, tuple(convert(value, int32) for value in vector))

    def write_slot(self, stage: EmptyStage, slot: Scalar) -> None:
        """Of a task, for its partial sums."""
        stage.beside(self.slabs).store_run(3 * _VEC, (convert(slot, int32),))

    def read_slot(self, stage: FullStage) -> Scalar:
        return stage.beside(self.slabs).read(3 * _VEC, 1)[0]

    def write_end(self, stage: EmptyStage) -> None:
        """It reads as a task with no queries."""
        stage.beside(self.slabs).store_run(_VEC, (0,) * _VEC)

    def read(self, stage: FullStage, scheduler: TileScheduler, summary: Summary | None = None) -> StepDescriptor:
        vectors = (stage.beside(self.slabs).read(start, _VEC) for start in range(0, 3 * _VEC, _VEC))
        (index, window, mask, diagonal), (keys, queries, first_query, has_more), (tile, group, *batch) = vectors
        task = Task(scheduler, tuple(batch), group, tile, 0, first_query, queries, 0, keys, diagonal, (0, keys))
        entries = None if summary is None else summary.entries_of(task)
        return StepDescriptor(
            task, _DescribedBlock(self.keys, index, 0, (0, 0), entries, (window, mask)), has_more != 0
        )
