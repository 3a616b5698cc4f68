"""Single copies between host arrays and device memory. `staging` makes large transfers out of many of these."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from nbkern.plan.layout import Layout
from nbkern.runtime.device import Bytes, Device
from nbkern.runtime.dtypes import numpy_dtype
from nbkern.runtime.geometry import dense_axes, is_window


def packed_bytes(values: NDArray[Any], layout: Layout) -> Bytes:
    """The bytes of `values` as they lie in `layout`, a `packed_layout`. A dense array is not copied."""
    in_place = bytes_in_place(values, layout)
    return pack(values, layout, None) if in_place is None else in_place


def bytes_in_place(values: NDArray[Any], layout: Layout) -> Bytes | None:
    """The array's own memory, if it has no gaps and already lies as `layout` says."""
    if values.dtype.isnative == layout.byte_swapped:
        return None
    if values.strides != layout.strides and any(values.strides[at] != layout.strides[at] for at in _long_axes(layout)):
        return None
    if not values.flags.c_contiguous:
        moving = dense_axes(layout)
        still = [axis for axis in range(values.ndim) if axis not in moving]
        values = values.transpose(*still, *moving)[(0,) * len(still) + (Ellipsis,)]
    return values.reshape(-1).view(np.uint8) if values.flags.c_contiguous else None


def pack(values: NDArray[Any], layout: Layout, buffer: Bytes | None) -> Bytes:
    """Lays `values` out at the start of `buffer`, or in new memory, and gives those bytes."""
    if 0 in layout.strides:
        values = values[tuple(slice(None if stride else 1) for stride in layout.strides)]
    packed = np.empty(values.nbytes, np.uint8) if buffer is None else buffer[: values.nbytes]
    if values.size:
        copy_bits(np.ndarray(values.shape, layout.dtype.numpy, packed, 0, layout.strides), values)
    return packed


def spanned(values: NDArray[Any], layout: Layout) -> tuple[NDArray[Any], Layout]:
    """For a window, the memory that it spans. Any other array is given as it is."""
    if values.flags.c_contiguous or not is_window(layout):
        return values, layout
    flat = Layout.contiguous((layout.span[1] // values.itemsize,), layout.dtype)
    bits = as_strided(values.view(_as_bits(values.dtype)), flat.shape, flat.strides)  # it knows only NumPy's own types
    return bits.view(values.dtype), flat


def upload(
    device: Device, address: int, values: NDArray[Any], layout: Layout, stream: int, buffer: Bytes | None = None
) -> None:
    """With a buffer, the bytes pass through it."""
    if values.size:
        values, layout = spanned(values, layout)
        device.upload(address, packed_bytes(values, layout) if buffer is None else pack(values, layout, buffer), stream)


def download(
    device: Device, address: int, target: NDArray[Any], layout: Layout, stream: int, buffer: Bytes | None = None
) -> None:
    """Fills `target`, of any strides and byte order, from the device array at `address`."""
    if not target.size:
        return
    if buffer is None and (in_place := bytes_in_place(target, layout)) is not None:
        device.download(in_place, address, stream)
        return
    first, end = layout.span
    span = np.empty(end - first, np.uint8) if buffer is None else buffer[: end - first]
    device.download(span, address + first, stream)
    copy_bits(target, np.ndarray(layout.shape, numpy_dtype(layout), span, -first, layout.strides))


def _long_axes(layout: Layout) -> list[int]:
    return [axis for axis, length in enumerate(layout.shape) if length > 1]


def copy_bits(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Between any strides and byte orders, without the GIL. As integers, because ml_dtypes' casts ignore byte order."""
    np.copyto(target.view(_as_bits(target.dtype)), source.view(_as_bits(source.dtype)))


@functools.cache
def _as_bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    plain = np.dtype(f"{'c' if dtype.kind == 'c' else 'u'}{dtype.itemsize}")
    return plain if dtype.isnative else plain.newbyteorder()
