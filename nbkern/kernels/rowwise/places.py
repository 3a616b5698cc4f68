"""From a flat count to indices."""

from __future__ import annotations

from nbkern.tile import convert, int32, uint32
from nbkern.tile.experimental import Scalar


def indices_of(count: Scalar, shape: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    """In C order. For a count beyond the shape's end, the first index is beyond its axis."""
    rest, inner = convert(count, uint32), []
    for length in shape[:0:-1]:
        rest, index = divmod(rest, convert(length, uint32))
        inner.append(index)
    return tuple(convert(index, int32) for index in (rest, *inner[::-1]))
