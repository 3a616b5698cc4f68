"""Takes a product's finished tiles: runs its epilogue, if it has one, and hands each result to a writer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nbkern.kernels.gemm.results.distances import DistanceEncoder
from nbkern.kernels.gemm.results.epilogue import Epilogue
from nbkern.kernels.gemm.results.normalizer import Normalizer
from nbkern.kernels.gemm.results.streamed import Prefetcher
from nbkern.kernels.subtile import Subtile
from nbkern.tile import Fragment, minimum, when
from nbkern.tile.experimental import FullStage, GlobalTiles, Pipeline, Place, Scalar, Task, TmaWriter, Written


@dataclass(frozen=True)
class StagedOperands:
    """A kernel parameter: operands whose tiles TMA brings while the mainloop runs. Each consumer has its own stage."""

    ring: Pipeline
    sources: tuple[GlobalTiles, ...]
    step: int  # by which the tile before is sure to have left its stage, or is about to

    def load(self, task: Task, step: Scalar) -> None:
        with when((step == minimum(self.step, task.steps - 1)) & ~task.is_partial):
            empty = self.ring.acquire()
            for (name, _), source in zip(self.ring.plan.tiles, self.sources, strict=True):
                getattr(empty, name).load(source, task.batch, task.row, task.column)
            empty.commit()


@dataclass(frozen=True)
class Results:
    """A kernel parameter."""

    writers: tuple[Any, ...]  # a DirectWriter, TmaWriter or RowWriter for each target
    targets: tuple[Any, ...]
    epilogue: Epilogue | None = None
    staged: StagedOperands | None = None
    normalizer: Normalizer | DistanceEncoder | None = None
    streamed: Prefetcher | None = None

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.targets + (self.staged.sources if self.staged else ())

    def load_operands(self, task: Task, step: Scalar) -> None:
        """The producer calls it after each step's loads."""
        if self.staged:
            self.staged.load(task, step)
        if self.streamed:
            self.streamed.load(task, step)

    def expect(self, task: Task) -> None:
        """Each consumer warp calls it as it starts a task."""
        if epilogue := self.epilogue:
            epilogue.function.prefetch(self._place(task), epilogue.tiling.rows, epilogue.tiling.columns)

    def start(self, product: Any) -> Any:
        """A normalizer and a stream need the registers of the sums that they are done with."""
        return product.from_zeros() if self.normalizer or self.streamed else product

    def skip(self) -> None:
        """For another consumer's task."""
        if self.staged:
            self.staged.ring.skip(1)

    def write(self, sums: Any, place: Place) -> None:
        place = self._place(place)
        if self.epilogue and self.epilogue.plan.forks and isinstance(self.writers[0], TmaWriter):
            stage: FullStage | None = self.staged.ring.wait() if self.staged else None
            self.writers[0].write_together(partial(self.epilogue.forked, sums, place, stage), self.targets, place)
            if stage:
                stage.release()
        else:
            self._store(self._finished(sums, place), place)

    def hold(self, sums: Fragment, place: Place) -> Any:
        """Like `write`, but a writer may keep the tile, to write it during the next."""
        if not self._can_hold:
            self.write(sums, place)
            return Written()
        (writer,), (target,), place, epilogue = self.writers, self.targets, self._place(place), self.epilogue
        if epilogue and epilogue.plan.is_light and not writer.defers:
            writer.write_made(epilogue.maker(sums, place), target, place)
            return Written()
        return writer.hold(self._whole_tiles(sums, place)[0] if epilogue else sums, target, place)

    def hold_nothing(self) -> Any:
        return self.writers[0].hold_nothing(self.targets[0]) if self._can_hold else Written()

    def close(self) -> None:
        for writer in self.writers[:1]:  # its wait covers the others' stores too
            writer.close()

    def _finished(self, sums: Any, place: Place) -> Iterable[list[Any]]:
        """Piece by piece, what goes to each target."""
        if self.epilogue is None:
            return [[sums]]
        return [self._whole_tiles(sums, place)] if self._takes_whole_tiles else self.epilogue.pieces(sums, place)

    def _store(self, pieces: Iterable[list[Any]], place: Place) -> None:
        for piece in pieces:
            for writer, target, values in zip(self.writers, self.targets, piece, strict=True):
                writer.write(values, target, place)

    @property
    def _can_hold(self) -> bool:
        return len(self.writers) == 1 and isinstance(self.writers[0], TmaWriter)

    @property
    def _takes_whole_tiles(self) -> bool:
        return bool(self.staged or self.normalizer or any(isinstance(writer, TmaWriter) for writer in self.writers))

    def _place(self, place: Place) -> Place:
        """Of the results, which are narrower than the sums if the epilogue takes two."""
        return place.moved_to(place.column // self.epilogue.plan.sums if self.epilogue else place.column)

    def _whole_tiles(self, sums: Fragment, place: Place) -> list[Fragment]:
        """Each piece is rounded as soon as it is made, which frees half of its registers."""
        assert self.epilogue is not None
        plan, layout = self.epilogue.plan, self.epilogue.each_of(sums)[0].layout
        stage: FullStage | None = self.staged.ring.wait() if self.staged else None
        unrounded = self.epilogue.function.dtype
        dtypes = (unrounded,) if self.normalizer else plan.stored_dtypes

        def as_fragment(subtile: Subtile, dtype: Any) -> Fragment:
            width = layout.warp_columns * len(subtile.values) // layout.elements
            return Fragment(replace(layout, warp_columns=width), unrounded, subtile.values).to(dtype).pinned()

        pieces = [list(map(as_fragment, subtiles, dtypes)) for subtiles in self.epilogue.pieces(sums, place, stage)]
        if stage:
            stage.release()
        tiles = [Fragment.side_by_side(parts) for parts in zip(*pieces, strict=True)]
        return [self.normalizer.finish(tiles[0], place, self.epilogue.columns)] if self.normalizer else tiles
