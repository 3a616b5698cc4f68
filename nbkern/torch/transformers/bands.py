"""Finds the band of diagonals that a mask function keeps, by calling it on symbols in the place of indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Band:
    """Keeps the keys from `left` before the query to `right` after it. None leaves a side unbounded.

    With `labels`, (batch, length), it keeps only those whose label is the query's.
    """

    device = None  # this and `to` are what `and_masks` asks of a tensor

    def __init__(self, left: int | None = None, right: int | None = None, labels: Tensor | None = None) -> None:
        self.left, self.right, self.labels = left, right, labels

    def to(self, _device: None) -> Band:
        return self

    def __and__(self, other: Any) -> Band:
        if not isinstance(other, Band) or (self.labels is not None and other.labels is not None):
            raise TypeError("not a band")
        labels = other.labels if self.labels is None else self.labels
        return Band(_tighter(self.left, other.left), _tighter(self.right, other.right), labels)

    def __bool__(self) -> bool:
        raise TypeError("not known")


def band_of(mask_function: Callable[..., Any], with_labels: bool = False) -> Band | None:
    """None if the function does anything but compare the distance between query and key with constants.

    `with_labels`, it may also ask that a table holds the same for both. `torch.compile` cannot follow that.
    """
    try:
        band = mask_function(_Entry() if with_labels else None, None, _Sum(1, 0, 0), _Sum(0, 1, 0))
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


class _Entry:
    """The batch's index. It serves only to look a label up."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> _Label:
        match arguments:
            case Tensor(ndim=2) as table, (_Entry(), _Sum(constant=0) as place) if function is Tensor.__getitem__:
                return _Label(table, (place.queries, place.keys))
        raise TypeError("not a label")

    def __eq__(self, other: Any) -> bool:
        raise TypeError("not known")

    def __bool__(self) -> bool:
        raise TypeError("not known")


class _Label:
    def __init__(self, table: Tensor, side: tuple[int, int]) -> None:
        self.table, self.side = table, side

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, _Label) and other.table is self.table and {self.side, other.side} == {(1, 0), (0, 1)}:
            return Band(labels=self.table)
        raise TypeError("not the labels of the query and the key")

    def __bool__(self) -> bool:
        raise TypeError("not known")
