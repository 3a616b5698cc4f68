"""The pipeline that a whole block fills with cp.async and then reads, with one block barrier a step and no mbarrier.

    ring.restart();  fill `ring.lookahead` stages;  then each step:  stage = ring.wait();  read `stage`;  fill one more

The barrier in `wait` also shows that the previous stage has been read, so that stage is the one refilled.
Only a ring of one stage needs a second barrier.
"""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import Scalar, bind, select, when
from nbkern.plan.tiles import CHUNK
from nbkern.tile.ring import Ring, StageHandle
from nbkern.tile.shared import SharedTile
from nbkern.tile.strided import StridedArray
from nbkern.tile.threads import sync_block, thread_index

_cp_async = bind("cp_async")


@dataclass(frozen=True)
class GroupPipeline(Ring):
    threads: int

    @property
    def lookahead(self) -> int:
        return max(self.plan.stages - 1, 1)

    def restart(self) -> None:
        """Begin a new run of steps, once all threads are done with the last."""
        sync_block()
        for end in ("producer", "consumer"):
            self._place(end)[0].write(0)

    def acquire(self, needed: Scalar = True) -> EmptyGroup:
        """The next stage to fill. Past the last step it is not `needed`, but must still be committed."""
        if self.plan.stages == 1:
            sync_block()
        return EmptyGroup(self, self._advance("producer")[0], needed)

    def wait(self) -> FullGroup:
        _cp_async.wait(pending=self.lookahead - 1)
        sync_block()
        return FullGroup(self, self._advance("consumer")[0])


@dataclass(frozen=True)
class EmptyGroupTile:
    _destination: SharedTile
    _threads: int
    _needed: Scalar

    def load(self, source: StridedArray, batch: tuple[Scalar, ...], row: Scalar, column: Scalar) -> None:
        """Start copying this thread's chunks. The host found that the source's `aligned_major` is the tile's."""
        tile = self._destination.tile
        size, chunks = tile.dtype.itemsize, tile.line_length * tile.dtype.itemsize // CHUNK
        if self._threads % chunks or tile.lines * chunks % self._threads or source.access.dtype.itemsize != size:
            raise TypeError(f"{self._threads} threads cannot share the copy of {tile} from {source.access.dtype}")
        first_line, along = thread_index() // chunks, thread_index() % chunks * (CHUNK // size)
        lines = (source[batch] if tile.major == "row" else source[batch].T).with_adjacent_columns()
        start_along, start_line = tile.along_and_across(row, column)
        lines = lines.moved(start_line + first_line, start_along + along)
        mine = range(0, tile.lines, self._threads // chunks)
        places = [self._destination.address_of(*tile.position(along, first_line), *tile.position(0, at)) for at in mine]
        is_cut = (lines.columns > 0) & (lines.columns < CHUNK // size)  # a line ends within this thread's chunk
        for line, place in zip(mine, places, strict=True):
            _cp_async.copy_whole(place, lines.address(line, 0), ~lines.contains(line, 0), self._needed & ~is_cut)
        with when(is_cut):
            for line, place in zip(mine, places, strict=True):
                valid = select(line < lines.rows, lines.columns * size, 0)
                _cp_async.copy(place, lines.address(line, 0), valid, self._needed)


@dataclass(frozen=True)
class EmptyGroup(StageHandle):
    _ring: GroupPipeline
    _needed: Scalar

    def _offer(self, tile: SharedTile) -> EmptyGroupTile:
        return EmptyGroupTile(tile, self._ring.threads, self._needed)

    def commit(self) -> None:
        _cp_async.commit()


@dataclass(frozen=True)
class FullGroup(StageHandle):
    def release(self) -> None:
        """The ring's next barrier does it."""
