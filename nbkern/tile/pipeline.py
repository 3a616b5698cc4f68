"""The pipeline whose stages are filled by TMA, or partly by cp.async, and tracked by mbarriers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nbkern.compiler import Cell, Scalar, bind, convert, debugging, shared_memory, when
from nbkern.plan.block import ANY_CLUSTER, MAX_CLUSTER, MBARRIER_BYTES, WARP
from nbkern.plan.dtypes import int32, uint32
from nbkern.plan.tiles import Tile
from nbkern.tile.arrays import located
from nbkern.tile.group_pipeline import EmptyGroupTile
from nbkern.tile.ring import JoinedSource, Ring, StageHandle
from nbkern.tile.shared import SharedSlab, SharedTile
from nbkern.tile.threads import cluster_blocks, elect_one, lane_index, sync_warp, thread_index, warp_index
from nbkern.tile.tma import GlobalBoxes, GlobalTiles
from nbkern.tile.waiting import wait_for_phase
from nbkern.tile.widening import NarrowTile

_cp_async, _fence, _mbarrier = bind("cp_async"), bind("fence"), bind("mbarrier")


@dataclass(frozen=True)
class Pipeline(Ring):
    barrier_offset: int
    cluster: int

    def initialise(self) -> None:
        for slot in range(self.plan.stages):
            stores = self.plan.storing_warps * (WARP if debugging() else 1)
            _mbarrier.init(self._full(slot), 1 + WARP * self.plan.copying_warps + stores)
            _mbarrier.init(
                self._empty(slot), self.plan.consumer_warps * self._fed_blocks * (WARP if debugging() else 1)
            )

    def acquire(self) -> EmptyStage:
        """The producer's next stage, once all its readers have released it. One thread then loads and commits.

        If the ring has copying warps, all their threads acquire, load and commit.
        """
        slot, lap = self._advance("producer")
        wait_for_phase(self._empty(slot), lap - 1, self.cluster)
        self._left_out.write(0)
        return EmptyStage(self, slot)

    def wait(self) -> FullStage:
        """The consumer's next stage, once its tiles have landed."""
        slot, lap = self._advance("consumer")
        wait_for_phase(self._full(slot), lap, self.cluster)
        if self.plan.copying_warps:  # without it, wgmma need not see what cp.async wrote
            _fence.shared_to_async()
        return FullStage(self, slot)

    def revisit(self) -> FullStage:
        """The stages that the consumer has waited for and still holds, a second time and in the same order."""
        return FullStage(self, self._advance("revisitor")[0])

    def skip(self, count: Scalar) -> None:
        """Move the consumer's place past stages that another consumer reads."""
        slots, laps = self._place("consumer")
        position = convert(slots.read() + count, uint32)
        slots.write(convert(position % self.plan.stages, int32))
        laps.write(laps.read() + convert(position // self.plan.stages, int32))

    def close(self) -> None:
        """The producer's last call. It keeps the block alive while others may still arrive on its barriers."""
        if self._most_fed_blocks > 1:
            with when(self._fed_blocks > 1):
                for _ in range(self.plan.stages):
                    self.acquire()
        if self.plan.copying_warps:
            _cp_async.commit()
            _cp_async.wait(pending=0)

    @property
    def _speaks(self) -> Scalar:
        """Whether this producer thread is the one that starts TMA's copies and counts their bytes."""
        warps = self.plan.copying_warps
        return elect_one() & (warp_index() % warps == 0) if warps else True

    def close_if_producer(self) -> None:
        slots, laps = self._place("producer")
        with when(slots.read() | laps.read() != 0):
            self.close()

    @property
    def _fed_blocks(self) -> Scalar:
        return cluster_blocks(self.cluster) if self.plan.multicast else 1

    @property
    def _most_fed_blocks(self) -> int:
        return (MAX_CLUSTER if self.cluster == ANY_CLUSTER else self.cluster) if self.plan.multicast else 1

    @property
    def _left_out(self) -> Cell:
        return Cell(f"{self.plan.name} bytes left out")

    def _full(self, slot: Scalar) -> Scalar:
        return shared_memory() + self.barrier_offset + slot * MBARRIER_BYTES

    def _empty(self, slot: Scalar) -> Scalar:
        return self._full(slot) + self.plan.stages * MBARRIER_BYTES


@dataclass(frozen=True)
class EmptyTile:
    """A tile of a stage that is being filled. It cannot be read."""

    _destination: SharedTile
    _ring: Pipeline
    _slot: Scalar

    def load(self, source: Any, *position: Any) -> None:
        """Start copying the tile of `source` whose first element is at (batch, row, column): by TMA, if it can be."""
        ring = self._ring
        source, batch, row, column = located(source, position, self._destination.tile, by_tma=True)
        if isinstance(source, JoinedSource):
            source.load_into(self, batch, row, column)
            return
        if isinstance(source, GlobalTiles):
            if source.access.sharing.blocks > ring._most_fed_blocks:
                raise TypeError("the source is shared within a cluster, so its pipeline must be a multicast one")
            with when(ring._speaks):
                source.load(self._destination, ring._full(self._slot), batch, row, column)
            left_out = source.bytes_left_out(row, column)
        elif threads := WARP * ring.plan.copying_warps:
            EmptyGroupTile(self._destination, threads, thread_index() % threads, True).load(source, batch, row, column)
            left_out = self._destination.tile.bytes
        else:
            raise TypeError("TMA cannot load from this source, and the pipeline has no copying warps")
        ring._left_out.write(ring._left_out.read() + left_out)

    def fill(self, narrow: NarrowTile) -> None:
        """By the ring's storing warps, which then publish the stage."""
        narrow.store(self._destination)
        _fence.shared_to_async()
        self._ring._left_out.write(self._ring._left_out.read() + self._destination.tile.bytes)

    def halves(self) -> tuple[EmptyTile, ...]:
        return tuple(replace(self, _destination=half) for half in self._destination.halves())

    def load_except(
        self, source: GlobalTiles, batch: tuple[Scalar, ...], row: Scalar, cleared: tuple[Scalar, ...], via: Pipeline
    ) -> None:
        """A whole warp loads the tile, waits for it, and zeroes some lines: line 32 i + lane where `cleared[i]` holds.

        `via` is a pipeline of one stage and no tiles, whose barrier tells the warp when the copy has landed.
        """
        tile, landed = self._destination.tile, via._full(0)
        with when(source.is_loader()):
            source.load(self._destination, landed, batch, row, 0)
        with when(elect_one()):
            _mbarrier.arrive_expecting(landed, tile.bytes)
        via.wait()
        for index, is_cleared in enumerate(cleared):
            line = index * WARP + lane_index()
            with when(is_cleared & (line < tile.lines)):
                self._destination.clear_line(line)
        _fence.shared_to_async()
        sync_warp()
        self._ring._left_out.write(self._ring._left_out.read() + tile.bytes)


@dataclass(frozen=True)
class EmptySlab:
    """A slab of a stage that is being filled. It cannot be read."""

    _destination: SharedSlab
    _ring: Pipeline
    _slot: Scalar

    def load(self, source: GlobalBoxes, corner: tuple[Scalar, ...]) -> None:
        """Start copying the box whose first element is at `corner`, innermost axis first."""
        source.load(self._destination, self._ring._full(self._slot), corner)
        self._ring._left_out.write(self._ring._left_out.read() - source.bytes)

    def store(self, values: tuple[Scalar, ...]) -> None:
        """By the thread that commits the stage."""
        self._destination.store_run(0, values)


@dataclass(frozen=True)
class EmptyStage(StageHandle):
    _ring: Pipeline

    def _offer(self, tile: SharedTile | SharedSlab) -> EmptyTile | EmptySlab:
        if isinstance(tile, SharedSlab):
            return EmptySlab(tile, self._ring, self._slot)
        return EmptyTile(tile, self._ring, self._slot)

    def commit(self) -> None:
        """Hand the stage over. It becomes full when all its tiles have landed."""
        ring = self._ring
        expected = sum(tile.bytes for _, tile in ring.plan.tiles if isinstance(tile, Tile)) - ring._left_out.read()
        with when(ring._speaks):
            _mbarrier.arrive_expecting(ring._full(self._slot), expected)
        if ring.plan.copying_warps:
            _cp_async.arrive_when_landed(ring._full(self._slot))

    def publish(self) -> None:
        """Each storing warp calls this once, with all its lanes, in place of `commit`."""
        sync_warp()
        _mbarrier.arrive(self._ring._full(self._slot), debugging() or lane_index() == 0)


@dataclass(frozen=True)
class FullStage(StageHandle):
    _ring: Pipeline

    def release(self) -> None:
        """Each consumer warp calls this once, with all its lanes, when it has read what it needs."""
        _fence.shared_to_async()  # an arrival does not wait for the warp's loads, and TMA's refill can overtake them
        self.release_unfenced()

    def release_unfenced(self) -> None:
        """For a stage that only wgmma reads, or that only threads fill."""
        sync_warp()
        self._signal(True)

    def _signal(self, active: Scalar) -> None:
        """One lane arrives for its warp. When debugging all do, because racecheck orders only the lanes that arrive."""
        barrier, blocks, lane = self._ring._empty(self._slot), self._ring._fed_blocks, lane_index()
        if (most := self._ring._most_fed_blocks) == 1:
            _mbarrier.arrive(barrier, (debugging() or lane == 0) & active)
        elif debugging():
            for rank in range(most):
                _mbarrier.arrive_in_block(barrier, rank, (rank < blocks) & active)
        else:
            _mbarrier.arrive_in_block(barrier, lane, (lane < blocks) & active)
