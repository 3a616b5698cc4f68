"""Arrays in awkward layouts, between guard bands, on the host or the current device."""

import math

import numpy as np

import nbkern
from nbkern.plan.layout import Layout
from nbkern.runtime.allocation import Allocation
from nbkern.runtime.device_array import array_in
from nbkern.runtime.devices import choose_device
from nbkern.runtime.dtypes import as_dtype
from nbkern.runtime.geometry import alignment_of
from nbkern.runtime.options import current_options
from nbkern.runtime.streams import DEFAULT_STREAM

POISON = 0xFF  # a NaN in every floating-point type
GUARD = 0xA5  # differs from the poison, so that a kernel that copies poison outside its output is caught
BAND_BYTES = 4096

LAYOUTS = (
    "contiguous",
    "transposed",  # the last two axes
    "fortran",
    "padded",  # rows end in a gap and start on 16 bytes
    "ragged",  # rows end in a gap of one element
    "stepped",  # every other element
    "reversed",  # on every axis
    "offset",  # by one element
    "misaligned",  # by one byte
    "byte_swapped",
)


class Guarded:
    """`.array` is a DeviceArray, or with `on_host` a NumPy array, whose elements start as poison.

    `layout` is one of LAYOUTS, or strides in bytes. With `band=0`, the allocation ends where the array does.
    """

    def __init__(self, shape, dtype, layout="contiguous", *, on_host=False, values=None, band=BAND_BYTES):
        dtype = as_dtype(dtype, "dtype")
        strides = _strides(layout, tuple(shape), dtype.itemsize) if isinstance(layout, str) else tuple(layout)
        first, end = Layout(tuple(shape), strides, dtype).span
        self._start = band + -first + first % 16 + {"offset": dtype.itemsize, "misaligned": 1}.get(layout, 0)
        self._layout = Layout(tuple(shape), strides, dtype, alignment_of(self._start), layout == "byte_swapped")

        # Around an input lies NaN, which shows in the result if it is used.
        self._before = np.full(self._start + end + band, GUARD if values is None else POISON, np.uint8)
        if values is None:
            self._elements(self._before)[...] = POISON
        else:
            content = np.array(values, dtype.numpy, order="C").reshape(-1).view(np.uint8)
            self._elements(self._before)[...] = content.reshape(self._elements(self._before).shape)

        if on_host:
            self._buffer = self._before.copy()
            stored = dtype.numpy.newbyteorder() if self._layout.byte_swapped else dtype.numpy
            self.array = np.ndarray(shape, stored, self._buffer, self._start, strides)
        else:
            self._buffer = nbkern.to_device(self._before)
            self.array = array_in(self._buffer._allocation, self._layout, self._buffer._address + self._start)

    @classmethod
    def holding(cls, values, layout="contiguous", **keywords):
        return cls(values.shape, values.dtype, layout, values=values, **keywords)

    def read(self):
        """The elements, after checking that no byte between or around them has changed."""
        after = nbkern.to_host(self._buffer).copy()
        content = self._elements(after).copy()
        self._elements(after)[...] = self._elements(self._before)
        strays = np.flatnonzero(after != self._before) - self._start
        assert not strays.size, f"{strays.size} bytes outside the array were written, at offsets {strays[:8]}"
        return content.reshape(-1).view(self._layout.dtype.numpy).reshape(self._layout.shape)

    def assert_untouched(self):
        np.testing.assert_array_equal(nbkern.to_host(self._buffer), self._before)

    def _elements(self, buffer):
        """Each element's bytes in native order, on two more axes: its parts (two, if complex), and their bytes."""
        layout = self._layout
        parts = 2 if layout.dtype.kind == "complex" else 1
        width = layout.dtype.itemsize // parts
        view = np.ndarray((*layout.shape, parts, width), np.uint8, buffer, self._start, (*layout.strides, width, 1))
        return view[..., ::-1] if layout.byte_swapped else view


def uninitialised(shape, strides, dtype):
    """A DeviceArray over fresh memory on the current device. Nothing is uploaded, so its span may be huge."""
    dtype = as_dtype(dtype, "dtype")
    first, end = Layout(tuple(shape), tuple(strides), dtype).span
    device, _ = choose_device(current_options(), {})
    with device.current():
        allocation = Allocation(device, end - first, DEFAULT_STREAM)
    address = allocation.address - first
    return array_in(allocation, Layout(tuple(shape), tuple(strides), dtype, alignment_of(address)), address)


def place_of(array):
    """Where a DeviceArray lies, named as the `device` fixture names it."""
    return "emulator" if array._allocation.device.ordinal is None else "gpu"


def _strides(layout, shape, itemsize):
    assert layout in LAYOUTS
    order = list(range(len(shape)))  # outermost first
    if layout == "transposed":
        order[-2:] = order[-2:][::-1]
    elif layout == "fortran":
        order.reverse()
    strides, step = [0] * len(shape), itemsize * {"stepped": 2, "reversed": -1}.get(layout, 1)
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
        if axis == order[-1]:
            step = {"padded": 16 * math.ceil(step / 16) + 16, "ragged": step + itemsize}.get(layout, step)
    return tuple(strides)
