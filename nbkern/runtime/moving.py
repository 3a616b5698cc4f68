"""`to_device`, `to_host` and `synchronize`."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkern.plan.layout import Layout
from nbkern.runtime import staging
from nbkern.runtime.allocation import Allocation
from nbkern.runtime.device import Device
from nbkern.runtime.device_array import DeviceArray, array_in
from nbkern.runtime.devices import choose_device, open_emulator, open_gpu
from nbkern.runtime.geometry import alignment_of, packed_layout
from nbkern.runtime.interrupts import Interrupts
from nbkern.runtime.operands import adopt
from nbkern.runtime.operands.base import DeviceOperand, HostOperand
from nbkern.runtime.options import current_options, current_overrides
from nbkern.runtime.streams import DEFAULT_STREAM


def to_device(x: Any) -> DeviceArray:
    """A copy of `x` on the device, with its axes in the same order in memory. A DeviceArray is returned as it is.

    A host array goes to the device that the options choose; another framework's device array stays on its GPU.
    """
    if isinstance(x, DeviceArray):
        return x
    operand = adopt(x, "x")
    places = {"x": operand.ordinal} if isinstance(operand, DeviceOperand) else {}
    device, _ = choose_device(current_options(), places)
    with device.current():
        _refuse_under_capture(device, operand, "to_device")
        return _upload(device, operand) if isinstance(operand, HostOperand) else _copy(device, operand)


def to_host(x: Any) -> NDArray[Any]:
    """Waits for a device array of any framework and gives it as a new C-contiguous NumPy array.

    A host array is given as a NumPy array without a copy.
    """
    operand = adopt(x, "x")
    if isinstance(operand, HostOperand):
        return operand.lasting_values()
    device = open_emulator(current_options()) if operand.ordinal is None else open_gpu(operand.ordinal)
    result = np.empty(operand.layout.shape, operand.layout.dtype.numpy)
    with device.current():
        _refuse_under_capture(device, operand, "Reading a value by item, float, if, in or to_host")
        stream = operand.stream_source()()
        with operand.used_on(device, stream, writes=False):
            staging.transfer(device, operand.address, result, operand.layout, stream, is_upload=False)
    return result


def synchronize() -> None:
    """Waits for all the work on the device that the options choose, on every stream."""
    device, _ = choose_device(current_options(), {})
    with device.current():
        _refuse_under_capture(device, None, "synchronize")
        device.order_all_before(DEFAULT_STREAM)
        device.synchronize(DEFAULT_STREAM)


def _refuse_under_capture(device: Device, operand: HostOperand | DeviceOperand | None, what: str) -> None:
    stream = operand.stream_source()() if isinstance(operand, DeviceOperand) else DEFAULT_STREAM
    if current_overrides().recording or device.is_capturing(stream):
        raise ValueError(f"{what} cannot be captured in a CUDA graph; do that before or after the capture.")


def _allocate(device: Device, size: int) -> Allocation:
    current_options().check_memory(size)
    with Interrupts() if size >= staging.STAGED_BYTES else contextlib.nullcontext():
        return Allocation(device, size, DEFAULT_STREAM)


def _upload(device: Device, operand: HostOperand) -> DeviceArray:
    # A broadcast axis is expanded, or the array could never serve as an `out`.
    if operand.values.flags.c_contiguous or 0 in (layout := packed_layout(operand.layout)).strides:
        layout = Layout.contiguous(operand.layout.shape, operand.layout.dtype)
    allocation = _allocate(device, operand.values.nbytes)
    staging.transfer(device, allocation.address, operand.values, layout, DEFAULT_STREAM, is_upload=True)
    return array_in(allocation, layout, allocation.address)


def _copy(device: Device, operand: DeviceOperand) -> DeviceArray:
    first, end = operand.layout.span
    allocation = _allocate(device, end - first)
    if end > first:
        with operand.used_on(device, DEFAULT_STREAM, writes=False):
            device.copy(allocation.address, operand.address + first, end - first, DEFAULT_STREAM)
    address = allocation.address - first
    return array_in(allocation, dataclasses.replace(operand.layout, alignment=alignment_of(address)), address)
