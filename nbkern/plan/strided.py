"""How a kernel's threads reach an array by its strides."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.plan.dtypes import DType
from nbkern.plan.program import NOWHERE, numbered
from nbkern.plan.tiles import BATCH_AXES, CHUNK
from nbkern.plan.view import View


@dataclass(frozen=True)
class StridedAccess:
    dtype: DType
    bytewise: bool = False  # the elements are misaligned or byte-swapped
    swapped: bool = False
    batch_axes: int = BATCH_AXES

    @classmethod
    def of(cls, view: View) -> StridedAccess:
        return cls(view.dtype, not is_plain(view), view.layout.byte_swapped, max(BATCH_AXES, len(view.shape) - 2))

    def argument(self, view: View) -> dict[str, Any]:
        """The launch argument for a `StridedArray`."""
        batch = (*view.strides[:-2][::-1], *[0] * self.batch_axes)[: self.batch_axes]
        return {
            "pointer": view.pointer,
            "rows": view.shape[-2],
            "columns": view.shape[-1],
            "row_stride": view.strides[-2],
            "column_stride": view.strides[-1],
            "batch_strides": numbered(batch),
        }


def strided(view: View) -> dict[str, Any]:
    """The launch argument for a `StridedArray` of plain elements, with up to BATCH_AXES batch axes."""
    return StridedAccess(view.dtype).argument(view)


def array_argument(view: View) -> dict[str, Any]:
    """The launch argument for a `tile.Input` or `tile.Output`."""
    geometry = {"shape": numbered(view.shape), "_strides": numbered(view.strides)}
    return {**geometry, "_pointer": view.pointer, "_has_pairs": has_vectors(view, 2)}


def counts_argument(view: View | None) -> dict[str, Any]:
    """The launch argument for a `Counts`, from plain int32 or int64 with up to two axes."""
    outer_stride, stride = (0, 0, *(view.strides if view else ()))[-2:]
    kind = {"is_given": view is not None, "is_wide": view is not None and view.dtype.bits == 64}
    return {**kind, "pointer": view.pointer if view else NOWHERE, "stride": stride, "outer_stride": outer_stride}


def indexed_argument(view: View, indices: View | None) -> dict[str, Any]:
    """The launch argument for an `IndexedArray`."""
    rows = indices.shape[0] if indices else view.shape[-2]
    return {"array": strided(view), "indices": counts_argument(indices), "rows": rows}


def is_plain(view: View) -> bool:
    """Whether one access can move an element."""
    return not view.layout.byte_swapped and view.alignment >= view.dtype.itemsize


def has_vectors(view: View, count: int) -> bool:
    """Whether each row is made of whole vectors of `count` adjacent elements, each of which one access can move."""
    size = view.dtype.itemsize
    row_starts = view.restrided(view.shape[:-1], view.strides[:-1])
    adjacent = is_plain(view) and view.strides[-1] == size
    return adjacent and view.shape[-1] % count == 0 and row_starts.alignment >= min(CHUNK, count * size)
