"""Finds the band of diagonals that a mask function keeps, by calling it on symbols in the place of indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Band:
    """Keeps the keys from `left` before the query to `right` after it. None leaves a side unbounded."""

    device = None  # this and `to` are what `and_masks` asks of a tensor

    def __init__(self, left: int | None = None, right: int | None = None) -> None:
        self.left, self.right = left, right

    def to(self, _device: None) -> Band:
        return self

    def __and__(self, other: Any) -> Band:
        if not isinstance(other, Band):
            raise TypeError("not a band")
        return Band(_tighter(self.left, other.left), _tighter(self.right, other.right))

    def __bool__(self) -> bool:
        raise TypeError("not known")


def band_of(mask_function: Callable[..., Any]) -> Band | None:
    """None if the function does anything but compare the distance between query and key with constants."""
    try:
        band = mask_function(None, None, _Sum(1, 0, 0), _Sum(0, 1, 0))
    except (TypeError, AttributeError, IndexError, RuntimeError):
        return None
    return band if isinstance(band, Band) else None


def _tighter(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


class _Sum:
    """`queries` times the query's index, plus `keys` times the key's, plus a constant."""

    def __init__(self, queries: int, keys: int, constant: int) -> None:
        self.queries, self.keys, self.constant = queries, keys, constant

    def new_ones(self, _shape: tuple[()], dtype: Any) -> Band:
        return Band()

    def __sub__(self, other: Any) -> _Sum:
        if isinstance(other, int):
            return _Sum(self.queries, self.keys, self.constant - other)
        if not isinstance(other, _Sum):
            raise TypeError("not a constant")
        return _Sum(self.queries - other.queries, self.keys - other.keys, self.constant - other.constant)

    def __neg__(self) -> _Sum:
        return _Sum(-self.queries, -self.keys, -self.constant)

    def __abs__(self) -> _Magnitude:
        return _Magnitude(self)

    def __ge__(self, other: Any) -> Band:
        return (self - other).where_not_negative()

    def __gt__(self, other: Any) -> Band:
        return (self - other - 1).where_not_negative()

    def __le__(self, other: Any) -> Band:
        return (-(self - other)).where_not_negative()

    def __eq__(self, other: Any) -> bool:
        raise TypeError("not known")

    def where_not_negative(self) -> Band:
        if self.constant >= 0:
            if self.queries >= 0 and self.keys >= 0:
                return Band()
            if (self.queries, self.keys) == (-1, 1):
                return Band(left=self.constant)
            if (self.queries, self.keys) == (1, -1):
                return Band(right=self.constant)
        raise TypeError("not a band around the diagonal")


class _Magnitude:
    def __init__(self, signed: _Sum) -> None:
        self.signed = signed

    def __le__(self, other: Any) -> Band:
        return (self.signed <= other) & (-self.signed <= other)
