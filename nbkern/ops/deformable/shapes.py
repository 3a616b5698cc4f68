"""Checks the arrays of a deformable attention call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from nbkern.plan.arithmetic import MAX_LENGTH, ceil_div
from nbkern.plan.dtypes import DType, bfloat16, float16, float32, float64, int32, int64
from nbkern.plan.layout import Layout

Array = TypeVar("Array")  # a layout or a view
Sizes = tuple[tuple[int, int], ...]  # each level's height and width
PointCounts = tuple[int, ...]  # each level's
LONGEST_ROW = 2**27  # elements; its bytes must fit 32 bits


@dataclass(frozen=True)
class Extents:
    batch: int
    pixels: int
    heads: int
    channels: int
    queries: int
    levels: int
    points: int | PointCounts  # one number, if every level has as many

    @classmethod
    def of(cls, value: Layout, locations: Layout, weights: Layout, counts: PointCounts | None) -> Extents:
        if value.dtype not in (float16, bfloat16, float32, float64):
            raise TypeError(f"value has dtype {value.dtype}; it must be float16, bfloat16, float32 or float64.")
        allowed = (value.dtype, float32) if value.dtype.bits == 16 else (value.dtype,)
        for name, array in (("sampling_locations", locations), ("attention_weights", weights)):
            if array.dtype not in allowed:
                choices = " or ".join(map(str, allowed))
                raise TypeError(f"{name} has dtype {array.dtype}; beside {value.dtype} values it must be {choices}.")
        if len(value.shape) != 4:
            raise ValueError(f"value has shape {value.shape}; it must be (batch, sum of H * W, heads, channels).")
        _check_locations(locations.shape, value.shape, counts)
        if weights.shape != locations.shape[:-1]:
            raise ValueError(
                f"attention_weights has shape {weights.shape}; it must be {locations.shape[:-1]}, a weight for each of "
                "sampling_locations."
            )
        if max(*value.shape, *locations.shape) > MAX_LENGTH:
            raise ValueError(
                f"value has shape {value.shape} and sampling_locations {locations.shape}; an axis can be "
                f"{MAX_LENGTH:,} long at most."
            )
        if max(math.prod(value.shape[2:]), math.prod(locations.shape[3:])) > LONGEST_ROW:
            raise ValueError(
                f"value has shape {value.shape} and sampling_locations {locations.shape}; heads * channels, and "
                f"levels * points * 2, can be {LONGEST_ROW:,} at most."
            )
        batch, pixels, heads, channels = value.shape
        points: int | PointCounts
        if counts is None:
            levels, points = locations.shape[3:5]
        else:
            levels, points = len(counts), counts if are_ragged(counts) else max(counts, default=0)
        return cls(batch, pixels, heads, channels, locations.shape[1], levels, points)

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.points, tuple)

    def rounds(self, length: int) -> int:
        """In which a team goes through its points, so many at a time."""
        if isinstance(self.points, tuple):
            return sum(ceil_div(count, length) for count in self.points)
        return self.levels * ceil_div(self.points, length)

    @property
    def result(self) -> tuple[int, ...]:
        return self.batch, self.queries, self.heads * self.channels

    def check_grad_out(self, array: Layout, dtype: DType) -> None:
        if array.dtype != dtype:
            raise TypeError(f"grad_out has dtype {array.dtype}; it must have value's, {dtype}.")
        if array.shape != self.result:
            raise ValueError(
                f"grad_out has shape {array.shape}; it must be (batch, queries, heads * channels), {self.result}."
            )

    def check_levels(self, sizes: Sizes | None, array: Layout | None) -> None:
        if sizes is None and array is not None and array.dtype not in (int32, int64):
            raise TypeError(f"spatial_shapes has dtype {array.dtype}; it must be int32 or int64.")
        shape = array.shape if array else (len(sizes or ()), 2)
        if shape != (self.levels, 2):
            raise ValueError(
                f"spatial_shapes has shape {shape}; it must be ({self.levels}, 2), an (H, W) for each level of "
                "sampling_locations or points_per_level."
            )
        if sizes is None:
            return
        if not all(0 <= side <= MAX_LENGTH for size in sizes for side in size):
            raise ValueError(f"spatial_shapes is {list(sizes)}; each H and W must be from 0 to {MAX_LENGTH:,}.")
        if (total := sum(height * width for height, width in sizes)) != self.pixels:
            raise ValueError(
                f"spatial_shapes is {list(sizes)}, which adds up to {total:,} pixels; it must add up to value's "
                f"length, {self.pixels:,}."
            )


def sampled(inputs: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    return inputs["value"], inputs["sampling_locations"], inputs["attention_weights"]


def are_ragged(counts: PointCounts) -> bool:
    return len(set(counts)) > 1


def _check_locations(shape: tuple[int, ...], value: tuple[int, ...], counts: PointCounts | None) -> None:
    batch, _, heads, _ = value
    if counts is None:
        if len(shape) != 6 or (shape[0], shape[2], shape[5]) != (batch, heads, 2):
            raise ValueError(
                f"sampling_locations has shape {shape}; with value {value} and no points_per_level, it must be "
                f"({batch}, queries, {heads}, levels, points, 2)."
            )
    elif shape[:1] + shape[2:] != (batch, heads, sum(counts), 2):
        raise ValueError(
            f"sampling_locations has shape {shape}; with value {value} and points_per_level {list(counts)!r:.200}, "
            f"it must be ({batch}, queries, {heads}, {sum(counts)}, 2)."
        )
