"""One head's values in global memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.deformable.levels import Level
from nbkern.kernels.deformable.samples import CORNERS, Channels, Sample, in_map, of_point
from nbkern.kernels.deformable.teams import Team
from nbkern.tile import convert, minimum, select, uint32
from nbkern.tile.experimental import Scalar, StridedArray, StridedMatrix, elements


@dataclass(frozen=True)
class Footprint:
    """Each corner's pixel, and whether it is in the map. If it is not, the number may be any."""

    pixels: list[Scalar]
    counted: list[Scalar]


def footprints(sample: Sample, level: Level) -> Iterator[Footprint]:
    """Of the samples that the round's lanes have located."""
    pixel = select(sample.corners != 0, level.start + sample.row * level.width + sample.column, 0)
    for point in range(sample.round):
        first = of_point(pixel, point, sample.round)
        pixels = [first + (down * level.width + across) for down, across in CORNERS]
        yield Footprint(pixels, in_map(of_point(sample.corners, point, sample.round)))


@dataclass(frozen=True)
class Pixels:
    """This thread's channels of every pixel.

    It reads a pixel or channel that does exist in place of one that does not. Leaving that out of the sums afterwards
    costs fewer instructions than loading zeros would.
    """

    vec: int
    matrices: tuple[StridedMatrix, ...]  # from each of its vectors on

    @classmethod
    def of(cls, array: StridedArray, team: Team) -> Pixels:
        # With one `last` for all threads, ptxas would move it into a register again for each corner.
        channels = (select(channel < array.columns, channel, 0) for channel in team.channels)
        return cls(team.plan.vec, tuple(team.matrix_of(array).moved(0, channel) for channel in channels))

    def read(self, footprint: Footprint) -> list[Channels]:
        last = convert(self.matrices[0].rows - 1, uint32)
        return [self._at(minimum(convert(pixel, uint32), last)) for pixel in footprint.pixels]

    def _at(self, pixel: Scalar) -> Channels:
        return sum((elements.load(it.near_address(pixel), it.access.dtype, self.vec) for it in self.matrices), ())

    def add_round(self, sums: Channels, level: Level, sample: Sample) -> Channels:
        """Adds the samples that the round's lanes have located."""
        mix = sample.mix()
        for point, footprint in enumerate(footprints(sample, level)):
            sums = mix.of_point(point).added_to(sums, self.read(footprint), footprint.counted)
        return sums
