"""Choosing the panels in which a call runs: a pure function of its layouts and the memory that it may use."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.layout import Layout
from nbkern.plan.program import ALIGNMENT
from nbkern.runtime.geometry import uploaded_layout

PANEL_BYTES = 128 * 2**20  # that cross the bus for each panel, when the cut is made only to overlap
_MOST_REREAD = 16  # bytes that such a panel reads of the operands that are not cut, for each that it moves
_SHORTEST_RUN = 2048  # bytes; the host copies shorter runs slowly
_STEP_BYTES = 4 * 2**20  # what the bus could move in the time that a step costs by itself
_MEMORY_OVER_BUS = 64  # how many times faster a kernel reads than the bus delivers

Lengths = Mapping[str, int]  # by the name of an axis


@dataclass(frozen=True)
class Array:
    """An input or the result. An axis with no name is never cut."""

    layout: Layout  # as the whole of it lies, or would lie, on the device
    names: tuple[str | None, ...]
    on_host: bool

    @functools.cached_property
    def strides(self) -> dict[str, int]:
        """Of the named axes along which its elements differ."""
        return {name: stride for name, stride in zip(self.names, self.layout.strides, strict=True) if name and stride}

    def shape(self, lengths: Lengths) -> tuple[int, ...]:
        return tuple(lengths[name] if name else n for name, n in zip(self.names, self.layout.shape, strict=True))

    def host_bytes(self, lengths: Lengths) -> int:
        """What a panel of it puts on the bus."""
        panel = Layout(self.shape(lengths), self.layout.strides, self.layout.dtype)
        moving = (n for n, stride in zip(panel.shape, panel.strides, strict=True) if stride)
        return self.on_host * min(panel.dtype.itemsize * math.prod(moving), panel.span[1])  # a window spans less


@dataclass(frozen=True)
class PanelSplit:
    """Steps go through the axes in the order of `extents`: the result's, then those that are summed over."""

    arrays: tuple[Array, ...]  # the inputs, then the result
    extents: Lengths
    lengths: Lengths  # of a panel; the last along an axis may be shorter

    @classmethod
    def whole(cls, arrays: tuple[Array, ...]) -> PanelSplit:
        named = (pair for array in arrays[::-1] for pair in zip(array.names, array.layout.shape, strict=True))
        extents = {name: extent for name, extent in named if name}
        return cls(arrays, extents, extents)

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """The number of panels along each axis that is cut."""
        return {name: ceil_div(self.extents[name], n) for name, n in self.lengths.items() if n < self.extents[name]}

    @property
    def step_count(self) -> int:
        return math.prod(self.counts.values())

    @property
    def summed(self) -> list[str]:
        """The axes that are cut, and whose panels' results must be added."""
        return [name for name in self.counts if name not in self.arrays[-1].names]

    def steps(self) -> Iterator[dict[str, int]]:
        """Where each starts, along every axis."""
        starts = (range(0, self.extents[name], n) if n else (0,) for name, n in self.lengths.items())
        return (dict(zip(self.lengths, step, strict=True)) for step in itertools.product(*starts))

    def lengths_at(self, step: Lengths) -> dict[str, int]:
        return {name: min(n, self.extents[name] - step[name]) for name, n in self.lengths.items()}

    def shapes(self) -> Iterator[tuple[dict[str, int], int]]:
        """The lengths that a step can have, the full ones first, and how many steps have them."""
        choices = []
        for name, length in self.lengths.items():
            full, rest = divmod(self.extents[name], length) if length else (1, 0)
            choices.append([(length, full), (rest, 1)] if rest else [(length, full)])
        for choice in itertools.product(*choices):
            yield dict(zip(self.lengths, (n for n, _ in choice), strict=True)), math.prod(times for _, times in choice)

    def layout(self, array: Array, lengths: Lengths) -> Layout:
        """Of one panel on the device. A device array's panels are read where they lie."""
        layout = replace(array.layout, shape=array.shape(lengths))
        if array.on_host:
            return uploaded_layout(layout)
        jumps = (self.lengths[name] * stride for name, stride in array.strides.items() if name in self.counts)
        return replace(layout, alignment=math.gcd(layout.alignment, *jumps))

    def slots(self, array: Array) -> list[int]:
        """The sizes of its buffers. With two, one is on the bus while a kernel uses the other."""
        count = 2 if self.counts.keys() & array.strides.keys() else 1
        return [round_up(array.host_bytes(self.lengths), ALIGNMENT)] * count * array.on_host

    def traffic(self, array: Array) -> int:
        """Its bytes on the bus. A panel stays on the device until a step needs another."""
        outer = list(self.counts.items())
        while outer and outer[-1][0] not in array.strides:
            outer.pop()
        return array.host_bytes(self.extents) * math.prod(n for name, n in outer if name not in array.strides)

    def cost(self) -> float:
        """Its time, as bytes on the bus. Short runs count extra, and so does each step's reading of what stays."""
        total = self.step_count * float(_STEP_BYTES)
        for array in self.arrays:
            runs = [self.lengths[name] * abs(stride) for name, stride in array.strides.items() if name in self.counts]
            total += self.traffic(array) * (1 + _SHORTEST_RUN / min(runs, default=math.inf))
            total += (
                self.step_count * math.prod(array.shape(self.lengths)) * array.layout.dtype.itemsize / _MEMORY_OVER_BUS
            )
        return total

    def with_length(self, name: str, length: int) -> PanelSplit:
        """Rounded up, so that panels keep their rows aligned and their tiles full."""
        length = round_up(length, 128 if length > 512 else 16 if length > 32 else 1)
        return replace(self, lengths={**self.lengths, name: min(length, self.extents[name])})


def for_overlap(whole: PanelSplit) -> PanelSplit:
    """Panels along the result's outermost axis, so that transfers and kernels overlap. Nothing is moved twice."""
    result = whole.arrays[-1]
    name = next((name for name in result.names if name and whole.extents[name] > 1), None)
    if name is None or not result.on_host or not result.layout.size:
        return whole
    moved = [array for array in whole.arrays if array.on_host and name in array.strides]
    moved_bytes = sum(array.host_bytes(whole.extents) for array in moved)
    staying_bytes = sum(array.layout.span[1] for array in whole.arrays if name not in array.strides)
    count = min(moved_bytes // PANEL_BYTES, _MOST_REREAD * moved_bytes // max(staying_bytes, 1))
    shortest = max(ceil_div(_SHORTEST_RUN, array.strides[name]) for array in moved)
    return whole.with_length(name, max(shortest, ceil_div(whole.extents[name], max(count, 1))))


def finest(whole: PanelSplit) -> PanelSplit:
    return replace(whole, lengths={name: min(extent, 1) for name, extent in whole.extents.items()})


def cheapest_first(whole: PanelSplit) -> Iterator[PanelSplit]:
    """Every cut that halving axes can reach, by its cost, which halving never lowers."""
    waiting, seen = [(0.0, 0, whole)], set()
    while waiting:
        *_, split = heapq.heappop(waiting)
        yield split
        for name, length in split.lengths.items():
            finer = split.with_length(name, ceil_div(length, 2))
            if length > 1 and (key := tuple(finer.lengths.values())) not in seen:
                seen.add(key)
                heapq.heappush(waiting, (finer.cost(), len(seen), finer))
