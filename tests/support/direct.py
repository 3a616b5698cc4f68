"""Launching one kernel by hand, on DeviceArrays."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from nbkern.launch.loaded import load, refuse_debug_capture
from nbkern.launch.packing import flatten
from nbkern.plan.image import KernelSpec
from nbkern.plan.program import Launch, Pointer, TensorMap
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.devices import choose_device
from nbkern.runtime.operands.native import NativeOperand
from nbkern.runtime.options import current_options
from nbkern.runtime.streams import DEFAULT_STREAM


@dataclass(frozen=True)
class TensorMapOf:
    """A tensor map over a whole array. `box` is in the array's own order of axes, so (rows, columns) for a matrix."""

    array: DeviceArray
    box: tuple[int, ...]
    swizzle: int = 0  # bytes: 0, 32, 64 or 128


def launch(spec: KernelSpec, blocks: int, /, **arguments: Any) -> None:
    """Queues the kernel on the default stream of its arrays' device, or else of the one that the options choose.

    An argument is a number, a DeviceArray (for its pointer), a TensorMapOf, or a mapping of these.
    """
    options = current_options()
    operands: list[NativeOperand] = []
    planned = Launch(spec, blocks, _without_addresses(arguments, operands), "a direct launch")
    device, _ = choose_device(options, {operand.name: operand.ordinal for operand in operands})
    with device.current(), ExitStack() as held:
        refuse_debug_capture(options.debug, device.is_capturing(DEFAULT_STREAM))
        (start,) = load([planned], device, options.debug)
        for operand in operands:
            held.enter_context(operand.used_on(device, DEFAULT_STREAM, writes=True))
        start([operand.address for operand in operands], DEFAULT_STREAM)


def _without_addresses(arguments: Mapping[str, Any], operands: list[NativeOperand]) -> dict[str, Any]:
    """Appends each array to `operands`, whose order numbers the buffers."""
    planned = {}
    for name, value in flatten(arguments):
        planned[name] = value
        if isinstance(value, (DeviceArray, TensorMapOf)):
            pointer = Pointer(len(operands))
            operands.append(NativeOperand(value.array if isinstance(value, TensorMapOf) else value, name))
            planned[name] = _tensor_map(value, operands[-1], pointer) if isinstance(value, TensorMapOf) else pointer
    return planned


def _tensor_map(wanted: TensorMapOf, operand: NativeOperand, pointer: Pointer) -> TensorMap:
    layout = operand.layout
    if not layout.shape or len(wanted.box) != len(layout.shape) or wanted.swizzle not in (0, 32, 64, 128):
        raise ValueError(
            f"{operand.name} has box {wanted.box} and swizzle {wanted.swizzle} for shape {layout.shape}; "
            "the box needs a length for each axis, and the swizzle is 0, 32, 64 or 128."
        )
    *outer, inner = layout.strides
    if inner != layout.dtype.itemsize or layout.alignment < 16 or any(step < 0 or step % 16 for step in outer):
        raise ValueError(
            f"{operand.name} has strides {layout.strides} and is aligned to {layout.alignment} bytes; TMA needs a "
            "contiguous last axis, and the address and the other strides to be multiples of 16, none negative."
        )
    return TensorMap(
        pointer, layout.dtype, layout.shape[::-1], tuple(outer[::-1]), tuple(wanted.box)[::-1], wanted.swizzle
    )
