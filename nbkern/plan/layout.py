"""Where an array's elements lie, relative to its first."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from nbkern.plan.dtypes import DType

MAX_ALIGNMENT = 16  # no kernel asks for more
MAX_AXES = 64  # as in NumPy


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, of any sign
    dtype: DType
    alignment: int = MAX_ALIGNMENT  # the largest power of two, up to MAX_ALIGNMENT, that divides the address
    byte_swapped: bool = False

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: DType) -> Layout:
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, strides, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The first byte and the one past the last, counted from element (0, ..., 0)."""
        if self.size == 0:
            return 0, 0
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.dtype.itemsize


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(n in (1, full) for n, full in zip(shape[::-1], target[::-1], strict=False))


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """As NumPy's, which takes only 32 axes."""
    axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    common = tuple(next((n for n in lengths if n != 1), 1) for lengths in axes)[::-1]
    if not all(broadcasts(shape, common) for shape in shapes):
        raise ValueError(f"the shapes {shapes} do not broadcast")
    return common
