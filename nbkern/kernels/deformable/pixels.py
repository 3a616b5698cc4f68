"""One head's values, or their gradients, in global memory."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.compiler import Scalar, convert
from nbkern.kernels.deformable.levels import Level
from nbkern.kernels.deformable.samples import CORNERS, Sample, of_point
from nbkern.kernels.deformable.teams import Team
from nbkern.plan.deformable import ROUND
from nbkern.plan.dtypes import DType, int32, int64
from nbkern.tile import elements
from nbkern.tile.strided import StridedArray


@dataclass(frozen=True)
class Footprint:
    """Where the corners of a sample lie."""

    pixel: Scalar
    width: Scalar
    corners: Scalar

    @classmethod
    def of(cls, sample: Sample, level: Level, point: int) -> Footprint:
        return cls(of_point(sample.pixel, point), level.width, of_point(sample.corners, point))


@dataclass(frozen=True)
class Pixels:
    """This thread's channels of every pixel."""

    dtype: DType
    run: int
    pointer: Scalar
    pitch: Scalar  # the host found that it fits 32 bits, which makes an address one instruction
    wanted: Scalar  # the corners' bits, or none if the channels do not exist

    @classmethod
    def of(cls, array: StridedArray, team: Team) -> Pixels:
        matrix = array[team.head, team.batch, 0].with_adjacent_columns()
        pitch, wanted = convert(matrix.row_stride, int32), 0 - (team.channel < matrix.columns)
        return cls(array.access.dtype, team.plan.run, matrix.address(0, team.channel), pitch, wanted)

    def read(self, footprint: Footprint) -> list[tuple[Scalar, ...]]:
        """Each corner's channels, or zeros outside the map."""
        return [elements.load(address, self.dtype, self.run, inside) for address, inside in self._corners(footprint)]

    def add_round(self, sums: tuple[Scalar, ...], level: Level, sample: Sample) -> tuple[Scalar, ...]:
        """Adds the samples that the quad's lanes have located."""
        mix = sample.mix()
        for point in range(ROUND):
            sums = mix.of_point(point).added_to(sums, self.read(Footprint.of(sample, level, point)))
        return sums

    def add(self, footprint: Footprint, weights: tuple[Scalar, ...], values: tuple[Scalar, ...]) -> None:
        for (address, inside), weight in zip(self._corners(footprint), weights, strict=True):
            elements.add_atomically(address, tuple(weight * value for value in values), inside)

    def _corners(self, footprint: Footprint) -> list[tuple[Scalar, Scalar]]:
        pixels = [footprint.pixel + down * footprint.width + across for down, across in CORNERS]
        corners = footprint.corners & self.wanted
        return [
            (self.pointer + convert(pixel, int64) * self.pitch, corners & 1 << corner != 0)
            for corner, pixel in enumerate(pixels)
        ]
