"""The part of a level that a stage holds in shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkern.kernels.deformable.levels import Level
from nbkern.kernels.deformable.plan import LISTED_LEVELS, ROUND, Windowed
from nbkern.kernels.deformable.samples import CORNERS, Channels, Sample, of_point
from nbkern.tile import convert, int32, maximum, minimum, select, thread_index, uint32
from nbkern.tile.experimental import (
    WARP,
    GlobalBoxes,
    Parameter,
    Scalar,
    SharedSlab,
    from_lane,
    over_lanes,
    pick,
    sum_over_lanes,
)

_FEWEST_HITS = 12  # among a warp's probes, for a window to be worth loading


@dataclass(frozen=True)
class Windows:
    """A kernel parameter: each level's tensor map, and the size of its box."""

    sources: tuple[GlobalBoxes, ...] = (GlobalBoxes(),) * LISTED_LEVELS
    heights: tuple[Scalar, ...] = (Parameter(int32),) * LISTED_LEVELS
    widths: tuple[Scalar, ...] = (Parameter(int32),) * LISTED_LEVELS

    def source(self, level: Level) -> GlobalBoxes:
        maps, sizes = zip(*((source.map, source.bytes) for source in self.sources), strict=True)
        return GlobalBoxes(pick(maps, level.index), pick(sizes, level.index))

    def around(self, probe: Sample, level: Level) -> Window:
        """Each lane has one of a tile's samples. The window is centred on those near the middle lane's."""
        height, width, exists = pick(self.heights, level.index), pick(self.widths, level.index), probe.corners != 0
        middle = _middle_lane(exists)
        row, column = from_lane(probe.row, middle), from_lane(probe.column, middle)
        is_near = exists & (abs(probe.row - row) < height) & (abs(probe.column - column) < width)
        near = maximum(_count(is_near), 1)

        def start(mine: Scalar, middle: Scalar, size: Scalar, limit: Scalar) -> Scalar:
            centre = middle + (sum_over_lanes(select(is_near, mine - middle, 0)) + near // 2) // near
            return maximum(minimum(centre + 1 - size // 2, limit + 1 - size), -1)  # one pixel of border at most

        top, left = start(probe.row, row, height, level.height), start(probe.column, column, width, level.width)
        window = Window(top, left, height, width)
        return replace(window, height=select(_count(window.holds(probe)) >= _FEWEST_HITS, height, 1))


def _count(test: Scalar) -> Scalar:
    return sum_over_lanes(convert(test, int32))


def _middle_lane(exists: Scalar) -> Scalar:
    """Of those whose sample exists."""
    lane = thread_index() % WARP
    return over_lanes(minimum, select(exists, lane ^ WARP // 2, WARP)) ^ WARP // 2


@dataclass(frozen=True)
class Window:
    top: Scalar
    left: Scalar
    height: Scalar  # with 1, it holds no sample
    width: Scalar  # even

    @classmethod
    def read(cls, slab: SharedSlab) -> Window:
        return cls(*slab.read(0, 4))

    @property
    def values(self) -> tuple[Scalar, ...]:
        return self.top, self.left, self.height, self.width

    @property
    def is_wanted(self) -> Scalar:
        return self.height > 1

    def holds(self, sample: Sample) -> Scalar:
        """All four corners, of which TMA made zeros of those outside the map."""
        rows, columns = (
            convert(place - start, uint32) < convert(size - 1, uint32)
            for place, start, size in ((sample.row, self.top, self.height), (sample.column, self.left, self.width))
        )
        return rows & columns & (sample.corners != 0)

    def add_round(self, sums: Channels, plan: Windowed, pixels: SharedSlab, sample: Sample) -> Channels:
        """Adds the samples that it holds.

        A pixel is half as wide as the banks, and two teams are served at a time. So one of them reads its even column
        first and the other its odd one, and they never meet in a bank.
        """
        pixel, mix = (sample.row - self.top) * self.width + sample.column - self.left, sample.mix()
        swaps = (pixel ^ thread_index() // plan.lanes) & 1
        both = select(self.holds(sample), (pixel + 1 - swaps << 16) + pixel + swaps, 0)  # in the order of reading
        mix = replace(mix, right=select(swaps != 0, 1 - mix.right, mix.right))
        first = thread_index() % plan.lanes * plan.vec
        rows = [pixels.moved(first + down * self.width * plan.channels) for down in (0, 1)]
        for point in range(ROUND):
            columns = of_point(both, point, ROUND)
            starts = (columns & 0xFFFF) * plan.channels, (columns >> 16) * plan.channels
            corners = [rows[down].read(starts[across], plan.vec) for down, across in CORNERS]
            sums = mix.of_point(point).added_to(sums, corners, [columns != 0] * len(CORNERS))
        return sums
