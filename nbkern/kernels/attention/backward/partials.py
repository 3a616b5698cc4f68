"""The float32 sums of the parts of shared tiles. They lie in the order in which warps hold them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbkern.kernels.attention.backward.plan import BAND
from nbkern.tile import Fragment, convert, float32, int32, int64, lane_index
from nbkern.tile.experimental import ATOM_ROWS, POINTER, WARP, FragmentLayout, Parameter, Scalar, elements

_VEC = 4


@dataclass(frozen=True)
class Partials:
    """A kernel parameter. A slot has each of its gradients in bands of columns."""

    lines: int  # of a tile
    gradients: int
    pointer: Scalar = Parameter(POINTER)
    bands: Scalar = Parameter(int32)  # of a gradient

    def store(self, slot: Scalar, gradient: Scalar, sums: Fragment) -> None:
        for index, place in enumerate(self._places(slot, gradient, 0, sums.layout)):
            elements.store(place, float32, sums.registers[index * _VEC :][:_VEC])

    def load(self, slot: Scalar, gradient: Scalar, band: Scalar, layout: FragmentLayout, active: Scalar) -> Fragment:
        vectors = (elements.load(place, float32, _VEC, active) for place in self._places(slot, gradient, band, layout))
        return Fragment(layout, float32, sum(vectors, ()))

    def _places(self, slot: Scalar, gradient: Scalar, band: Scalar, layout: FragmentLayout) -> Iterator[Scalar]:
        """The address of each of this thread's vectors, from this band on."""
        first = convert((slot * self.gradients + gradient) * self.bands + band, int64) * self.lines * BAND
        mine = self.pointer + (first + layout.warp_row() * BAND + lane_index() * _VEC) * 4
        for start in range(0, layout.elements * WARP, WARP * _VEC):
            later, within = divmod(start, ATOM_ROWS * BAND)
            yield mine + (later * self.lines * BAND + within) * 4
