"""The pipeline that a whole block fills with cp.async and then reads, with one block barrier a step and no mbarrier.

    ring.restart();  fill `ring.lookahead` stages;  then each step:  stage = ring.wait();  read `stage`;  fill one more

The barrier in `wait` also shows that the previous stage has been read, so that stage is the one refilled.
Only a ring of one stage needs a second barrier.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbkern.compiler import Scalar, bind, maximum, minimum, select, when
from nbkern.plan.block import WARP
from nbkern.plan.tiles import CHUNK, SWIZZLE_ROWS
from nbkern.tile.arrays import located
from nbkern.tile.elements import from_lane
from nbkern.tile.ring import JoinedSource, Ring, StageHandle
from nbkern.tile.shared import SharedTile
from nbkern.tile.threads import lane_index, sync_block, thread_index

_cp_async = bind("cp_async")


class LineSource:
    """A source that already knows which rows this thread copies."""

    @property
    def columns(self) -> Scalar:
        raise NotImplementedError

    def line_at(self, further: int, column: Scalar) -> tuple[Scalar, Scalar]:
        """The address of an element, `further` rows below this thread's first, and whether its row exists."""
        raise NotImplementedError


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
    _thread: Scalar  # this one's number among them
    _needed: Scalar

    def load(self, source: Any, *position: Any, is_read: Callable[[Scalar], Scalar] | None = None) -> None:
        """Start copying this thread's chunks. The host found that the source's `aligned_major` is the tile's.

        `is_read` says which of the tile's lines are read rather than zeroed, instead of all those inside the matrix.
        """
        source, batch, row, column = located(source, position, self._destination.tile, by_tma=False)
        if isinstance(source, JoinedSource):
            source.load_into(self, batch, row, column)
            return
        if isinstance(source, LineSource):
            start = self._destination.tile.along_and_across(row, column)[0] + self._first_chunk()[0]
            self._copy(source.columns - start, lambda line: source.line_at(line, start))
            return
        tile = self._destination.tile
        lines = (source[batch] if tile.major == "row" else source[batch].T).with_adjacent_columns()
        (start_along, start_line), (along, first_line) = tile.along_and_across(row, column), self._first_chunk()
        lines = lines.moved(start_line + first_line, start_along + along)

        def chunk_at(line: int) -> tuple[Scalar, Scalar]:
            return lines.address(line, 0), is_read(first_line + line) if is_read else lines.has_row(line)

        self._copy(lines.adjacent, chunk_at, lines.has_cheap_addresses)

    def by_enough_threads(self) -> EmptyGroupTile:
        """For a tile that may have fewer chunks than there are threads."""
        threads = min(self._threads, self._destination.tile.bytes // CHUNK)
        return EmptyGroupTile(
            self._destination, threads, self._thread % threads, self._needed & (self._thread < threads)
        )

    def gather(self, line_at: Callable[[Scalar], tuple[Scalar, Scalar]], length: Scalar) -> None:
        """The same from lines that lie anywhere: `line_at` gives a line's address, and whether it is read or zeroed."""
        along, first_line = self._first_chunk()

        def chunk_at(line: int) -> tuple[Scalar, Scalar]:
            address, is_read = line_at(first_line + line)
            return address + along * self._destination.tile.dtype.itemsize, is_read

        self._copy(length - along, chunk_at)

    def gather_by_lanes(self, line_at: Callable[[Scalar], tuple[Scalar, Scalar]], length: Scalar) -> None:
        """For lines that are costly to find. Each lane finds one of its warp's, and passes it to those that copy it."""
        tile, (along, first_line) = self._destination.tile, self._first_chunk()
        together, apart = WARP // self._chunks, self._threads // self._chunks  # lines of a warp's turn; of the block's
        own = first_line // together * together + lane_index() // together * apart + lane_index() % together
        found = [line_at((own + first) % tile.lines) for first in range(0, tile.lines, self._threads)]
        addresses = [select(is_read, address, 0) for address, is_read in found]

        def chunk_at(line: int) -> tuple[Scalar, Scalar]:
            lane = line % self._threads // apart * together + first_line % together
            address = from_lane(addresses[line // self._threads], lane)
            return address + along * tile.dtype.itemsize, address != 0

        self._copy(length - along, chunk_at, branches=False)

    @property
    def _chunks(self) -> int:
        """In a line."""
        tile = self._destination.tile
        chunks = tile.line_length * tile.dtype.itemsize // CHUNK
        at_once = self._threads // chunks  # lines; `SharedTile.address_of` needs them to keep step with the swizzle
        is_in_step = at_once % SWIZZLE_ROWS == 0 or at_once.bit_count() == 1
        if self._threads % chunks or tile.lines * chunks % self._threads or not is_in_step:
            raise TypeError(
                f"{self._threads} threads cannot share the copy of {tile}: at {CHUNK} bytes each, they must cover "
                f"1, 2, 4 or a multiple of {SWIZZLE_ROWS} whole lines, and the tile in whole turns"
            )
        return chunks

    def _first_chunk(self) -> tuple[Scalar, Scalar]:
        """This thread's place along the lines, and its first line."""
        per_chunk = CHUNK // self._destination.tile.dtype.itemsize
        return self._thread % self._chunks * per_chunk, self._thread // self._chunks

    def _copy(self, left: Scalar, chunk_at: Callable[[int], tuple[Scalar, Scalar]], branches: bool = True) -> None:
        """If it `branches` for chunks that are cut short, the others take fewer instructions but more registers.

        `left` is how many elements a line has from this thread's chunk on.
        """
        tile, first = self._destination.tile, self._first_chunk()
        size, mine = tile.dtype.itemsize, range(0, tile.lines, self._threads // self._chunks)
        places = [self._destination.address_of(*tile.position(*first), *tile.position(0, line)) for line in mine]
        if not branches:
            valid = minimum(maximum(left, 0), CHUNK // size) * size
            for line, place in zip(mine, places, strict=True):
                address, is_read = chunk_at(line)
                _cp_async.copy(place, address, select(is_read, valid, 0), self._needed)
            return
        is_cut = (left > 0) & (left < CHUNK // size)
        for line, place in zip(mine, places, strict=True):
            address, is_read = chunk_at(line)
            _cp_async.copy_whole(place, address, ~(is_read & (left > 0)), self._needed & ~is_cut)
        with when(is_cut):
            for line, place in zip(mine, places, strict=True):
                address, is_read = chunk_at(line)
                _cp_async.copy(place, address, select(is_read, left * size, 0), self._needed)


@dataclass(frozen=True)
class EmptyGroup(StageHandle):
    _ring: GroupPipeline
    _needed: Scalar

    def _offer(self, tile: SharedTile) -> EmptyGroupTile:
        return EmptyGroupTile(tile, self._ring.threads, thread_index(), self._needed)

    def commit(self) -> None:
        _cp_async.commit()


@dataclass(frozen=True)
class FullGroup(StageHandle):
    def release(self) -> None:
        """The ring's next barrier does it."""
