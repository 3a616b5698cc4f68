"""Copies between host arrays and device memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.plan.layout import Layout
from nbkern.runtime.device import Bytes, Device
from nbkern.runtime.dtypes import numpy_dtype
from nbkern.runtime.geometry import dense_axes


def packed_bytes(values: NDArray[Any], layout: Layout) -> Bytes:
    """The bytes of `values` as they lie in `layout`, an `uploaded_layout`. A dense array is not copied."""
    if not values.size:
        return np.empty(0, np.uint8)
    moving = dense_axes(layout)
    still = [axis for axis in range(values.ndim) if axis not in moving]
    distinct = values.transpose(*still, *moving)[(0,) * len(still) + (Ellipsis,)]
    if not values.dtype.isnative:
        distinct = _in_other_byte_order(distinct)
    return _bytes_of(np.ascontiguousarray(distinct))


def upload(device: Device, address: int, values: NDArray[Any], layout: Layout, stream: int) -> None:
    if values.size:
        device.upload(address, packed_bytes(values, layout), stream)


def download(device: Device, target: NDArray[Any], address: int, layout: Layout, stream: int) -> None:
    """Fills `target`, of any strides and byte order, from the device array at `address`."""
    if not layout.size:
        return
    if target.flags.c_contiguous and target.strides == layout.strides and target.dtype == numpy_dtype(layout):
        device.download(_bytes_of(target), address, stream)
        return
    first, end = layout.span
    span = np.empty(end - first, np.uint8)
    device.download(span, address + first, stream)
    values = np.ndarray(layout.shape, numpy_dtype(layout), span, -first, layout.strides)
    if values.dtype.isnative != target.dtype.isnative:
        values = _in_other_byte_order(values)
    raw = f"V{target.itemsize}"
    np.copyto(target.view(raw), values.view(raw))


def _bytes_of(contiguous: NDArray[Any]) -> Bytes:
    return contiguous.reshape(-1).view(np.uint8)


def _in_other_byte_order(values: NDArray[Any]) -> NDArray[Any]:
    """The same numbers. Swapped as integers, because ml_dtypes' casts ignore byte order."""
    swapped = np.array(values.view(f"V{values.itemsize}"), order="C")
    part = values.itemsize // (2 if values.dtype.kind == "c" else 1)
    swapped.reshape(-1).view(f"u{part}").byteswap(inplace=True)
    return swapped.view(values.dtype.newbyteorder())
