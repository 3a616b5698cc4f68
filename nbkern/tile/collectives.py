"""Reductions over a warp's lanes and a block's threads. Each has a fixed order, and all threads get its result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbkern.compiler import Scalar, Value, bind, capability, convert, select, when
from nbkern.plan.block import MOST_REDUCED, WARP
from nbkern.plan.dtypes import BY_NAME, float64, int32, uint32, uint64
from nbkern.plan.tiles import Slab
from nbkern.tile import elements
from nbkern.tile.shared import SharedSlab, in_shared
from nbkern.tile.threads import lane_index, sync_block, thread_index

_thread = bind("thread")


_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "max": functools.partial(elements.extreme, "max"),
    "min": functools.partial(elements.extreme, "min"),
}


def _widened(value: Scalar) -> Value:
    """Bools and narrow integers count as int32, and Python's numbers as int32 or float64."""
    if not isinstance(value, Value | int | float):
        raise TypeError(f"a reduction takes a number from each thread, not {value!r}")
    if not isinstance(value, Value):
        return convert(value, float64 if isinstance(value, float) else int32)
    return convert(value, int32 if value.dtype.bits < 32 else BY_NAME.get(value.dtype.name, float64))


def _over_lanes(operation: str, value: Scalar, lanes: int = WARP) -> Value:
    if type(lanes) is not int or lanes not in (1, 2, 4, 8, 16, 32):
        raise TypeError(f"lanes is {lanes!r}; it must be a constant power of two, up to 32")
    value = _widened(value)
    if lanes == WARP and value.dtype.is_integer and capability() >= (8, 0):
        if value.dtype.bits == 32:
            return _thread.reduce(value, operation=operation, type=value.dtype)
        if value.dtype == uint64 and operation == "max":  # of the high words, then of the low ones beside the winner
            low, high = elements.pack((value,), uint64)
            best = _over_lanes("max", high)
            return elements.unpack((_over_lanes("max", select(high == best, low, 0)), best), uint64, 1)[0]
    return elements.over_lanes(_COMBINE[operation], value, lanes)


def warp_sum(value: Scalar, lanes: int = WARP) -> Value:
    """The sum over each aligned group of `lanes` lanes, a power of two. Every lane gets its group's result.

    The whole warp must call it. The order of the additions is fixed, and bools count as int32.
    """
    return _over_lanes("add", value, lanes)


def warp_max(value: Scalar, lanes: int = WARP) -> Value:
    """The maximum over each group of lanes, as in `warp_sum`. A NaN propagates."""
    return _over_lanes("max", value, lanes)


def warp_min(value: Scalar, lanes: int = WARP) -> Value:
    """The minimum over each group of lanes, as in `warp_sum`. A NaN propagates."""
    return _over_lanes("min", value, lanes)


def warp_cumsum(value: Scalar) -> Value:
    """The sum over the lanes up to and including this one. The whole warp calls it."""
    value, lane = _widened(value), lane_index()
    for distance in (1, 2, 4, 8, 16):
        value = select(lane >= distance, value + elements.from_lane(value, lane - distance), value)
    return value


@dataclass(frozen=True)
class BlockReducer:
    """A block's `Reducer`, as the kernel sees it. All threads call each method, which is a barrier too."""

    _offset: int
    _warps: int

    def sum(self, values: Any) -> Any:
        """Of a number, or of each in a tuple."""
        return self._reduce("add", values)

    def max(self, values: Any) -> Any:
        return self._reduce("max", values)

    def min(self, values: Any) -> Any:
        return self._reduce("min", values)

    def cumsum(self, value: Scalar) -> Value:
        """The sum over the threads up to and including this one."""
        within = warp_cumsum(value)
        (of_warp,) = self._exchanged((within,))
        return warp_sum(select(lane_index() < thread_index() // WARP, of_warp, 0)) + within

    def _reduce(self, operation: str, values: Any) -> Any:
        if not isinstance(values, tuple):
            return self._reduce(operation, (values,))[0]
        if len(values) > MOST_REDUCED:
            raise TypeError(f"a block reduces {MOST_REDUCED} numbers at once at most, not {len(values)}")
        results = []
        for of_warp in self._exchanged(tuple(_over_lanes(operation, value) for value in values)):
            lanes = WARP if of_warp.dtype.is_integer else self._span  # integers have an instruction for a whole warp
            if operation == "add" and lanes > self._warps:
                of_warp = select(lane_index() % lanes < self._warps, of_warp, 0)
            results.append(_over_lanes(operation, of_warp, lanes))
        return tuple(results)

    @property
    def _span(self) -> int:
        return 1 << (self._warps - 1).bit_length()

    def _exchanged(self, values: tuple[Value, ...]) -> list[Value]:
        """Lane n gets what warp n's last lane gives. Lanes beyond the last warp get copies."""
        slabs: list[SharedSlab] = [
            in_shared(Slab(WARP, value.dtype), self._offset + place * WARP * uint64.itemsize)
            for place, value in enumerate(values)
        ]
        with when(lane_index() == WARP - 1):
            for slab, value in zip(slabs, values, strict=True):
                slab.store_run(thread_index() // WARP, (value,))
        sync_block()
        warp = convert(lane_index() % self._span, uint32) % self._warps
        found = [slab.read(convert(warp, int32), 1)[0] for slab in slabs]
        sync_block()  # so that the next reduction can use the slots
        return found
