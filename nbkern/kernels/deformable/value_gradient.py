"""Adds up the gradient of one head's values.

Atomic additions are limited by the bandwidth to L2. The last levels are small and take as many as the large ones, so a
block sums its additions to those in shared memory, and sends each pixel once.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from nbkern.kernels.deformable.levels import Level
from nbkern.kernels.deformable.pixels import Footprint
from nbkern.kernels.deformable.plan import Backward
from nbkern.kernels.deformable.samples import Channels
from nbkern.kernels.deformable.teams import Team
from nbkern.tile import device_function, sync_block, thread_index, when
from nbkern.tile.experimental import Scalar, SharedSlab, StridedMatrix, elements, pick


@dataclass(frozen=True)
class ValueGradient:
    plan: Backward
    matrix: StridedMatrix
    held: SharedSlab  # the pixels from `first_held` on
    first_held: Scalar

    def add(self, team: Team, level: Level, terms: list[tuple[Footprint, Channels]], upstream: Channels) -> None:
        """`terms` has each sample's footprint, and its corners' weights."""
        corners = [it for place, weights in terms for it in zip(place.pixels, place.counted, weights, strict=True)]
        has_channels, is_held = team.channel < self.matrix.columns, level.start >= self.first_held
        with when(~is_held):
            mine = self.matrix.moved(0, team.channel)
            for pixel, counts, weight in corners:
                values = tuple(weight * value for value in upstream)
                elements.add_atomically(mine.near_address(pixel), values, counts & has_channels)
        with when(is_held):
            # Each team of a warp starts at another of its channels, so that they use different banks.
            places = [index ^ thread_index() // team.plan.lanes % len(upstream) for index in range(len(upstream))]
            turned = [(team.channel + place, pick(upstream, place)) for place in places]
            for pixel, counts, weight in corners:
                with when(counts & has_channels):
                    for channel, value in turned:
                        self.held.add_atomically(self._index(pixel, channel), weight * value)

    def start(self) -> None:
        _clear(self)
        sync_block()

    def finish(self) -> None:
        sync_block()
        _send(self)

    def send_vector(self, index: Scalar) -> None:
        values, (pixel, channel) = self.held.read(index, self.plan.vec), divmod(index, self.matrix.columns)
        is_touched = functools.reduce(operator.or_, (value != 0 for value in values))
        elements.add_atomically(self.matrix.near_address(self.first_held + pixel, channel), values, is_touched)

    def clear_vec(self, index: Scalar) -> None:
        self.held.store_run(index, (0.0,) * self.widest_vec)

    @property
    def widest_vec(self) -> int:
        return elements.MAX_ACCESS // self.held.slab.dtype.itemsize

    @property
    def held_elements(self) -> Scalar:
        return self._index(self.matrix.rows, 0)

    def _index(self, pixel: Scalar, channel: Scalar) -> Scalar:
        return (pixel - self.first_held) * self.matrix.columns + channel


@device_function
def _clear(gradient: ValueGradient) -> None:
    vec = gradient.widest_vec
    for index in range(thread_index() * vec, gradient.held_elements, gradient.plan.block.threads * vec):
        gradient.clear_vec(index)


@device_function
def _send(gradient: ValueGradient) -> None:
    vec = gradient.plan.vec
    for index in range(thread_index() * vec, gradient.held_elements, gradient.plan.block.threads * vec):
        gradient.send_vector(index)
