"""`to_device`, `to_host` and `synchronize`, and the assignments and pickles that are transfers alone."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.plan.dtypes import BY_NAME
from nbkern.plan.layout import Layout
from nbkern.runtime import staging
from nbkern.runtime.allocation import Allocation
from nbkern.runtime.device import Device
from nbkern.runtime.device_array import DeviceArray, array_in
from nbkern.runtime.devices import choose_device, open_emulator, open_gpu
from nbkern.runtime.dtypes import numpy_dtype
from nbkern.runtime.geometry import alignment_of, packed_layout
from nbkern.runtime.interrupts import Interrupts
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import DeviceOperand, HostOperand
from nbkern.runtime.options import Options, current_options, current_overrides, overriding
from nbkern.runtime.streams import DEFAULT_STREAM


def to_device(x: Any) -> DeviceArray:
    """Copies an array to a new `DeviceArray`, with its axes in the same order in memory.

    Args:
        x: A host array is copied densely, to the device that the options choose. Another framework's device array is
            copied on its own GPU, with its strides and gaps. A `DeviceArray` is returned as it is. But where the
            options name a GPU, as `device="gpu:1"` does, an array on another goes there, by the host and in C's order.
    """
    options = current_options()
    if isinstance(x, DeviceArray) and options.ordinal in (None, x._allocation.device.ordinal):
        return x
    operand = adopt(x, "x")
    if isinstance(operand, HostOperand):
        return _upload(choose_device(options, {})[0], operand, options)
    if options.ordinal not in (None, operand.ordinal):
        return to_device(to_host(x))
    return _copy(choose_device(options, {"x": operand.ordinal})[0], operand, options)


@contextmanager
def beside(**arrays: Any) -> Iterator[None]:
    """Keeps all uploads and calls on the device that one operation on these arrays would choose."""
    operands = (adopt(it, name) for name, it in arrays.items() if it is not None)
    places = {it.name: it.ordinal for it in operands if isinstance(it, DeviceOperand)}
    device, _ = choose_device(current_options(), places)
    with device.current(), overriding(device="emulator" if device.ordinal is None else f"gpu:{device.ordinal}"):
        yield


def to_host(x: Any) -> NDArray[Any]:
    """Waits for a device array of any framework, and downloads it as a new C-contiguous NumPy array.

    A host array is returned as a NumPy array with no copy. So, as after `Tensor.numpy()`, a CPU tensor can then no
    longer be resized.
    """
    operand = adopt(x, "x")
    if isinstance(operand, HostOperand):
        return operand.lasting_values()
    device = open_emulator(current_options()) if operand.ordinal is None else open_gpu(operand.ordinal)
    result = np.empty(operand.layout.shape, operand.layout.dtype.numpy)
    with device.current():
        stream = operand.stream_source()()
        _refuse_under_capture(device, stream, "Reading a value by item, float, if, in or to_host")
        with operand.used_on(device, stream, writes=False):
            staging.transfer(device, operand.address, result, operand.layout, stream, is_upload=False)
    return result


def pickled(array: DeviceArray) -> tuple[Any, ...]:
    """As unsigned bytes, since NumPy sends only its own types out of band."""
    place = "emulator" if array._allocation.device.ordinal is None else "gpu"
    return _unpickled, (to_host(array).reshape(-1).view(np.uint8), array.shape, array._layout.dtype.name, place)


def _unpickled(content: NDArray[np.uint8], shape: tuple[int, ...], dtype: str, place: str) -> DeviceArray:
    """On the kind of device that it came from, unless the options name one. Stored pickles call it by name."""
    with overriding(device=place) if current_options().device == "auto" else nullcontext():
        return to_device(content.view(BY_NAME[dtype].numpy).reshape(shape))


def upload_into(target: DeviceArray, values: NDArray[Any]) -> bool:
    """Fills `target` with no kernel, if both lie alike and densely, and calls really run. Returns whether it did."""
    layout, allocation, options = target._layout, target._allocation, current_options()
    if (values.shape, values.strides, values.dtype) != (layout.shape, layout.strides, numpy_dtype(layout)):
        return False
    if not values.flags.c_contiguous or options.plan_only or options.note_kernel or options.recording:
        return False
    device, _ = choose_device(options, {"out": allocation.device.ordinal})
    with device.current():
        if device.is_capturing(DEFAULT_STREAM):
            return False
        allocation.bring_home()
        staging.transfer(device, target._address, values, layout, DEFAULT_STREAM, is_upload=True)
    return True


def synchronize() -> None:
    """Waits for all the work on the device that the options choose, on every stream."""
    device, _ = choose_device(current_options(), {})
    with device.current():
        _refuse_under_capture(device, DEFAULT_STREAM, "synchronize")
        device.order_all_before(DEFAULT_STREAM)
        device.synchronize(DEFAULT_STREAM)


def _refuse_under_capture(device: Device, stream: int, what: str) -> None:
    if current_overrides().recording or device.is_capturing(stream):
        raise ValueError(f"{what} cannot be captured in a CUDA graph; do that before or after the capture.")


def _allocate(device: Device, size: int, options: Options) -> Allocation:
    options.check_memory(size)
    if size < staging.STAGED_BYTES:
        return Allocation(device, size, DEFAULT_STREAM)
    with Interrupts():
        return Allocation(device, size, DEFAULT_STREAM)


def _upload(device: Device, operand: HostOperand, options: Options) -> DeviceArray:
    layout = _dense_layout(operand.layout, operand.values.flags.c_contiguous)
    with device.current():
        _refuse_under_capture(device, DEFAULT_STREAM, "to_device")
        allocation = _allocate(device, operand.values.nbytes, options)
        staging.transfer(device, allocation.address, operand.values, layout, DEFAULT_STREAM, is_upload=True)
    return array_in(allocation, layout, allocation.address)


@functools.lru_cache(1024)
def _dense_layout(host: Layout, is_contiguous: bool) -> Layout:
    """A broadcast axis is expanded, or the array could never serve as an `out`."""
    packed = None if is_contiguous else packed_layout(host)
    return packed if packed and 0 not in packed.strides else Layout.contiguous(host.shape, host.dtype)


def _copy(device: Device, operand: DeviceOperand, options: Options) -> DeviceArray:
    first, end = operand.layout.span
    with device.current():
        _refuse_under_capture(device, operand.stream_source()(), "to_device")
        allocation = _allocate(device, end - first, options)
        if end > first:
            with operand.used_on(device, DEFAULT_STREAM, writes=False):
                device.copy(allocation.address, operand.address + first, end - first, DEFAULT_STREAM)
    address = allocation.address - first
    return array_in(allocation, dataclasses.replace(operand.layout, alignment=alignment_of(address)), address)
